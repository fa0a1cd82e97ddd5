//! Mistakes with keys, bounds and access.

use super::causes;
use super::failed_call::{CallKind, FailedCall};
use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic, Verdict};
use crate::check::program::{Object, PostedSge, Program, QpId, Receive, Request};
use crate::check::rule::{Rule, Severity};
use crate::events::Handle;
use softverbs_model::text::counted;
use softverbs_model::{
    Access, CompletionError, Error, KeyError, KeyKind, KeyProblem, MemoryProblem, Status,
};

pub(super) fn call_failed(out: &mut Drafts, failed: &FailedCall<'_>) {
    let draft = match *failed.error {
        Error::NoLocalWrite => Draft::error(
            Rule::MissingAccess,
            "a region asks for remote write or atomic access without local write",
        )
        .help("add IBV_ACCESS_LOCAL_WRITE"),
        Error::BadMemory { problem, .. } if failed.kind() == CallKind::RegisterMr => {
            // Read-only memory is only a warning, since libraries ask for write access first to
            // learn whether they can have it.
            let (severity, kind, help) = match problem {
                MemoryProblem::ReadOnly => (
                    Severity::Warning,
                    "read-only memory for writing",
                    "leave out the write flags, which a buffer that is only sent does not need",
                ),
                _ => (
                    Severity::Error,
                    "memory that cannot be reached",
                    "check the address and the length: every page of the range must be mapped and readable",
                ),
            };
            Draft::new(severity, Rule::BadMemory, format!("registration of {kind}"))
                .fact(failed.error)
                .help(help)
        }
        _ => return,
    };
    out.add(failed.blame(draft, failed.function));
}

pub(super) fn completion_error(what: &str, error: CompletionError) -> Option<Draft> {
    Some(match error {
        CompletionError::LocalKey(error) | CompletionError::RemoteKey(error) => key(what, error),
        CompletionError::ReceiveKey(error) => key("receive", error),
        CompletionError::QpAccess(flag) => Draft::error(Rule::MissingAccess, format!("{what} to a QP that lacks {flag}"))
            .help(format!("add {flag} to the responder's qp_access_flags: both the QP and the region must allow it")),
        CompletionError::Unaligned(address) => Draft::error(Rule::UnalignedAtomic, format!("{what} on an address that is not a multiple of 8"))
            .fact(format!("{address:#x} is {} past one", counted(address % 8, "byte")))
            .help("align the word to 8 bytes"),
        CompletionError::Nak(Status::RemoteAccess) => Draft::error(Rule::BadKey, format!("{what} that a responder on the network refuses access to"))
            .help("check the rkey, the bounds and the access flags; a checked responder says which is wrong"),
        CompletionError::RemoteInvalidate(_) => Draft::error(Rule::BadKey, format!("{what} that invalidates a key that it cannot"))
            .fact(error)
            .help("invalidate only the rkey of a type 2 window that the receiving QP has bound"),
        _ => return None,
    })
}

