//! CM calls that are made at the wrong stage, on the wrong id or with wrong arguments.

use std::net::SocketAddr;

use super::{Id, Stage, Transition};
use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Program};
use crate::check::rule::{Rule, Severity};
use crate::check::rules::lifetimes;
use crate::events::{self, BadList, ConnectionParameters, Handle, ObjectKind, Value};
use softverbs_model::text::counted;

/// Ports below this need `CAP_NET_BIND_SERVICE` (`cma_use_port` in Linux's cma.c).
const FIRST_ORDINARY_PORT: u16 = 1024;

impl Id {
    fn blame(&self, draft: Draft, function: &str, call: &Call) -> Draft {
        draft.blame(
            format!("{function} on {}", self.describe()),
            "called",
            &call.site,
        )
    }
}

/// Reports a call that does not wait for the event of the call before it.
pub(super) fn too_early(
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    id: &Id,
    awaited: &str,
) {
    let draft = Draft::warning(Rule::BadCmCall, format!("{} is called before {awaited} is taken", entered.function))
        .at("resolving begun", &id.progress.site)
        .hardware("Linux resolves in the background, so the call fails with EINVAL whenever that has not finished.")
        .help(format!("take {awaited} with rdma_get_cm_event first"));
    out.add(id.blame(draft, entered.function, call));
}

pub(super) fn wild_pointer(
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    bad: BadList,
) {
    if let BadList::Wild {
        member, address, ..
    } = bad
    {
        out.add(
            Draft::error(
                Rule::BadCmCall,
                format!("{member} points to memory that cannot be read"),
            )
            .blame(
                format!("{} with {member} {address:#x}", entered.function),
                "called",
                &call.site,
            )
            .hardware("librdmacm follows the pointer, and crashes.")
            .help("zero the rdma_conn_param before it is filled"),
        );
    }
}

pub(super) fn binding(
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    source: SocketAddr,
) {
    if (1..FIRST_ORDINARY_PORT).contains(&source.port()) {
        out.add(Draft::warning(Rule::NonPortable, "an id is bound to a privileged port")
            .blame(format!("{} to {source}", entered.function), "called", &call.site)
            .hardware("With any adapter, Linux refuses a port below 1024 with EACCES, unless the process has CAP_NET_BIND_SERVICE.")
            .help("use a port from 1024 up, and check that sin_port is in network byte order"));
    }
}

pub(super) fn offering(
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    id: &Id,
    offer: &ConnectionParameters,
) {
    let needs_qp = match id.undo.as_ref().map(|(before, _)| before.stage) {
        Some(Stage::Requested) => entered.function == "rdma_accept",
        Some(Stage::RouteResolved) => entered.function == "rdma_connect" && !id.members.is_datagram,
        _ => false,
    };
    if needs_qp && id.members.qp.is_none() && offer.qpn.get() == 0 {
        out.add(id.blame(
            without_qp(Severity::Warning, entered.function),
            entered.function,
            call,
        ));
    }
}

fn without_qp(severity: Severity, function: &str) -> Draft {
    Draft::new(severity, Rule::BadCmCall, format!("{function} on an id that has no QP"))
        .fact("id->qp is NULL, and conn_param gives no qp_num")
        .hardware("Linux fails the call with EINVAL, or connects the peer to a QP that does not exist.")
        .help("call rdma_create_qp on this id first, or put the number of your own QP in conn_param->qp_num")
}

/// Checks an id's members, before the library follows them.
pub(super) fn shown(out: &mut Drafts, call: &Call, entered: &events::Call<'_>, id: &Id) {
    if entered.function == "rdma_destroy_qp" && id.members.qp.is_none() {
        let draft = Draft::warning(Rule::BadCmCall, "rdma_destroy_qp on an id that has no QP")
            .hardware("librdmacm gives the null pointer to ibv_destroy_qp, which crashes.")
            .help("test id->qp first; a QP of ibv_create_qp is destroyed with ibv_destroy_qp");
        out.add(id.blame(draft, entered.function, call));
    }
}

pub(super) fn destroying(
    program: &Program,
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    object: Handle,
) {
    let ids = &program.cm.ids;
    let (severity, message, user, help) = match entered.function {
        // `ibv_destroy_qp` still works afterwards, and `rping` relies on that.
        "rdma_destroy_id" => (
            Severity::Note,
            "a CM id is destroyed before its QP",
            ids.get(&object)
                .and_then(|id| program.live_object(id.members.qp?)),
            "call rdma_destroy_qp first",
        ),
        "rdma_destroy_event_channel" => (
            Severity::Warning,
            "an event channel is destroyed before its ids",
            (ids.values().filter(|id| id.members.channel == object))
                .filter_map(|id| program.live_object(id.members.id))
                .min_by_key(|id| id.epoch),
            "destroy each id of the channel first, including those that came with requests",
        ),
        _ => return,
    };
    if let Some(user) = user.filter(|_| !program.faults.have_failed_destroy) {
        out.add(Draft::new(severity, Rule::StillInUse, message)
            .blame(format!("{} on {:#x}", entered.function, object.0), "destroyed", &call.site)
            .at(format!("{} created", user.kind.name()), &user.created)
            .hardware("librdmacm does not refuse it, and what is left can no longer be destroyed through librdmacm.")
            .help(help));
    }
}

