//! The state that an SRQ's handles, QPs and CQs share: its posted receives, and its refilling.
//!
//! Dropping a buffer can refill an SRQ, so no buffer is dropped while the SRQ is locked.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use slab::Slab;

use crate::api::memory::{PoolWaiter, Scratch};
use crate::api::monitor::EventTarget;
use crate::api::sys::{Owned, check_ptr, check_status};
use crate::api::work::{Memory, Work, WrId, WrList};
use crate::api::{
    Completion, Error, EventKind, ObjectId, Pool, ProtectionDomain, Result, Sink, Subject,
};
use softverbs_abi::*;
use softverbs_os::lock;

pub struct SrqInner {
    pub id: ObjectId,
    pub depth: u32,
    segments: u32,
    /// The pool to refill from, and the number of receives below which to refill.
    refill: Option<(Pool, u32)>,
    raw: Owned<ibv_srq, (Mutex<SrqState>, ProtectionDomain)>,
    this: Weak<dyn PoolWaiter>,
}

struct SrqState {
    /// The posted receives, by slot. They complete in any order, and on any CQ.
    receives: Slab<Work>,
    /// The GRH of each slot, for a UD SRQ.
    headers: Option<Scratch<40>>,
    wr_list: WrList<ibv_recv_wr>,
    /// Whether the SRQ has fallen below its limit, and has not been armed since.
    is_low: bool,
}

impl SrqInner {
    pub(super) fn new(
        pd: &ProtectionDomain,
        (depth, segments): (u32, u32),
        has_headers: bool,
        refill: Option<(Pool, u32)>,
    ) -> Result<Arc<Self>> {
        let (device, verbs) = (pd.device(), pd.device().verbs());
        let state = SrqState {
            receives: Slab::with_capacity(depth as usize),
            headers: has_headers
                .then(|| Scratch::new(pd, depth as usize))
                .transpose()?,
            wr_list: WrList::new(),
            is_low: true,
        };
        let mut init = ibv_srq_init_attr::ZERO;
        (init.attr.max_wr, init.attr.max_sge) = (depth, segments + u32::from(has_headers));
        // SAFETY: the PD is live. The new SRQ holds it and all posted buffers until it is
        // destroyed.
        let raw = unsafe {
            let raw = check_ptr(
                "ibv_create_srq",
                (verbs.ibv_create_srq)(pd.as_ptr(), &mut init),
            )?;
            Owned::new(raw, verbs.ibv_destroy_srq, (Mutex::new(state), pd.clone()))
        };
        let inner = Arc::new_cyclic(|this: &Weak<Self>| Self {
            id: ObjectId::new(),
            depth,
            segments,
            refill,
            raw,
            this: this.clone(),
        });
        device.monitor().watch(inner.as_ptr(), &inner);
        inner.refill_if_low(inner.state())?;
        Ok(inner)
    }

    pub fn as_ptr(&self) -> *mut ibv_srq {
        self.raw.as_ptr()
    }

    pub fn pd(&self) -> &ProtectionDomain {
        &self.raw.parents().1
    }

