//! Mistakes with keys, bounds and access.

use super::Refusal;
use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic, Verdict};
use crate::check::program::{Object, Program, Receive, Request};
use crate::check::rule::{Rule, Severity};
use softverbs_model::text::counted;
use softverbs_model::{
    Access, CompletionError, Error, KeyError, KeyKind, KeyProblem, KeyUse, MemoryProblem, Qpn,
    Status,
};

pub(super) fn refused(out: &mut Drafts, refusal: &Refusal<'_>) {
    let draft = match *refusal.error {
        Error::NoLocalWrite => Draft::error(
            Rule::MissingAccess,
            "a region asks for remote write or atomic access without local write",
        )
        .help("add IBV_ACCESS_LOCAL_WRITE"),
        Error::BadMemory { problem, .. } if refusal.function.contains("reg_mr") => {
            // Libraries ask for write access first, to learn whether they can have it.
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
                .fact(refusal.error)
                .help(help)
        }
        _ => return,
    };
    out.add(refusal.blame(draft, refusal.function));
}

pub(super) fn fault(what: &str, fault: CompletionError) -> Option<Draft> {
    Some(match fault {
        CompletionError::LocalKey(fault) | CompletionError::RemoteKey(fault) => key(what, fault),
        CompletionError::ReceiveKey(fault) => key("receive", fault),
        CompletionError::QpAccess(flag) => Draft::error(Rule::MissingAccess, format!("{what} to a QP that lacks {flag}"))
            .help(format!("add {flag} to the responder's qp_access_flags: both the QP and the region must allow it")),
        CompletionError::Unaligned(address) => Draft::error(Rule::UnalignedAtomic, format!("{what} on an address that is not a multiple of 8"))
            .fact(format!("{address:#x} is {} past one", counted(address % 8, "byte")))
            .help("align the word to 8 bytes"),
        CompletionError::Nak(Status::RemoteAccess) => Draft::error(Rule::BadKey, format!("{what} that a responder on the network refuses access to"))
            .help("check the rkey, the bounds and the access flags; a checked responder says which is wrong"),
        CompletionError::RemoteInvalidate(_) => Draft::error(Rule::BadKey, format!("{what} that invalidates a key that it cannot"))
            .fact(fault)
            .help("invalidate only the rkey of a type 2 window that the receiving QP has bound"),
        _ => return None,
    })
}

fn key(what: &str, fault: KeyError) -> Draft {
    let KeyError {
        key,
        side,
        address,
        len,
        problem,
    } = fault;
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
        KeyProblem::Unknown => draft(
            Rule::BadKey,
            format!("{what} with an {name} that no region has"),
        )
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

/// Adds the history of a key of this process.
pub(super) fn local(
    program: &Program,
    draft: Draft,
    qpn: Qpn,
    request: &Request,
    fault: KeyError,
) -> Draft {
    let was_live = request
        .pieces
        .iter()
        .any(|piece| piece.sge.lkey == fault.key && piece.region.is_some());
    if let Some(region) = of_another_device(program, qpn, fault) {
        let what = format!("{} with an lkey of another device", request.opcode);
        return Draft::error(Rule::WrongPd, what)
            .fact(format!("lkey {}", fault.key))
            .at("registered", &region.created)
            .help("register the buffer once for each device, in the protection domain of its QP");
    }
    with_history(draft, qpn, fault, was_live)
}

/// The live region of a key that the QP's device does not know. An object's last use is its context.
fn of_another_device(program: &Program, qpn: Qpn, fault: KeyError) -> Option<&Object> {
    let (region, registration) = program.region(fault.key)?;
    let qp = program.objects.get(&program.qps.get(&qpn)?.handle)?;
    let is_foreign = registration.is_live && region.uses.last() != qp.uses.last();
    (is_foreign && fault.problem == KeyProblem::Unknown).then_some(region)
}

fn with_history(draft: Draft, qpn: Qpn, fault: KeyError, was_live: bool) -> Draft {
    let is_unknown = fault.problem == KeyProblem::Unknown;
    let topic = Topic::Key {
        key: fault.key.0,
        is_unknown: is_unknown && !was_live,
    };
    let verdict = if is_unknown && was_live {
        Verdict::DeregisteredInFlight
    } else {
        Verdict::Stands
    };
    verdict.amend(draft).ask(PeerQuery::new(qpn, topic), None)
}

/// Finds what is wrong with the list of a receive that has failed.
pub(super) fn receive_failed(
    program: &Program,
    qpn: Qpn,
    receive: &Receive,
    status: Status,
) -> Option<Draft> {
    let pieces = receive
        .pieces
        .iter()
        .filter(|_| status == Status::LocalProtection);
    let faults = pieces.map(|piece| {
        let live = program
            .region(piece.sge.lkey)
            .filter(|(_, registration)| registration.is_live);
        let region = live.map(|(_, registration)| registration.region);
        let wanted = KeyUse {
            key: piece.sge.lkey,
            side: KeyKind::Local,
            address: piece.sge.addr,
            len: piece.sge.length,
            needs: Access::LOCAL_WRITE,
            pd: region.map_or(0, |region| region.pd),
            qpn,
        };
        let problem = region
            .map_or(Err(KeyProblem::Unknown), |region| region.check(&wanted))
            .err();
        (piece, wanted, problem)
    });
    // If nothing else is wrong, the domain is.
    let (piece, wanted, problem) = faults.min_by_key(|(_, _, problem)| problem.is_none())?;
    let fault = wanted.error(problem.unwrap_or(KeyProblem::OtherPd));
    let draft = with_history(key("receive", fault), qpn, fault, piece.region.is_some());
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
