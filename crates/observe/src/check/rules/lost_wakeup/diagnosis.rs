//! Decides whether a thread that waits has missed its wake-up.

use super::channels::Channel;
use super::{CqStatuses, Sleeper, cqs_of};
use crate::check::draft::Draft;
use crate::check::program::Program;
use crate::check::rule::{Rule, Severity};
use crate::events::Handle;
use softverbs_model::text::counted;
use softverbs_model::trace::CqStatus;
use softverbs_os::readiness;

pub struct Found {
    pub draft: Draft,
    /// Whether nothing shows that the work is this thread's, so that it is no finding if there are others.
    pub may_be_for_others: bool,
}

/// One sleeper at one tick.
struct Wait<'a> {
    program: &'a Program,
    statuses: &'a CqStatuses,
    thread: u32,
    sleeper: &'a Sleeper,
    /// Whether no other descriptor than the one in question can wake it.
    is_sole: bool,
    /// Whether it has been in the same call for as long as it has looked stuck.
    is_unbroken: bool,
}

pub fn of(
    program: &Program,
    statuses: &CqStatuses,
    thread: u32,
    sleeper: &Sleeper,
) -> Option<Found> {
    let (awaited, now) = (&sleeper.awaited, program.sleepers.now);
    let is_dead = |channel: &Channel| {
        channel.has_cqs && none_is_armed(&cqs_of(program, channel.handle), statuses)
    };
    let wait = Wait {
        program,
        statuses,
        thread,
        sleeper,
        is_sole: !awaited.has_others
            && (awaited.channels.len() == 1 || awaited.channels.iter().all(is_dead)),
        is_unbroken: sleeper.returned.is_none()
            && now - sleeper.began >= sleeper.stuck_ticks.into(),
    };
    // An asynchronous runtime registers each descriptor once, edge-triggered and beside its own, and remembers
    // the edges for tasks that are busy with something else. Such a set does not say what the program waits for.
    let mut channels =
        (awaited.channels.iter()).filter(|it| it.edge.is_none() || !awaited.has_others);
    let found = channels.find_map(|channel| match channel.has_cqs {
        true => wait
            .on_completions(channel)
            .filter(|_| !channel.is_ready(program)),
        false => wait.on_events(channel),
    });
    // A signal handler may have jumped out of the call, which then never returns.
    let is_long_call = sleeper.wait.is_some() && wait.is_unbroken && sleeper.stuck_ticks > 1;
    found.filter(|_| !(is_long_call && readiness::has_left_its_wait(thread)))
}

fn none_is_armed(cqs: &[Handle], statuses: &CqStatuses) -> bool {
    cqs.iter()
        .all(|cq| statuses.get(cq).is_some_and(|status| !status.is_armed))
}

impl Channel {
    /// Whether it ends a level-triggered wait at once.
    fn is_ready(&self, program: &Program) -> bool {
        let fd = || program.live_object(self.handle)?.kind.descriptor();
        self.edge.is_none() && fd().is_some_and(readiness::has_input)
    }

    /// Whether it holds events whose edge has passed.
    fn has_leftovers(&self) -> bool {
        self.edge.is_some_and(readiness::has_input)
    }
}

fn leftovers(what: &str) -> Draft {
    Draft::error(
        Rule::LostWakeup,
        format!("a thread sleeps on an edge-triggered descriptor that still holds {what}"),
    )
    .hardware("epoll reports an edge-triggered descriptor again only when a new event comes.")
    .help("set O_NONBLOCK and take events until the call fails with EAGAIN, or leave out EPOLLET")
}

