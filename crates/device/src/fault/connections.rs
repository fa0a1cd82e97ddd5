//! Connections that are refused or broken.

use softverbs_model::injection::FaultEffect;
use softverbs_os::{clock, lock};

use super::rule::{ArmedFault, Pending};
use super::{FaultPoints, Injector, State, Subject};

impl Injector {
    /// Counts a request for a connection, and returns the fault that answers it.
    pub(crate) fn choose_connection_fault(&self, subject: &Subject) -> Option<FaultEffect> {
        let concerns = |effect| matches!(effect, FaultEffect::Reject(_) | FaultEffect::Timeout);
        self.offer_to_first(subject, concerns)
    }

    /// Calls `cut` with each of the `connections` that a disconnect fault is due for. `cut` returns
    /// whether the connection was established.
    pub(crate) fn break_connections<T, I: Iterator<Item = (Subject, T)>>(
        &self,
        connections: impl Fn() -> I,
        mut cut: impl FnMut(T) -> bool,
    ) {
        if !self.awaits(FaultPoints::CONNECTIONS) {
            return;
        }
        let (State { rules, running, .. }, now) = (&mut *lock(&self.state), clock());
        let is_due = |rule: &&mut ArmedFault| {
            rule.injection.effect == FaultEffect::Disconnect && rule.is_due(now)
        };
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
