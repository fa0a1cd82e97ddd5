//! The work queues that complete on a CQ.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};

use softverbs_model::{Completion, Qpn};
use softverbs_os::arena::CachePadded;
use softverbs_os::heap::ArenaArc;

use super::staged::Outbound;
use super::{Cq, Kept};
use crate::queues::callbacks::QpCallbacks;

/// How many of a work queue's slots have been given back by polling. It wraps around.
pub type Retired = CachePadded<AtomicU32>;

/// A work queue that completes here.
pub(crate) struct Member {
    /// An XRC SRQ has none.
    pub(super) qp: Option<(Qpn, Weak<dyn QpCallbacks>)>,
    retired: ArenaArc<Retired>,
    /// Whether it is an SRQ, whose slots come back from elsewhere too.
    is_shared: bool,
    /// Its completions that the CQ keeps, and the slots that they give back.
    pub(super) unpolled: (u32, u32),
    /// The number of the first of the CQ's completions that can be its own and is not discarded.
    pub(super) first: u64,
    /// For a send queue that stages.
    pub(super) outbound: Option<Box<Outbound>>,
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
    pub(super) fn retire(&self, slots: u32) {
        if self.is_shared {
            self.retired.fetch_add(slots, Release);
        } else {
            let before = self.retired.load(Relaxed);
            self.retired.store(before.wrapping_add(slots), Release);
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
    pub fn catch_up(&self) {
        self.cq.catch_up();
    }

    /// Adds a completion that gives `slots` of the work queue back when it is polled.
    #[inline(always)]
    pub fn complete(&self, completion: Completion, slots: u32) {
        self.cq.push(Kept {
            completion,
            member: self.member,
            slots,
        });
    }

    /// Discards the queue's unpolled completions. Nobody may be adding any.
    pub fn discard(&self) {
        let state = &mut *self.cq.state.lock();
        self.cq.absorb(state);
        self.cq.forget_outbound(state, self.member);
        state.queue.discard(self.member);
        self.cq.publish(state);
    }

    /// Ends it, after a [`Membership::discard`].
    pub fn leave(&self) {
        self.cq
            .state
            .lock()
            .queue
            .members
            .remove(self.member as usize);
    }
}
