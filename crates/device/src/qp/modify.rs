//! Changing and querying the state of a QP.

use softverbs_model::trace::TraceEvent;
use softverbs_model::transition::QpChange;
use softverbs_model::{AttributeMask, Error, QpAttributes, QpState, QpType, Result};
use softverbs_os::{lock, trace};

use super::{Qp, Queue};
use crate::arena::qp_guard::QpGuard;

/// What `ibv_query_qp` reports.
#[derive(Clone, Copy, Debug)]
pub struct QpStatus {
    pub state: QpState,
    pub attributes: QpAttributes,
    pub is_draining: bool,
}

impl Qp {
    /// Changes all that `change` names, or on an error nothing. Gives the new state.
    pub fn modify(&self, change: &QpChange) -> Result<QpState> {
        let (adapter, slot) = (&self.device.adapter, self.slot());
        let _control = lock(&self.control);
        let mut sends = self.sends.lock();
        if sends.is_destroyed {
            return Err(Error::NotLive("QP"));
        }
        self.drain_staged(&mut sends);
        self.stop_lagging(&mut sends);
        let from = slot.state();
        let to = change.check(self.qp_type, from, &adapter.limits, &adapter.port)?;
        if from == QpState::Sqd
            && sends.draining.is_some()
            && !matches!(to, QpState::Reset | QpState::Error)
        {
            return Err(Error::Invalid("the send queue has not drained yet"));
        }
        if change.mask.contains(AttributeMask::AV) {
            let mut wanted = sends.attributes;
            wanted.update(&change.attributes, change.mask);
            self.device.check_room(&wanted.address, wanted.dest_qpn)?;
        }
        adapter
            .log
            .debug(format_args!("QP {}: {from} to {to}", self.qpn));
        let qpn = self.qpn;
        trace::emit(|| TraceEvent::Modified { qpn, change, to });
        match to {
            QpState::Reset => {
                drop(sends);
                self.reset(|_| {});
                return Ok(to);
            }
            QpState::Error => {
                self.close_inbound(&sends);
                slot.set_state(to);
                drop(sends);
                drop(self.lock_for_teardown());
                sends = self.sends.lock();
            }
            _ => {
                if (from, to) == (QpState::Rts, QpState::Sqd) {
                    sends.attributes.notify_drained = false;
                    sends.draining = Some(sends.waiting.len());
                }
                if let (Some(wired), QpState::Sqd | QpState::Sqe) = (&mut sends.wired, from) {
                    wired.restart();
                }
                sends.attributes.update(&change.attributes, change.mask);
                sends.fast_path = None;
                slot.configure(&sends.attributes);
                if change.mask.contains(AttributeMask::RQ_PSN) {
                    slot.set_psn(sends.attributes.rq_psn);
                }
                if change.mask.contains(AttributeMask::AV) {
                    self.connect(&mut sends);
                    self.publish_route(&sends);
                }
                // If a peer has failed the QP meanwhile, that counts as having come just after this.
                slot.change_state(from, to);
            }
        }
        self.advance(&mut sends);
        Ok(to)
    }

    /// Discards all work and its completions. `then` runs while no peer can be in the slot.
    pub(super) fn reset(&self, then: impl FnOnce(&QpGuard<'_>)) {
        let slot = self.slot();
        {
            let mut sends = self.sends.lock();
            self.drain_staged(&mut sends);
            self.close_inbound(&sends);
            slot.set_state(QpState::Reset);
            self.send_cq.discard();
            sends.reset();
            self.empty_send_queue();
        }
        let Some(guard) = self.lock_for_teardown() else {
            return slot.clear();
        };
        if let Some(receiving) = &self.receiving {
            receiving.cq.discard();
            let next = match &receiving.queue {
                Queue::Own(queue) => queue.clear(),
                Queue::Shared(srq) => {
                    guard.held().inspect(|held| {
                        srq.queue.give_back(held.id(), &Vec::from_iter(held.list()))
                    });
                    0
                }
            };
            guard.set_receive(next);
        }
        slot.clear();
        then(&guard);
    }

    fn lock_for_teardown(&self) -> Option<QpGuard<'_>> {
        (self.device).lock_for_teardown(self.device.host(), self.context_id(), self.qpn)
    }

    pub fn query(&self) -> QpStatus {
        let sends = self.sends.lock();
        let mut attributes = sends.attributes;
        if self.qp_type != QpType::Ud {
            attributes.rq_psn = self.slot().psn();
        }
        QpStatus {
            state: self.slot().state(),
            attributes,
            is_draining: sends.draining.is_some(),
        }
    }
}