fn key(what: &str, key_error: KeyError) -> Draft {
    let KeyError {
        key,
        side,
        address,
        len,
        problem,
    } = key_error;
    let (name, other, region) = match side {
        KeyKind::Local => ("lkey", "rkey", "its local region"),
        KeyKind::Remote => ("rkey", "lkey", "the remote region"),
    };
    let draft = |rule, message: String| {
        Draft::error(rule, message).fact(format!(
            "{} at {address:#x}, {name} {key}",
            counted(len, "byte")
        ))
    };
    match problem {
        KeyProblem::Unknown => Draft {
            message_if_deregistered: Some(format!("{what} with an {name} that was deregistered")),
            ..draft(
                Rule::BadKey,
                format!("{what} with an {name} that no region has"),
            )
        }
        .help(format!(
            "use the {name} of the ibv_mr that covers the buffer"
        )),
        KeyProblem::Swapped => draft(
            Rule::BadKey,
            format!("{what} with a region's {other} in place of its {name}"),
        )
        .help(format!(
            "use mr->{name}; the two are equal on some adapters, which hides this"
        )),
        KeyProblem::OtherQp(_) => draft(
            Rule::BadKey,
            format!("{what} through a window of another QP"),
        )
        .fact(problem)
        .help("a type 2 window serves only the QP that bound it"),
        KeyProblem::OtherPd => draft(
            Rule::WrongPd,
            format!("{what} with an {name} of another protection domain"),
        )
        .help("register the buffer in the protection domain of the QP, or of its SRQ"),
        KeyProblem::Lacks(flag) => draft(
            Rule::MissingAccess,
            format!("{what} needs {flag}, which {region} lacks"),
        )
        .help(format!("register the region with {flag}")),
        KeyProblem::OutOfBounds { start, len: size } => {
            let (end, limit) = (
                address.saturating_add(len.into()),
                start.saturating_add(size),
            );
            let (way, excess) = match address < start {
                true => (
                    "before the start",
                    format!("begins {} before it", counted(start - address, "byte")),
                ),
                false => (
                    "past the end",
                    format!(
                        "ends {} past it",
                        counted(end.saturating_sub(limit), "byte")
                    ),
                ),
            };
            let help = match address < size && address < start {
                true => "give an address in the region, not an offset from its start",
                false => "check the address and the length, or register all of the buffer",
            };
            draft(Rule::OutOfBounds, format!("{what} {way} of {region}"))
                .fact(format!(
                    "the region is {} at {start:#x}, and the access {excess}",
                    counted(size, "byte")
                ))
                .help(help)
        }
        KeyProblem::Unmapped => draft(
            Rule::BadMemory,
            format!("{what} on memory that is not mapped, or is protected"),
        )
        .help("keep the pages of a region mapped while requests use them"),
    }
}

/// Adds to a draft what this process knows about the lkey that a request failed on.
pub(super) fn local(
    program: &Program,
    draft: Draft,
    qpn: QpId,
    request: &Request,
    key_error: KeyError,
) -> Draft {
    let was_live = request
        .sges
        .iter()
        .any(|entry| entry.sge.lkey == key_error.key && entry.region.is_some());
    if let Some(region) = of_another_device(program, qpn, key_error) {
        let what = format!("{} with an lkey of another device", request.opcode);
        return Draft::error(Rule::WrongPd, what)
            .fact(format!("lkey {}", key_error.key))
            .at("registered", &region.created)
            .help("register the buffer once for each device, in the protection domain of its QP");
    }
    with_history(draft, qpn, key_error, was_live)
}

/// The live MR that has the unknown key, if it belongs to another device context than the QP.
fn of_another_device(program: &Program, qpn: QpId, key_error: KeyError) -> Option<&Object> {
    let of_device = |device| program.region(device, key_error.key);
    let (region, registration) =
        of_device(qpn.device).or_else(|| program.device_ids().find_map(of_device))?;
    let qp = program.objects.get(&program.qps.get(&qpn)?.handle)?;
    let is_foreign = registration.is_live && region.uses.last() != qp.uses.last();
    (is_foreign && key_error.problem == KeyProblem::Unknown).then_some(region)
}

fn with_history(draft: Draft, qpn: QpId, key_error: KeyError, was_live: bool) -> Draft {
    let is_unknown = key_error.problem == KeyProblem::Unknown;
    let topic = Topic::Key {
        key: key_error.key.0,
        is_unknown: is_unknown && !was_live,
    };
    let verdict = if is_unknown && was_live {
        Verdict::DeregisteredInFlight
    } else {
        Verdict::Unchanged
    };
    verdict.amend(draft).ask(PeerQuery::own(qpn, topic), None)
}

/// Works out which SGE made a receive of `queue` fail, if one did.
pub(super) fn receive_failed(
    program: &Program,
    qpn: QpId,
    queue: Handle,
    receive: &Receive,
    status: Status,
) -> Option<Draft> {
    matches!(status, Status::LocalProtection | Status::LocalQpOperation).then_some(())?;
    let domain = program.objects.get(&queue)?.domain;
    let key_error =
        causes::check_local_keys(program, (qpn, domain), &receive.sges, Access::LOCAL_WRITE)?;
    let was_live = |entry: &PostedSge| entry.sge.lkey == key_error.key && entry.region.is_some();
    let draft = with_history(
        key("receive", key_error),
        qpn,
        key_error,
        receive.sges.iter().any(was_live),
    );
    Some(
        draft
            .blame(
                format!("QP {qpn}, wr_id {:#x}", receive.id),
                "posted",
                &receive.site,
            )
            .hardware(format!(
                "An adapter completes it with {status}, and the QP goes to ERR."
            )),
    )
}
