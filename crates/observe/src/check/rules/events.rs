//! Mistakes in waiting for events, and in acknowledging them.
//!
//! A thread that sleeps where nothing will wake it may yet be helped by another. So such a finding
//! waits for some ticks, and is an error only if the program has no other thread.

use std::collections::HashMap;

use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Program};
use crate::check::rule::{Rule, Severity};
use softverbs_model::text::{counted, one};
use softverbs_model::trace::{CqStatus, Handle};
use softverbs_os::inspect;
use softverbs_os::stack::CallSite;

/// How many ticks in a row a sleep must look hopeless.
const PATIENCE: u32 = 15;

/// A thread that waits on a completion channel, or to destroy an object.
pub struct Sleeper {
    object: Handle,
    is_destroying: bool,
    site: CallSite,
    hopeless_ticks: u32,
}

pub(super) fn sleeping(program: &mut Program, call: &Call, channel: Handle) {
    sleep(program, call, channel, false);
}

pub(super) fn destroying(program: &mut Program, call: &Call, object: Handle) {
    let known = program.objects.get(&object);
    if known.is_some_and(|object| object.unacknowledged != [0; 2]) {
        sleep(program, call, object, true);
    }
}

fn sleep(program: &mut Program, call: &Call, object: Handle, is_destroying: bool) {
    let sleeper = Sleeper {
        object,
        is_destroying,
        site: call.site.clone(),
        hopeless_ticks: 0,
    };
    program.sleepers.insert(call.thread, sleeper);
}

pub(super) fn handed(program: &mut Program, call: &Call, object: Handle, is_async: bool) {
    if let Some(object) = program.objects.get_mut(&object) {
        object.unacknowledged[usize::from(is_async)] += 1;
        object.last_event = Some(call.site.clone());
    }
}

pub(super) fn acknowledged(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    object: Handle,
    events: u32,
    are_async: bool,
) {
    let Some(object) = program
        .objects
        .get_mut(&object)
        .filter(|object| object.destroyed.is_none())
    else {
        return;
    };
    let owed = object.unacknowledged[usize::from(are_async)];
    object.unacknowledged[usize::from(are_async)] = owed.saturating_sub(events.into());
    if u64::from(events) > owed {
        let about = format!(
            "{} acknowledged on {}, with {owed} outstanding",
            counted(events, "event"),
            object.title()
        );
        out.add(Draft::error(Rule::EventAcks, "more events are acknowledged than were received")
            .blame(about, "acknowledged", &call.site)
            .at("last event taken", object.last_event.as_ref())
            .hardware("libibverbs waits for the two counts to be equal, so destroying the object can hang.")
            .help("acknowledge each event exactly once; ibv_ack_cq_events counts events, not completions"));
    }
}

impl Sleeper {
    /// The CQs of its channel, oldest first.
    fn cqs(&self, program: &Program) -> Vec<Handle> {
        let live = program
            .objects
            .iter()
            .filter(|(_, cq)| cq.destroyed.is_none() && cq.uses.contains(&self.object));
        let mut cqs: Vec<_> = live.map(|(handle, cq)| (cq.epoch, *handle)).collect();
        cqs.sort();
        cqs.into_iter().map(|(_, handle)| handle).collect()
    }

    fn is_open(&self) -> bool {
        self.hopeless_ticks < PATIENCE
    }
}

/// The CQs whose state the next [`tick`] needs.
pub fn awaited_cqs(program: &Program) -> Vec<Handle> {
    let sleepers = program
        .sleepers
        .values()
        .filter(|sleeper| sleeper.is_open() && !sleeper.is_destroying);
    sleepers.flat_map(|sleeper| sleeper.cqs(program)).collect()
}

pub(super) fn tick(program: &mut Program, out: &mut Drafts, backlogs: &HashMap<Handle, CqStatus>) {
    let mut sleepers = std::mem::take(&mut program.sleepers);
    sleepers.retain(|thread, sleeper| {
        let draft = match sleeper.is_destroying {
            _ if !sleeper.is_open() => return true,
            true => unacknowledged(program, sleeper),
            false => lost_wakeup(program, sleeper, backlogs),
        };
        sleeper.hopeless_ticks = if draft.is_some() {
            sleeper.hopeless_ticks + 1
        } else {
            0
        };
        let Some((draft, needs_solitude)) = draft.filter(|_| !sleeper.is_open()) else {
            return true;
        };
        match inspect::program_threads() {
            // It has been cancelled.
            Some(threads) if !threads.contains(thread) => return false,
            Some(threads) if threads.len() == 1 => out.add(draft),
            _ if needs_solitude => {}
            _ => out.add(Draft {
                severity: Severity::Warning,
                ..draft.fact("another thread may yet see to it")
            }),
        }
        true
    });
    program.sleepers = sleepers;
}

/// A draft, and whether it is worth nothing if there are other threads.
type Suspicion = Option<(Draft, bool)>;

fn unacknowledged(program: &Program, sleeper: &Sleeper) -> Suspicion {
    let object = program.objects.get(&sleeper.object)?;
    let owed = Some(object.unacknowledged.iter().sum::<u64>()).filter(|owed| *owed > 0)?;
    let draft = Draft::error(Rule::EventAcks, format!("destroying {} hangs, because its events were not acknowledged", one(object.name)))
        .blame(format!("{} of {} outstanding", counted(owed, "event"), object.title()), "destroyed", &sleeper.site)
        .at("last event taken", object.last_event.as_ref())
        .hardware("libibverbs waits for them for ever, and says nothing.")
        .help("call ibv_ack_cq_events or ibv_ack_async_event for every event, before destroying its object");
    Some((draft, false))
}

fn lost_wakeup(
    program: &Program,
    sleeper: &Sleeper,
    backlogs: &HashMap<Handle, CqStatus>,
) -> Suspicion {
    let cqs = sleeper
        .cqs(program)
        .into_iter()
        .map(|cq| Some((cq, *backlogs.get(&cq)?)));
    let cqs: Vec<_> = cqs.collect::<Option<_>>()?;
    // A CQ that is armed for solicited completions holds the others on purpose.
    let is_missed = |backlog: &CqStatus| {
        backlog.completions > 0 && backlog.is_armed == backlog.is_armed_for_all
    };
    let missed = cqs
        .iter()
        .filter(|(_, backlog)| is_missed(backlog))
        .max_by_key(|(_, backlog)| backlog.receives);
    let is_deaf = cqs.iter().all(|(_, backlog)| !backlog.is_armed);
    let (cq, backlog) = missed.or(cqs.first().filter(|_| is_deaf))?;
    let draft = match backlog.is_armed {
        false => Draft::new(Severity::error_if(is_deaf), Rule::LostWakeup, "a thread sleeps on a CQ that is not armed")
            .hardware("An adapter raises one event for each ibv_req_notify_cq, so this CQ will not wake the thread.")
            .help("call ibv_req_notify_cq before the first wait, and again after each event"),
        // A program may leave the completions of its sends for later.
        true => Draft::new(Severity::error_if(backlog.receives > 0), Rule::LostWakeup, "a thread sleeps on a CQ that holds unpolled completions")
            .hardware("An adapter raises no event for what came before the CQ was armed: the thread sleeps until more comes.")
            .help("after ibv_req_notify_cq, poll until the CQ is empty, and only then wait"),
    };
    let about = format!(
        "the CQ holds {}",
        counted(backlog.completions, "completion")
    );
    Some((
        draft
            .blame(about, "asleep", &sleeper.site)
            .at("CQ created", program.created(*cq)),
        missed.is_none(),
    ))
}
