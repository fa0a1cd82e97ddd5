//! Mistakes with the connection manager. This module follows each id from stage to stage.
//!
//! A call moves its id as it begins, since another thread may take its event before it returns. The move
//! is undone if the call fails.

mod acks;
mod calls;
pub mod failures;
mod unanswered;

use std::collections::{BTreeMap, HashMap};

use self::acks::TakenEvents;
use self::unanswered::Unanswered;
use crate::check::draft::Drafts;
use crate::check::program::{Call, Program};
use crate::events::{
    self, CmEvent, CmEventKind, CmId, ConnectionParameters, Event, EventData, Handle, ObjectKind,
};
use softverbs_model::Qpn;
use softverbs_model::trace::Listener;
use softverbs_os::stack::CallSite;

pub(super) use self::calls::explain_failure;
pub(super) use self::unanswered::tick;

/// What the rules keep about the connection manager.
#[derive(Default)]
pub struct Cm {
    ids: HashMap<Handle, Id>,
    unanswered: BTreeMap<Handle, Unanswered>,
    events: TakenEvents,
    has_had_calls: bool,
}

struct Id {
    members: CmId,
    progress: Progress,
    /// The progress before the latest call that changes it, and the start of that call.
    undo: Option<(Progress, u64)>,
    /// What the call in progress offers.
    offer: Option<ConnectionParameters>,
    /// The QP that it has offered, if that is not its own.
    foreign_qp: Option<Qpn>,
}

#[derive(Clone)]
struct Progress {
    stage: Stage,
    /// The call that brought the id to its stage, or that took the event which did.
    site: CallSite,
    /// The event that ends the resolving of an address or a route, until the program takes it.
    awaited: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Idle,
    Bound,
    AddressResolved,
    RouteResolved,
    Listening,
    Connecting,
    /// The program has taken the peer's request.
    Requested,
    /// The program has taken the peer's response, on an id that has no QP.
    Responded,
    Connected,
    Rejected,
    Disconnected,
    /// An event has said that the peer has ended or refused the connection.
    EndedByPeer,
}

impl Stage {
    /// Words that follow "an id that".
    fn words(self) -> &'static str {
        match self {
            Self::Idle => "has no address",
            Self::Bound => "is bound, and has no destination",
            Self::AddressResolved => "has an address and no route",
            Self::RouteResolved => "has a route, and has not connected",
            Self::Listening => "is a listener",
            Self::Connecting => "is connecting",
            Self::Requested => "came with a request",
            Self::Responded => "has the peer's response",
            Self::Connected => "is connected",
            Self::Rejected => "has rejected its request",
            Self::Disconnected => "has disconnected",
            Self::EndedByPeer => "its peer has refused or left",
        }
    }
}

/// What a call needs of an id, and what it makes of it.
struct Transition {
    from: &'static [Stage],
    to: Stage,
    /// The event that the program must wait for before its next call.
    event: Option<&'static str>,
    help: &'static str,
}

impl Transition {
    /// The stages are those of `cma_comp_exch` in Linux's drivers/infiniband/core/cma.c.
    fn of(function: &str) -> Option<Self> {
        use Stage::*;
        const CLIENT: &str = "a client calls rdma_resolve_addr, rdma_resolve_route and rdma_connect once each, in that order; \
            to try again, it creates a new id";
        const SERVER: &str = "a server calls rdma_bind_addr and rdma_listen once each, on an id that it uses for nothing else";
        const ANSWER: &str =
            "answer each RDMA_CM_EVENT_CONNECT_REQUEST once, on event->id and not on the listener";
        let (from, to, event, help): (&[_], _, _, _) = match function {
            "rdma_bind_addr" => (&[Idle], Bound, None, SERVER),
            "rdma_listen" => (&[Idle, Bound], Listening, None, SERVER),
            "rdma_resolve_addr" => (
                &[Idle, Bound],
                AddressResolved,
                Some("RDMA_CM_EVENT_ADDR_RESOLVED"),
                CLIENT,
            ),
            "rdma_resolve_route" => (
                &[AddressResolved],
                RouteResolved,
                Some("RDMA_CM_EVENT_ROUTE_RESOLVED"),
                CLIENT,
            ),
            "rdma_connect" => (&[RouteResolved], Connecting, None, CLIENT),
            "rdma_accept" => (&[Requested, Responded], Connected, None, ANSWER),
            "rdma_reject" | "rdma_reject_ece" => (&[Requested, Responded], Rejected, None, ANSWER),
            "rdma_establish" => (
                &[Responded],
                Connected,
                None,
                "call it once, after RDMA_CM_EVENT_CONNECT_RESPONSE, on an id that has no QP",
            ),
            "rdma_disconnect" => (
                &[
                    Connecting,
                    Requested,
                    Responded,
                    Connected,
                    Rejected,
                    Disconnected,
                    EndedByPeer,
                ],
                Disconnected,
                None,
                "disconnect only an id that has connected or accepted; any id can be destroyed",
            ),
            _ => return None,
        };
        Some(Self {
            from,
            to,
            event,
            help,
        })
    }
}

