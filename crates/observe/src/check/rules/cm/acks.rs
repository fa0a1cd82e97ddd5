//! CM events that are acknowledged twice or never.

use std::collections::{HashMap, VecDeque};

use super::unanswered;
use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Program};
use crate::check::rule::{Rule, Severity};
use crate::check::rules::events as waits;
use crate::events::{CmEvent, CmId, Handle, cm_event_name};
use softverbs_model::text::counted;
use softverbs_os::inspect;
use softverbs_os::stack::CallSite;

/// How many acknowledged events are remembered.
const MAX_ACKNOWLEDGED: usize = 64;

/// The events of the program's own channels. librdmacm acknowledges those of a synchronous id itself.
#[derive(Default)]
pub(super) struct TakenEvents {
    outstanding: HashMap<Handle, Taken>,
    /// The latest, each with the call that acknowledged it.
    acknowledged: VecDeque<(Handle, Taken, CallSite)>,
    /// By synchronous id, the event that it held and that the program has acknowledged.
    released: HashMap<Handle, (Handle, CallSite)>,
}

struct Taken {
    /// The id that cannot be destroyed until the event is acknowledged. For a request it is the listener.
    owner: Handle,
    kind: u32,
    site: CallSite,
    time: u64,
}

pub(super) fn taken(program: &mut Program, call: &Call, event: &CmEvent) {
    (program.cm.events.acknowledged).retain(|(handle, ..)| *handle != event.event);
    program.cm.events.released.remove(&event.id.id);
    if program.channel_fd(&event.id).is_some() {
        let owner = event.listener.unwrap_or(event.id.id);
        let taken = Taken {
            owner,
            kind: event.kind,
            site: call.site.clone(),
            time: call.now,
        };
        program.cm.events.outstanding.insert(event.event, taken);
        waits::event_taken(program, call, owner, true);
    }
}

pub(super) fn acknowledging(program: &mut Program, out: &mut Drafts, call: &Call, event: Handle) {
    let events = &mut program.cm.events;
    if let Some(taken) = events.outstanding.remove(&event) {
        if let Some(owner) = program.objects.get_mut(&taken.owner) {
            owner.unacknowledged[1] = owner.unacknowledged[1].saturating_sub(1);
        }
        events.acknowledged.truncate(MAX_ACKNOWLEDGED - 1);
        return events
            .acknowledged
            .push_front((event, taken, call.site.clone()));
    }
    // An event begins with a pointer to its id, which `free` overwrites.
    let id = inspect::read_word(call.thread, event.0 as u64)
        .and_then(|id| program.cm.ids.get(&Handle(id as usize)));
    if let Some(id) = id.filter(|id| program.channel_fd(&id.members).is_none()) {
        // This is right if `id->event` is cleared next, as librdmacm's own code does.
        let released = (event, call.site.clone());
        program.cm.events.released.insert(id.members.id, released);
        return;
    }
    let acknowledged = program
        .cm
        .events
        .acknowledged
        .iter()
        .find(|(handle, ..)| *handle == event);
    if let Some((_, taken, first)) = acknowledged {
        out.add(
            Draft::error(Rule::EventAcks, "a CM event is acknowledged twice")
                .blame(
                    cm_event_name(taken.kind).to_string_lossy(),
                    "acknowledged",
                    &call.site,
                )
                .at("first acknowledged", first)
                .at("event taken", &taken.site)
                .hardware("librdmacm frees the event each time, which corrupts the heap.")
                .help("acknowledge each event exactly once, and copy what you need of it first"),
        );
    } else if id.is_some() {
        out.add(not_returned(event, &call.site));
    }
}

fn not_returned(event: Handle, site: &CallSite) -> Draft {
    Draft::error(
        Rule::EventAcks,
        "a CM event is acknowledged that rdma_get_cm_event did not return",
    )
    .blame(format!("the event at {:#x}", event.0), "acknowledged", site)
    .hardware("librdmacm frees it, which corrupts the heap.")
    .help("acknowledge the event itself and not a copy, and leave id->event to librdmacm")
}

/// Checks that an id, which a call is about to use, no longer holds an event that has been freed.
pub(super) fn shown(program: &mut Program, out: &mut Drafts, members: &CmId) {
    if let Some((event, site)) = program.cm.events.released.remove(&members.id)
        && members.event == Some(event)
    {
        out.add(not_returned(event, &site));
    }
}

/// Takes back an acknowledgement that has failed, which only an injected fault does.
pub(super) fn refused(program: &mut Program, event: Handle) {
    let events = &mut program.cm.events;
    let at = (events.acknowledged.iter()).position(|(handle, ..)| *handle == event);
    if let Some((_, taken, _)) = at.and_then(|at| events.acknowledged.remove(at)) {
        if let Some(owner) = program.objects.get_mut(&taken.owner) {
            owner.unacknowledged[1] += 1;
        }
        events.outstanding.insert(event, taken);
    }
}

pub(super) fn migrating(program: &mut Program, call: &Call, id: Handle) {
    if program
        .live_object(id)
        .is_some_and(|it| it.unacknowledged[1] > 0)
    {
        unanswered::begin(program, call, id, unanswered::Kind::Migration);
    }
}

pub(super) fn migration_hangs(program: &Program, id: Handle, site: &CallSite) -> Option<Draft> {
    let id = program
        .live_object(id)
        .filter(|it| it.unacknowledged[1] > 0)?;
    let is_alone = inspect::program_threads().is_some_and(|threads| threads.len() == 1);
    let message = "rdma_migrate_id hangs, because the id's events were not acknowledged";
    Some(
        Draft::new(Severity::error_if(is_alone), Rule::EventAcks, message)
            .blame(
                format!("{} outstanding", counted(id.unacknowledged[1], "event")),
                "called",
                site,
            )
            .at("last event taken", id.last_event.as_ref())
            .hardware("librdmacm waits for them for ever, and says nothing.")
            .help("call rdma_ack_cm_event first"),
    )
}

/// Reports the events that are left at exit.
pub fn exiting(program: &Program, out: &mut Drafts) {
    let left = &program.cm.events.outstanding;
    if let Some(first) = left
        .values()
        .min_by_key(|it| it.time)
        .filter(|_| !program.faults.have_fired)
    {
        let about = format!(
            "{}, of which the first is {}",
            counted(left.len() as u64, "event"),
            cm_event_name(first.kind).to_string_lossy()
        );
        out.add(
            Draft::new(
                Severity::Note,
                Rule::Leak,
                "the process exits with CM events that it has not acknowledged",
            )
            .blame(about, "event taken", &first.site)
            .hardware("Each holds memory, and rdma_destroy_id would wait for it for ever.")
            .help("call rdma_ack_cm_event for every event, on error paths too"),
        );
    }
}