    fn state(&self) -> MutexGuard<'_, SrqState> {
        lock(&self.raw.parents().0)
    }

    pub(super) fn posted(&self) -> usize {
        self.state().receives.len()
    }

    /// Posts one receive. An error returns the memory, unless the device accepted the receive in
    /// spite of the error.
    pub(super) fn post(&self, sink: Sink) -> Result<(), (Error, Option<Memory>)> {
        self.post_locked(&mut self.state(), sink)
    }

    fn post_locked(&self, state: &mut SrqState, sink: Sink) -> Result<(), (Error, Option<Memory>)> {
        if state.receives.len() == self.depth as usize {
            return Err((Error::QueueFull { depth: self.depth }, Some(sink.memory)));
        }
        let slot = state.receives.vacant_key();
        let header = state.headers.as_ref().map(|headers| headers.sge(slot));
        let wr_id = WrId::Srq {
            srq: self.id.into(),
            slot: slot as u32,
        };
        let operations = self.pd().device().context().operations();
        let post = operations
            .post_srq_recv
            .expect("a provider with SRQs posts to them");
        // SAFETY: the SRQ is live, and `state.receives` takes the memory below. A thread that polls
        // the completion sooner waits for the SRQ's lock.
        let call = |first, refused| unsafe { post(self.as_ptr(), first, refused) };
        state.wr_list.clear();
        let described =
            state
                .wr_list
                .add_receive(wr_id, header, &sink.memory, (self.pd(), self.segments));
        let posted = described
            .map_err(|error| (error, 0))
            .and_then(|()| state.wr_list.post("ibv_post_srq_recv", call));
        match posted {
            Err((error, 0)) => Err((error, Some(sink.memory))),
            taken => {
                state.receives.insert(Work::receive(sink));
                taken.map_err(|(error, _)| (error, None))
            }
        }
    }

    pub(super) fn arm(&self, limit: u32) -> Result<()> {
        let mut attr = ibv_srq_attr {
            srq_limit: limit,
            ..Zero::ZERO
        };
        let modify = self.pd().device().verbs().ibv_modify_srq;
        // SAFETY: the SRQ is live, and `attr` is a valid structure.
        check_status("ibv_modify_srq", unsafe {
            modify(self.as_ptr(), &mut attr, IBV_SRQ_LIMIT)
        })
    }

    /// Completes the receive in `slot`.
    ///
    /// # Safety
    /// `wc` must be the CQE of that receive.
    pub unsafe fn complete(
        &self,
        slot: u32,
        queue_pair: ObjectId,
        wc: &ibv_wc,
    ) -> Option<Completion> {
        let mut state = self.state();
        let work = state.receives.try_remove(slot as usize)?;
        // SAFETY: the receive has completed, so the device no longer writes its GRH.
        let header = state
            .headers
            .as_ref()
            .map(|headers| unsafe { headers.read(slot as usize) });
        if let Some((_, limit)) = self.refill {
            state.is_low |= state.receives.len() < limit as usize;
            // If the refill fails, the next completion tries again.
            let _ = self.refill_if_low(state);
        }
        Some(Completion::of_receive(work, queue_pair, wc, header))
    }

    /// Posts buffers from the pool, if the SRQ is below its limit.
    ///
    /// A slot is free only after its completion has been polled, so the limit event may find none.
    /// Arming the limit then would raise the next event at once, in a loop, so the SRQ stays marked
    /// as low instead.
    fn refill_if_low(&self, mut state: MutexGuard<'_, SrqState>) -> Result<()> {
        let Some((pool, limit)) = self.refill.as_ref().filter(|_| state.is_low) else {
            return Ok(());
        };
        let before = state.receives.len();
        while state.receives.len() < self.depth as usize
            && let Some(buffer) = pool.take_or_wait(&self.this)
        {
            if let Err((error, memory)) = self.post_locked(&mut state, buffer.into()) {
                drop(state);
                drop(memory);
                return Err(error);
            }
        }
        if state.receives.len() > before && state.receives.len() >= *limit as usize {
            state.is_low = false;
            // If the device cannot arm the limit, `complete` still refills by counting.
            let _ = self.arm(*limit);
        }
        Ok(())
    }
}

impl PoolWaiter for SrqInner {
    fn on_buffer_returned(self: Arc<Self>) {
        let _ = self.refill_if_low(self.state());
    }
}

impl EventTarget for SrqInner {
    fn subject(&self) -> Subject {
        Subject::SharedReceiveQueue(self.id)
    }

    fn on_event(&self, kind: EventKind) {
        if kind == EventKind::LimitReached {
            let mut state = self.state();
            state.is_low = true;
            let _ = self.refill_if_low(state);
        }
    }
}