impl Id {
    /// Describes it, as in "id 0x5581c0 from 10.0.0.1:40000 to 10.0.0.2:7471".
    fn describe(&self) -> String {
        let CmId {
            id,
            source,
            destination,
            ..
        } = self.members;
        let end = |word, address: Option<std::net::SocketAddr>| {
            address.map_or(String::new(), |it| format!(" {word} {it}"))
        };
        let source = end(if destination.is_some() { "from" } else { "at" }, source);
        format!("id {:#x}{source}{}", id.0, end("to", destination))
    }
}

impl Program {
    /// The descriptor of an id's channel, unless the id is synchronous.
    fn channel_fd(&self, id: &CmId) -> Option<i32> {
        match self.live_object(id.channel)?.kind {
            ObjectKind::CmChannel { fd } => Some(fd),
            _ => None,
        }
    }
}

pub(super) fn is_in_use(program: &Program) -> bool {
    program.cm.has_had_calls
}

pub fn is_cm_call(call: &events::Call<'_>) -> bool {
    call.function.starts_with("rdma_")
}

/// Runs the rules on an event of a CM call. `listeners` are those of the host that has refused a connection.
pub(super) fn read(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    event: &Event<'_>,
    listeners: &[Listener],
) {
    let target = event.call.object().unwrap_or_default();
    match event.data {
        EventData::BadList(bad) => calls::wild_pointer(out, call, event.call, bad),
        EventData::Enter => {
            program.cm.has_had_calls = true;
            match event.call.function {
                "rdma_ack_cm_event" => acks::acknowledging(program, out, call, target),
                _ => calls::uses_dead_objects(program, out, call, event.call),
            }
            entering(program, out, call, event.call, target);
        }
        EventData::CmId(members) => shown(program, out, call, event.call, members),
        EventData::Addresses {
            source: Some(source),
            ..
        } => calls::binding(out, call, event.call, source),
        EventData::Offering(offer) => {
            if let Some(id) = program.cm.ids.get_mut(&target) {
                id.offer = Some(offer);
                id.foreign_qp = id.members.qp.is_none().then_some(offer.qpn);
                calls::offering(out, call, event.call, id, &offer);
            }
        }
        EventData::Destroying(object) => calls::destroying(program, out, call, event.call, object),
        EventData::Destroyed(object) if program.live_object(object).is_none() => {
            program.cm.ids.remove(&object);
            program.cm.unanswered.remove(&object);
        }
        EventData::CmEvent(taken) => {
            acks::taken(program, call, taken);
            happened(program, out, call, taken, listeners);
        }
        EventData::HeldCmEvent(held) => happened(program, out, call, held, listeners),
        EventData::Return {
            failure: Some(_), ..
        } if event.call.function == "rdma_ack_cm_event" => acks::refused(program, target),
        EventData::Return { failure, .. } => {
            returned(program, event.call, target, failure.map(|it| it.errno))
        }
        _ => {}
    }
}

fn shown(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    members: &CmId,
) {
    if program.live_object(members.id).is_none() {
        return;
    }
    acks::shown(program, out, members);
    // A call that shows an id other than its argument has created it.
    if entered.object() == Some(members.id)
        && let Some(id) = program.cm.ids.get_mut(&members.id)
    {
        id.members = *members;
        if entered.function == "rdma_migrate_id" {
            id.members.channel = entered.objects().nth(1).unwrap_or_default();
            return acks::migrating(program, call, members.id);
        }
        return calls::shown(out, call, entered, id);
    }
    let stage = match entered.function {
        "rdma_create_id" => Stage::Idle,
        "rdma_create_ep" if members.destination.is_some() => Stage::RouteResolved,
        "rdma_create_ep" => Stage::Bound,
        _ => Stage::Requested,
    };
    if let Some(source) = members
        .source
        .filter(|_| entered.function == "rdma_create_ep")
    {
        calls::binding(out, call, entered, source);
    }
    let progress = Progress {
        stage,
        site: call.site.clone(),
        awaited: None,
    };
    program.cm.ids.insert(
        members.id,
        Id {
            members: *members,
            progress,
            undo: None,
            offer: None,
            foreign_qp: None,
        },
    );
    program.cm.unanswered.remove(&members.id);
    if stage == Stage::Requested {
        unanswered::begin(program, call, members.id, unanswered::Kind::Request);
    }
}

