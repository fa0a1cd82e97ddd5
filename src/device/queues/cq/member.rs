//! The work queues that complete on a CQ.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};

use super::{Cq, Kept, Parcels, State};
use crate::device::Qp;
use crate::model::{Completion, Qpn};
use crate::os::arena::Apart;
use crate::os::heap::Placed;

/// How many of a work queue's slots have been given back by polling. It wraps around.
pub type Retired = Apart<AtomicU32>;

/// A work queue that completes here.
#[derive(Debug)]
pub(in crate::device) struct Member {
    /// An XRC SRQ has none.
    pub qp: Option<(Qpn, Weak<Qp>)>,
    /// The protection domain of its receive buffers.
    pub pd: u32,
    pub retired: Placed<Retired>,
    /// Whether it is an SRQ, whose slots come back from elsewhere too.
    pub is_shared: bool,
}

impl Member {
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
pub(in crate::device) struct Membership {
    pub cq: Arc<Cq>,
    pub member: u32,
}

impl Cq {
    pub(in crate::device) fn join(self: &Arc<Self>, member: Member) -> Membership {
        Membership {
            cq: Arc::clone(self),
            member: self.state.lock().members.insert(member) as u32,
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
    #[inline]
    pub fn complete(&self, completion: Completion, slots: u32) {
        self.cq.push(Kept {
            completion,
            member: self.member,
            slots,
            parked: None,
        });
    }

    /// Puts every message that has arrived for the queue in its buffer, so that no later poll writes.
    pub fn settle(&self) {
        let mut state = self.cq.state.lock();
        self.cq.absorb(&mut state, Parcels::Park);
        let State { kept, members, .. } = &mut *state;
        let ours = kept.iter_mut().filter(|kept| kept.member == self.member);
        ours.for_each(|kept| self.cq.unpark(members, kept));
        self.cq.publish(state);
    }

    /// Discards the queue's unpolled completions. Nobody may be adding any.
    pub fn discard(&self) {
        let mut state = self.cq.state.lock();
        self.cq.absorb(&mut state, Parcels::Park);
        let State { kept, members, .. } = &mut *state;
        kept.retain(|kept| {
            let is_ours = kept.member == self.member;
            if is_ours {
                members[kept.member as usize].retire(kept.slots);
            }
            !is_ours
        });
        self.cq.publish(state);
    }

    /// Ends it, after a [`Membership::discard`].
    pub fn leave(&self) {
        self.cq.state.lock().members.remove(self.member as usize);
    }
}
