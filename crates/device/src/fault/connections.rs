//! Connections that are refused or broken.

use softverbs_model::injection::FaultEffect;
use softverbs_os::{clock, lock};

use super::rule::{Pending, Rule};
use super::{Injector, Occasions, State, Subject};

impl Injector {
    /// Counts a request for a connection, and gives the fault that answers it.
    pub(crate) fn judge_connection(&self, subject: &Subject) -> Option<FaultEffect> {
        let concerns = |effect| matches!(effect, FaultEffect::Reject(_) | FaultEffect::Timeout);
        self.offer_to_first(subject, concerns)
    }

    /// Has `cut` break those of the `connections` that a fault is due for. That says whether one was
    /// established.
    pub(crate) fn break_connections<T, I: Iterator<Item = (Subject, T)>>(
        &self,
        connections: impl Fn() -> I,
        mut cut: impl FnMut(T) -> bool,
    ) {
        if !self.awaits(Occasions::CONNECTIONS) {
            return;
        }
        let (State { rules, running, .. }, now) = (&mut *lock(&self.state), clock());
        let is_due =
            |rule: &&mut Rule| rule.injection.effect == FaultEffect::Disconnect && rule.is_due(now);
        for rule in rules.iter_mut().filter(is_due) {
            let mut has_fired = false;
            for (subject, connection) in connections() {
                let is_meant = match rule.pending {
                    Pending::Request(qpn) => subject.qp == Some(qpn),
                    _ => rule.is_for(&running.qps.complete(&subject), &self.adapter.port),
                };
                has_fired |= is_meant && cut(connection);
            }
            if has_fired || rule.pending != Pending::Time {
                rule.pending = Pending::Nothing;
            }
            self.count_firings(rule, has_fired.into());
        }
    }
}