impl Wait<'_> {
    /// Looks at a context's asynchronous events, or at a CM event channel.
    fn on_events(&self, channel: &Channel) -> Option<Found> {
        (self.is_idle(channel.handle) && channel.has_leftovers()).then_some(())?;
        let object = self.program.live_object(channel.handle)?;
        let draft = leftovers("events")
            .blame(
                format!("they are those of the {}", object.title()),
                "asleep",
                &self.sleeper.site,
            )
            .at(object.labels().0, &object.created);
        let user = self.program.sleepers.last_use(channel.handle);
        Some(Found {
            draft: self.qualify(draft),
            may_be_for_others: user.is_none_or(|it| it.thread != self.thread),
        })
    }

    fn on_completions(&self, channel: &Channel) -> Option<Found> {
        let cqs = cqs_of(self.program, channel.handle);
        let none_is_armed = none_is_armed(&cqs, self.statuses);
        let mut known = (cqs.iter()).filter_map(|cq| Some((*cq, self.statuses.get(cq)?)));
        let missed = (known.clone())
            .filter(|(cq, status)| self.is_missed(status, none_is_armed) && self.is_idle(*cq))
            .max_by_key(|(_, status)| status.receives);
        // A thread that wakes now and then may poll without events, and so needs no armed CQ.
        let is_futile = none_is_armed && self.is_sole && self.is_unbroken;
        let (cq, status) = missed.or_else(|| known.next().filter(|_| is_futile))?;
        let draft = match status.is_armed {
            _ if missed.is_some() && channel.has_leftovers() => Draft {
                severity: Severity::error_if(none_is_armed || status.receives > 0),
                ..leftovers("completion events")
            },
            false => Draft::new(Severity::error_if(none_is_armed), Rule::LostWakeup, "a thread sleeps on a CQ that is not armed")
                .hardware("An adapter raises one event for each ibv_req_notify_cq, so this CQ will not wake the thread.")
                .help("call ibv_req_notify_cq before the first wait, and again after each event"),
            // A program may leave send completions for later, so only a missed receive is an error.
            true => Draft::new(Severity::error_if(status.receives > 0), Rule::LostWakeup, "a thread sleeps on a CQ that holds unpolled completions")
                .hardware("ConnectX adapters raise an event for what came before the CQ was armed, but Soft-RoCE and others do not.")
                .help("after ibv_req_notify_cq, poll until the CQ is empty, and only then wait"),
        };
        let about = format!("the CQ holds {}", counted(status.completions, "completion"));
        let draft = draft
            .blame(about, "asleep", &self.sleeper.site)
            .at("CQ created", self.program.created(cq));
        Some(Found {
            draft: self.qualify(draft),
            may_be_for_others: missed.is_none() || !self.polls(cq, channel),
        })
    }

    fn is_missed(&self, status: &CqStatus, none_is_armed: bool) -> bool {
        // A CQ that is armed only for solicited completions holds the others on purpose.
        let is_held = status.completions > 0 && status.is_armed == status.is_armed_for_all;
        // An event loop may arm a send CQ only when it needs room in a send queue.
        let is_wanted = status.receives > 0 || status.is_armed || none_is_armed && self.is_sole;
        is_held && (is_wanted || self.sleeper.wait.is_none())
    }

    /// Whether no thread has used a CQ or a channel since the last tick.
    fn is_idle(&self, object: Handle) -> bool {
        let sleepers = &self.program.sleepers;
        sleepers
            .last_use(object)
            .is_none_or(|it| it.tick < sleepers.now)
    }

    /// Whether it is for this thread to poll the CQ. An event loop may hand that to other threads.
    fn polls(&self, cq: Handle, channel: &Channel) -> bool {
        let sleepers = &self.program.sleepers;
        let has_had_no_event = || sleepers.last_use(channel.handle).is_none();
        self.sleeper.wait.is_none()
            || sleepers
                .last_use(cq)
                .map_or_else(has_had_no_event, |it| it.thread == self.thread)
    }

    /// Makes a warning of a finding about a thread that something else will wake.
    fn qualify(&self, draft: Draft) -> Draft {
        let can_end = self.sleeper.wait.as_ref().is_some_and(|wait| wait.can_end);
        let fact = match self.is_sole {
            false => "another descriptor may yet wake the thread",
            true if can_end || !self.is_unbroken => "a timeout or a signal may yet wake the thread",
            true => return draft,
        };
        Draft {
            severity: Severity::Warning,
            ..draft.fact(fact)
        }
    }
}
