//! Port and device faults: a port that goes down, and a device that fails.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use softverbs_model::EventKind;
use softverbs_model::injection::FaultEffect;
use softverbs_os::{clock, lock};

use super::rule::{ArmedFault, Pending};
use super::{FaultId, FaultPoints, Injector, State};
use crate::runtime::engine::Task;

/// A port that is down.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outage {
    pub cause: FaultId,
    /// When the port comes up again, on [`clock`].
    end: Option<u64>,
}

impl State {
    fn announce(&self, kind: EventKind) {
        for events in self.running.contexts.iter().filter_map(Weak::upgrade) {
            events.raise(kind, &Arc::default());
        }
    }

    pub(super) fn bring_port_up(&mut self) -> bool {
        let was_down = self.outage.take().is_some();
        if was_down {
            self.announce(EventKind::PortActive);
        }
        was_down
    }

    fn take_port_down(&mut self, outage: Outage) -> bool {
        let was_up = self.outage.is_none();
        if was_up {
            self.outage = Some(outage);
            self.announce(EventKind::PortError);
        }
        was_up
    }

    /// Ends the contexts that are open. One that is opened later finds the adapter reset.
    fn fail_device(&mut self) -> bool {
        let Some(device) = self.running.device() else {
            return false;
        };
        self.announce(EventKind::DeviceFatal);
        let contexts = std::mem::take(&mut self.running.contexts);
        let was_open = !contexts.is_empty();
        self.running.failed_contexts.extend(contexts);
        device.fail_qps();
        was_open
    }

    /// The port or device fault that is due first: when it was due, and its index.
    fn next_due(&self, now: u64) -> Option<(u64, usize)> {
        let can_happen = |rule: &ArmedFault| match rule.injection.effect {
            FaultEffect::Fatal => !self.running.contexts.is_empty(),
            effect => effect != FaultEffect::Disconnect,
        };
        let moment = |rule: &ArmedFault| match rule.pending {
            Pending::Time => rule.window.0,
            _ => now,
        };
        let rules = self.rules.iter().enumerate();
        let due = rules.filter(|(_, rule)| rule.is_due(now) && can_happen(rule));
        due.map(|(at, rule)| (moment(rule), at)).min()
    }

    /// When the next timed fault is due, or the outage ends.
    fn next_moment(&self, now: u64) -> Option<u64> {
        let timed = (self.rules.iter()).filter(|rule| rule.pending == Pending::Time);
        let moments = timed.map(|rule| rule.window.0).filter(|time| *time > now);
        moments.chain(self.outage.and_then(|it| it.end)).min()
    }
}

impl Injector {
    /// Whether the port is down, for the data path.
    #[inline]
    pub(crate) fn drops_traffic(&self) -> bool {
        self.awaits(FaultPoints::PORT_DOWN)
    }

    /// Whether the port is down. This holds even while no engine runs.
    pub fn is_port_down(&self) -> bool {
        self.attend_to_faults();
        self.drops_traffic()
    }

    /// Applies the port and device faults that are due, in their order, and sets the timer for the next.
    pub(super) fn attend_to_faults(&self) {
        let mut has_failed = false;
        if lock(&self.state).rules.is_empty() {
            return;
        }
        let device = self.change_faults(|state| {
            let now = clock();
            loop {
                let due = state.next_due(now);
                let until = due.map_or(now, |(moment, _)| moment);
                if (state.outage.and_then(|it| it.end)).is_some_and(|end| end <= until) {
                    state.bring_port_up();
                }
                let Some((moment, at)) = due else { break };
                has_failed |=
                    self.apply_port_or_device_fault(state, at, moment) == Some(FaultEffect::Fatal);
            }
            let device = state.running.device()?;
            state.running.alarm.rang();
            if let Some(moment) = state.next_moment(now) {
                let time = Instant::now() + Duration::from_nanos(moment.saturating_sub(now));

                state
                    .running
                    .alarm
                    .set(device.engine(), time, self.this.clone());
            }
            Some(device)
        });
        device.inspect(|device| device.apply_connection_faults(has_failed));
    }

    /// Applies the fault at index `at`, and returns its effect if it has changed anything.
    fn apply_port_or_device_fault(
        &self,
        state: &mut State,
        at: usize,
        moment: u64,
    ) -> Option<FaultEffect> {
        let rule = &mut state.rules[at];
        let (cause, effect) = (rule.id, rule.injection.effect);
        rule.pending = Pending::Nothing;
        let has_fired = match effect {
            FaultEffect::PortDown(time) => {
                let end = time.map(|time| moment + time.as_nanos() as u64);
                state.take_port_down(Outage { cause, end })
            }
            FaultEffect::PortUp => state.bring_port_up(),
            _ => state.fail_device(),
        };
        self.count_firings(&mut state.rules[at], has_fired.into());
        has_fired.then_some(effect)
    }
}

/// Runs when a timed fault is due.
impl Task for Injector {
    fn run(&self) {
        self.attend_to_faults();
    }
}
