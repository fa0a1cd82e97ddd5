//! Faults of receives. Peers run our responder, so these are [armed in the
//! arena](crate::arena::receive_faults).

use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Qpn;
use softverbs_model::injection::{BadSpec, FaultEffect};

use super::rule::ArmedFault;
use super::subject::KnownSubject;
use super::{Injector, OpenDevice, State};
use crate::arena::receive_faults::{RECEIVE_FAULTS, ReceiveFaults};

impl OpenDevice {
    fn with_receive_faults(&self, use_faults: impl FnOnce(&ReceiveFaults)) {
        if let Some(device) = self.device() {
            use_faults(&device.view().header().receive_faults);
        }
    }

    fn arm_in_arena(&self, rule: &ArmedFault) {
        if let (Some(at), FaultEffect::Receive(status)) =
            (rule.receive_fault, rule.injection.effect)
        {
            self.with_receive_faults(|receive_faults| {
                let counts = (rule.seen, rule.fired);
                receive_faults.all[at].arm(&rule.injection, status, rule.seed, rule.window, counts);
            });
        }
    }
}

impl State {
    /// Arms a new fault in the arena, if it is one of receives.
    pub(super) fn allocate_in_arena(&self, rule: &mut ArmedFault) -> Result<(), BadSpec> {
        if let FaultEffect::Receive(_) = rule.injection.effect {
            let is_free = |at: &usize| {
                self.rules
                    .iter()
                    .all(|other| other.receive_fault != Some(*at))
            };
            let full = || rule.injection.too_many_receives();
            rule.receive_fault = Some((0..RECEIVE_FAULTS).find(is_free).ok_or_else(full)?);
            self.running.arm_in_arena(rule);
        }
        Ok(())
    }

    pub(super) fn arm_all_in_arena(&self) {
        (self.rules.iter()).for_each(|rule| self.running.arm_in_arena(rule));
    }
}

impl Injector {
    /// Copies the counts of the receive faults from the arena.
    pub(super) fn collect_receive_counts(&self, running: &OpenDevice, rules: &mut [ArmedFault]) {
        running.with_receive_faults(|receive_faults| {
            for rule in rules {
                if let Some((seen, fired)) =
                    rule.receive_fault.map(|at| receive_faults.all[at].counts())
                {
                    rule.seen = seen;
                    self.count_firings(rule, fired.saturating_sub(rule.fired));
                }
            }
        });
    }

    /// Disarms in the arena the faults that have left `state`, and collects their last counts.
    pub(super) fn remove_from_arena(&self, state: &State, gone: &mut [ArmedFault]) {
        self.mark_contexts(state, None);
        self.collect_receive_counts(&state.running, gone);
    }

    /// Tells responders which receive faults apply to one QP or to each, and whether the port is down.
    pub(super) fn mark_contexts(&self, state: &State, only: Option<Qpn>) {
        let Some(device) = state.running.device() else {
            return;
        };
        let (view, is_down) = (device.view(), state.outage.is_some());
        let mask_for = |known: &KnownSubject| {
            let rules = state.rules.iter();
            let meant = rules.filter(|rule| rule.is_for(known, &self.adapter.port));
            (meant.filter_map(|rule| rule.receive_fault)).fold(0, |mask, at| mask | 1 << at)
        };
        let mark = |known: &KnownSubject| {
            if let Some(context) = known.subject.qp.and_then(|qpn| view.qp_context(qpn)) {
                context.set_receive_faults(mask_for(known));
                context.set_cut_off(is_down);
            }
        };
        let qps = &state.running.qps.known;
        if only.is_some() {
            return qps.get(&only).map_or((), mark);
        }
        qps.values().for_each(mark);
        let receive_faults = &view.header().receive_faults;
        receive_faults
            .for_all
            .store(mask_for(&KnownSubject::default()), Relaxed);
        receive_faults.is_port_down.store(is_down.into(), Relaxed);
    }
}