/// Reports why a call has failed, if the id's stage or the call's arguments show it.
pub fn explain_failure(
    program: &Program,
    out: &mut Drafts,
    call: &Call,
    failed: &events::Call<'_>,
    errno: i32,
) {
    let Some(id) = failed
        .object()
        .and_then(|id| program.cm.ids.get(&id))
        .filter(|_| errno == libc::EINVAL)
    else {
        return;
    };
    let draft = wrong_stage(program, failed, id)
        .or_else(|| long_private_data(failed, id))
        .or_else(|| wrong_offer(program, failed, id))
        .or_else(|| wrong_queue(program, failed, id));
    if let Some(mut draft) = draft {
        if draft.hardware.is_empty() {
            draft = draft.hardware(format!(
                "With an adapter, {} fails with EINVAL and says no more.",
                failed.function
            ));
        }
        out.add(id.blame(draft, failed.function, call));
    }
}

fn wrong_stage(program: &Program, failed: &events::Call<'_>, id: &Id) -> Option<Draft> {
    let (transition, (before, _)) = Transition::of(failed.function).zip(id.undo.as_ref())?;
    // Code that cleans up disconnects whatever it has.
    let is_certain = transition.to != Stage::Disconnected;
    // Another thread may just have taken the event that ends what this call answers.
    let is_too_late =
        before.stage == Stage::EndedByPeer && transition.from.contains(&Stage::Responded);
    let is_wrong = !transition.from.contains(&before.stage)
        && !is_too_late
        && (is_certain || !program.faults.have_fired);
    is_wrong.then(|| {
        Draft::new(
            Severity::error_if(is_certain),
            Rule::BadCmCall,
            format!("{} on an id that {}", failed.function, before.stage.words()),
        )
        .at("id last changed", &before.site)
        .help(transition.help)
    })
}

/// The room is that of the InfiniBand CM's messages, less the 36 bytes of a request's IP header.
fn long_private_data(failed: &events::Call<'_>, id: &Id) -> Option<Draft> {
    let offered = || id.offer.map(|offer| u64::from(offer.private_data_len));
    let (len, rooms) = match (failed.function, failed.arguments.last()?.value) {
        ("rdma_connect", _) => (offered()?, [56, 180]),
        ("rdma_accept", _) => (offered()?, [196, 136]),
        ("rdma_reject" | "rdma_reject_ece", Value::Unsigned(len)) => (len, [148, 136]),
        _ => return None,
    };
    let room = rooms[usize::from(id.members.is_datagram)];
    (len > room).then(|| {
        Draft::error(
            Rule::BadCmCall,
            format!("the private data of {} is too long", failed.function),
        )
        .fact(format!(
            "it has {}, and there is room for {room}",
            counted(len, "byte")
        ))
        .help("send the rest as the connection's first message")
    })
}

fn wrong_offer(program: &Program, failed: &events::Call<'_>, id: &Id) -> Option<Draft> {
    /// Asks for the most that the device allows.
    const MOST: u8 = 0xff;
    if !matches!(failed.function, "rdma_connect" | "rdma_accept") || id.members.is_datagram {
        return None;
    }
    let Some(offer) = id.offer else {
        return id
            .members
            .qp
            .is_none()
            .then(|| without_qp(Severity::Error, failed.function));
    };
    let limits = program
        .device(program.objects.get(&id.members.context?)?.device)?
        .limits
        .read_depths();
    let depths = [
        (
            "responder_resources",
            offer.responder_resources,
            limits.responder,
        ),
        ("initiator_depth", offer.initiator_depth, limits.initiator),
    ];
    let (name, asked, most) = depths
        .into_iter()
        .find(|(_, asked, most)| asked > most && *asked != MOST)?;
    Some(Draft::error(Rule::ReadDepth, format!("{name} is {asked}, and the device allows {most}"))
        .help("zero the rdma_conn_param, and keep within max_qp_rd_atom and max_qp_init_rd_atom of ibv_query_device"))
}

fn wrong_queue(program: &Program, failed: &events::Call<'_>, id: &Id) -> Option<Draft> {
    let function = failed.function;
    let makes_qp = matches!(function, "rdma_create_qp" | "rdma_create_qp_ex");
    if !makes_qp && !matches!(function, "rdma_create_srq" | "rdma_create_srq_ex") {
        return None;
    }
    if let Some(qp) = id.members.qp.filter(|_| makes_qp) {
        return Some(
            Draft::error(
                Rule::BadCmCall,
                format!("{function} on an id that has a QP"),
            )
            .at("QP created", program.created(qp))
            .help("an id has one QP, which only rdma_destroy_qp takes from it"),
        );
    }
    let Some(context) = id.members.context else {
        return Some(Draft::error(Rule::BadCmCall, format!("{function} on an id that has no device yet"))
            .at("id last changed", &id.progress.site)
            .help("a client waits for RDMA_CM_EVENT_ADDR_RESOLVED, and a server uses the request's event->id"));
    };
    let pd = program.live_object(failed.objects().nth(1)?)?;
    (pd.uses.last() != Some(&context)).then(|| {
        Draft::error(Rule::WrongPd, format!("{function} with a PD of another context than the id's"))
            .at("PD created", &pd.created)
            .help("allocate the PD on id->verbs: a context of ibv_open_device is another, even on the same device")
    })
}

/// Checks the objects of a call, before the library follows their pointers and perhaps crashes.
pub(super) fn uses_dead_objects(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
) {
    // Our own device refuses a dead object, which is reported then.
    for handle in entered.objects().filter(|_| !program.has_hints) {
        let Some(object) = (program.objects.get(&handle)).filter(|it| it.destroyed.is_some())
        else {
            continue;
        };
        // The system's librdmacm may have put an id or a channel of its own at the address.
        let is_dead = match object.kind {
            ObjectKind::CmChannel { .. } => {
                (program.cm.ids.values()).all(|id| id.members.channel != handle)
            }
            _ => lifetimes::looks_freed(call, handle),
        };
        if is_dead {
            lifetimes::used_after_destroy(program, out, call, entered.function, handle);
        }
    }
}
