//! Faults of receives. Peers run our responder, so these are laid in the arena, as traps.

use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Qpn;
use softverbs_model::injection::{BadSpec, FaultEffect};

use super::rule::Rule;
use super::subject::Known;
use super::{Injector, Running, State};
use crate::arena::traps::{TRAPS, Traps};

impl Running {
    fn with_traps(&self, use_traps: impl FnOnce(&Traps)) {
        if let Some(device) = self.device() {
            use_traps(&device.host().header().traps);
        }
    }

    fn lay_trap(&self, rule: &Rule) {
        if let (Some(at), FaultEffect::Receive(status)) = (rule.trap, rule.injection.effect) {
            self.with_traps(|traps| {
                let counts = (rule.seen, rule.fired);
                traps.all[at].lay(&rule.injection, status, rule.seed, rule.window, counts);
            });
        }
    }
}

impl State {
    /// Gives a new rule a trap, if it needs one.
    pub(super) fn give_trap(&self, rule: &mut Rule) -> Result<(), BadSpec> {
        if let FaultEffect::Receive(_) = rule.injection.effect {
            let is_free = |at: &usize| self.rules.iter().all(|other| other.trap != Some(*at));
            let full = || rule.injection.too_many_receives();
            rule.trap = Some((0..TRAPS).find(is_free).ok_or_else(full)?);
            self.running.lay_trap(rule);
        }
        Ok(())
    }

    pub(super) fn lay_all_traps(&self) {
        (self.rules.iter()).for_each(|rule| self.running.lay_trap(rule));
    }
}

impl Injector {
    /// Brings the rules' counts up to those of their traps.
    pub(super) fn empty_traps(&self, running: &Running, rules: &mut [Rule]) {
        running.with_traps(|traps| {
            for rule in rules {
                if let Some((seen, fired)) = rule.trap.map(|at| traps.all[at].counts()) {
                    rule.seen = seen;
                    self.count_firings(rule, fired.saturating_sub(rule.fired));
                }
            }
        });
    }

    /// Takes up the traps of rules that have left `state`.
    pub(super) fn remove_traps(&self, state: &State, gone: &mut [Rule]) {
        self.mark_slots(state, None);
        self.empty_traps(&state.running, gone);
    }

    /// Tells responders which traps are for a QP, or for each, and whether the port is down.
    pub(super) fn mark_slots(&self, state: &State, only: Option<Qpn>) {
        let Some(device) = state.running.device() else {
            return;
        };
        let (host, is_down) = (device.host(), state.outage.is_some());
        let traps_for = |known: &Known| {
            let rules = state.rules.iter();
            let meant = rules.filter(|rule| rule.is_for(known, &self.adapter.port));
            (meant.filter_map(|rule| rule.trap)).fold(0, |mask, at| mask | 1 << at)
        };
        let mark = |known: &Known| {
            if let Some(slot) = known.subject.qp.and_then(|qpn| host.qp_slot(qpn)) {
                slot.set_traps(traps_for(known));
                slot.set_cut_off(is_down);
            }
        };
        let qps = &state.running.qps.known;
        if only.is_some() {
            return qps.get(&only).map_or((), mark);
        }
        qps.values().for_each(mark);
        let traps = &host.header().traps;
        traps.for_all.store(traps_for(&Known::default()), Relaxed);
        traps.is_port_down.store(is_down.into(), Relaxed);
    }
}