fn entering(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    entered: &events::Call<'_>,
    target: Handle,
) {
    let Some((transition, id)) = Transition::of(entered.function).zip(program.cm.ids.get(&target))
    else {
        return;
    };
    let (before, is_synchronous) = (
        id.progress.clone(),
        program.channel_fd(&id.members).is_none(),
    );
    let is_allowed = transition.from.contains(&before.stage);
    if let Some(awaited) = before.awaited.filter(|_| is_allowed) {
        calls::too_early(out, call, entered, id, awaited);
    }
    if is_allowed && before.stage != Stage::Disconnected {
        program.cm.unanswered.remove(&target);
    }
    if (before.stage, transition.to) == (Stage::Connected, Stage::Disconnected)
        && !id.members.is_datagram
    {
        unanswered::begin(program, call, target, unanswered::Kind::OwnDisconnection);
    }
    if let Some(id) = program.cm.ids.get_mut(&target) {
        (id.undo, id.offer) = (Some((before, entered.start)), None);
        if is_allowed {
            let awaited = transition.event.filter(|_| !is_synchronous);
            id.progress = Progress {
                stage: transition.to,
                site: call.site.clone(),
                awaited,
            };
        }
    }
}

fn returned(program: &mut Program, call: &events::Call<'_>, target: Handle, errno: Option<i32>) {
    let is_synchronous =
        (program.cm.ids.get(&target)).is_some_and(|id| program.channel_fd(&id.members).is_none());
    let Some(id) = program.cm.ids.get_mut(&target) else {
        return;
    };
    let Some((before, _)) = id.undo.take_if(|(_, start)| *start == call.start) else {
        return;
    };
    match (errno, id.progress.stage) {
        (None, Stage::Connecting) if is_synchronous => id.progress.stage = Stage::Connected,
        // With these a synchronous id has made its call, and has only stopped waiting for the event.
        (None | Some(libc::EAGAIN | libc::EINTR), _) | (_, Stage::EndedByPeer) => {}
        (Some(_), _) => id.progress = before,
    }
    if is_synchronous || errno.is_some() {
        unanswered::end(program, target, unanswered::Kind::OwnDisconnection);
    }
}

/// Moves an id as an event says.
fn happened(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    event: &CmEvent,
    listeners: &[Listener],
) {
    use CmEventKind::*;
    let (handle, Some(kind)) = (event.id.id, CmEventKind::of(event)) else {
        return;
    };
    failures::report(program, out, event, kind, listeners);
    let Some(id) = program.cm.ids.get_mut(&handle) else {
        return;
    };
    let before = id.progress.stage;
    id.members = event.id;
    let stage = match (kind, before) {
        (AddressResolved, Stage::AddressResolved) | (RouteResolved, Stage::RouteResolved) => {
            return id.progress.awaited = None;
        }
        (AddressError, Stage::AddressResolved) => Stage::Bound,
        (RouteError, Stage::RouteResolved) => Stage::AddressResolved,
        (Response, Stage::Connecting) => Stage::Responded,
        (Established, Stage::Connecting) => Stage::Connected,
        (Disconnected | DeviceRemoval, Stage::Disconnected) => {
            program.cm.unanswered.remove(&handle);
            if id.foreign_qp.is_some() {
                unanswered::begin(program, call, handle, unanswered::Kind::Flush);
            }
            return;
        }
        (ConnectError | Unreachable | Rejected | Disconnected | DeviceRemoval, _) => {
            Stage::EndedByPeer
        }
        _ => return,
    };
    id.progress = Progress {
        stage,
        site: call.site.clone(),
        awaited: None,
    };
    program.cm.unanswered.remove(&handle);
    match (kind, before) {
        (Response, _) => unanswered::begin(program, call, handle, unanswered::Kind::Response),
        (Disconnected, Stage::Connected) if event.status == 0 => {
            unanswered::begin(program, call, handle, unanswered::Kind::PeersDisconnection);
        }
        _ => {}
    }
}

pub(super) use self::acks::exiting;
