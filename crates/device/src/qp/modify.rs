//! Changing and querying the state of a QP.

use softverbs_model::transition::QpChange;
use softverbs_model::{AttributeMask, Error, QpAttributes, QpState, QpType, Result};
use softverbs_os::lock;

use super::{Qp, SendSide};
use crate::arena::qp_guard::QpGuard;
use crate::link::send::Link;
use crate::queues::qp_core::ReceiveSource;

/// What `ibv_query_qp` reports.
#[derive(Clone, Copy, Debug)]
pub struct QpStatus {
    pub state: QpState,
    pub attributes: QpAttributes,
    pub is_draining: bool,
}

impl Qp {
    /// Changes all that `change` names, or on an error nothing. Returns the new state.
    pub fn modify(&self, change: &QpChange) -> Result<QpState> {
        let (adapter, context, qpn) = (&self.device.adapter, self.qp_context(), self.qpn);
        let _control = lock(&self.control);
        let mut side = self.send_side.lock();
        if side.queue.is_destroyed {
            return Err(Error::NotLive("QP"));
        }
        self.start_posted_requests(&mut side);
        let from = context.state();
        let to = change.check(self.qp_type, from, &adapter.limits, &adapter.port)?;
        if from == QpState::Sqd
            && side.queue.draining.is_some()
            && !matches!(to, QpState::Reset | QpState::Error)
        {
            return Err(Error::Invalid("the send queue has not drained yet"));
        }
        if change.mask.contains(AttributeMask::AV) {
            let mut wanted = side.queue.attributes;
            wanted.update(&change.attributes, change.mask);
            self.links.check_room(&wanted.address, wanted.dest_qpn)?;
        }
        adapter.log.debug(format_args!("QP {qpn}: {from} to {to}"));

        match to {
            QpState::Reset => {
                drop(side);
                self.reset(|_| {});
                return Ok(to);
            }
            QpState::Error => {
                side.link
                    .as_shm()
                    .inspect(|requester| requester.close_inbound(self));
                context.set_state(to);
                drop(side);
                drop(self.lock_for_teardown());
                side = self.send_side.lock();
            }
            _ => self.apply(&mut side, change, from, to),
        }
        side.advance(self);
        Ok(to)
    }

    /// Makes a change to a state other than RESET and ERR.
    fn apply(&self, side: &mut SendSide, change: &QpChange, from: QpState, to: QpState) {
        let (SendSide { queue, link }, context) = (side, self.qp_context());
        if (from, to) == (QpState::Rts, QpState::Sqd) {
            queue.attributes.notify_drained = false;
            queue.draining = Some(queue.wqes.len());
        }
        queue.attributes.update(&change.attributes, change.mask);
        link.attributes_changed(from);
        context.configure(&queue.attributes);
        if change.mask.contains(AttributeMask::RQ_PSN) {
            context.set_psn(queue.attributes.rq_psn);
        }
        if change.mask.contains(AttributeMask::AV) {
            link.connect(&self.links, self, queue);
        }
        // If a peer has failed the QP meanwhile, that counts as having happened just after this change.
        context.change_state(from, to);
    }

    /// Executes the requests that are staged or delayed, before the QP is changed or destroyed. On an
    /// adapter, such a call takes long enough for the posted requests to start.
    pub(super) fn start_posted_requests(&self, side: &mut SendSide) {
        let SendSide { queue, link } = side;
        let mut must_advance = queue.intake.is_shaken();
        if let Some(requester) = link.as_shm().filter(|requester| !requester.is_settled()) {
            let settle = || requester.settle(self, queue).then_some(()).ok_or(None);
            self.device
                .wait_for(format_args!("QP {}", self.qpn), settle);
            must_advance = true;
        }
        if must_advance {
            queue.release_all(self);
            link.advance(self, queue);
        }
    }

    /// Discards all work requests and their CQEs. `then` runs while no peer can be using the QP context.
    pub(super) fn reset(&self, then: impl FnOnce(&QpGuard<'_>)) {
        let context = self.qp_context();
        {
            let side = &mut *self.send_side.lock();
            self.start_posted_requests(side);
            side.link
                .as_shm()
                .inspect(|requester| requester.close_inbound(self));
            context.set_state(QpState::Reset);
            self.send_cq.discard();
            side.queue.reset();
            side.link = Link::new(&self.links, self.qp_type);
            self.empty_send_queue();
        }
        let Some(guard) = self.lock_for_teardown() else {
            return context.clear();
        };
        if let Some(side) = &self.receive_side {
            side.cq.discard();
            let next = match &side.source {
                ReceiveSource::Own(queue) => queue.clear(),
                ReceiveSource::Srq(srq) => {
                    guard.current_receive().inspect(|held| {
                        srq.queue.give_back(held.id(), &Vec::from_iter(held.list()))
                    });
                    0
                }
            };
            guard.set_receive(next);
        }
        context.clear();
        then(&guard);
    }

    fn lock_for_teardown(&self) -> Option<QpGuard<'_>> {
        (self.device).lock_for_teardown(self.device.view(), self.context_id(), self.qpn)
    }

    pub fn query(&self) -> QpStatus {
        let queue = &self.send_side.lock().queue;
        let mut attributes = queue.attributes;
        if self.qp_type != QpType::Ud {
            attributes.rq_psn = self.qp_context().psn();
        }
        QpStatus {
            state: self.qp_context().state(),
            attributes,
            is_draining: queue.draining.is_some(),
        }
    }
}
