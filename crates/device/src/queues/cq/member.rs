//! The work queues that complete on a CQ.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};

use softverbs_model::{Completion, Qpn};
use softverbs_os::arena::CachePadded;
use softverbs_os::heap::ArenaArc;

use super::staged::OutboundCqes;
use super::{Cq, PrivateCqe};
use crate::queues::callbacks::QpCallbacks;

/// How many of a work queue's WQEs have been freed by polling their CQEs. It wraps around.
pub type Retired = CachePadded<AtomicU32>;

/// A work queue that completes here.
pub(crate) struct Member {
    /// The queue's QP. An XRC SRQ has none.
    pub(super) qp: Option<(Qpn, Weak<dyn QpCallbacks>)>,
    retired: ArenaArc<Retired>,
    /// Whether it is an SRQ, whose WQEs other CQs free too.
    is_shared: bool,
    /// How many of its CQEs are in the private queue, and how many WQEs they free.
    pub(super) unpolled: (u32, u32),
    /// The sequence number before which its CQEs have been discarded.
    pub(super) first: u64,
    /// The CQEs of its staged requests, if it is a send queue that stages.
    pub(super) outbound: Option<Box<OutboundCqes>>,
}

impl Member {
    pub fn new(
        qp: Option<(Qpn, Weak<dyn QpCallbacks>)>,
        retired: &ArenaArc<Retired>,
        is_shared: bool,
    ) -> Self {
        Self {
            qp,
            retired: retired.clone(),
            is_shared,
            unpolled: (0, 0),
            first: 0,
            outbound: None,
        }
    }

    #[inline(always)]
    pub(super) fn retire(&self, wqes: u32) {
        if self.is_shared {
            self.retired.fetch_add(wqes, Release);
        } else {
            let before = self.retired.load(Relaxed);
            self.retired.store(before.wrapping_add(wqes), Release);
        }
    }
}

/// A work queue's place in a CQ.
#[derive(Debug)]
pub(crate) struct Membership {
    pub cq: Arc<Cq>,
    pub member: u32,
}

impl Cq {
    pub(crate) fn join(self: &Arc<Self>, member: Member) -> Membership {
        Membership {
            cq: Arc::clone(self),
            member: self.state.lock().queue.join(member),
        }
    }
}

impl Membership {
    pub fn line(&self) -> u32 {
        self.cq.shared.line()
    }

    #[inline(always)]
    pub fn drain_shared_ring(&self) {
        self.cq.drain_shared_ring();
    }

    /// Adds a CQE that frees `wqes` WQEs when it is polled.
    #[inline(always)]
    pub fn complete(&self, completion: Completion, wqes: u32) {
        self.cq.push(PrivateCqe {
            completion,
            member: self.member,
            wqes,
        });
    }

    /// Discards the queue's unpolled completions. Nobody may be adding any.
    pub fn discard(&self) {
        let state = &mut *self.cq.state.lock();
        self.cq.drain_ring(state);
        self.cq.forget_outbound(state, self.member);
        state.queue.discard(self.member);
        self.cq.publish(state);
    }

    /// Removes the work queue from the CQ, after a [`Membership::discard`].
    pub fn leave(&self) {
        self.cq
            .state
            .lock()
            .queue
            .members
            .remove(self.member as usize);
    }
}
