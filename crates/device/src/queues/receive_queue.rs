//! Posting receives, to a QP's own queue or to an SRQ.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softverbs_model::{Error, Quantity, QueueKind, Result, Sge};
use softverbs_os::arena::LineIndex;
use softverbs_os::biased_mutex::{BiasedGuard, BiasedMutex};
use softverbs_os::heap::{ArenaArc, HeapBlock};

use super::cq::Retired;
use crate::arena::receives::{RingShape, SharedReceives};
use crate::arena::srq::SrqState;
use crate::process::Device;
use crate::process::reclaim::QueueMemory;

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    shared: Arc<HeapBlock>,
    state: BiasedMutex<State>,
    srq: Option<Box<SrqParts>>,
    pub retired: ArenaArc<Retired>,
    /// The protection domain of the buffers.
    pub pd: u32,
}

#[derive(Debug)]
struct SrqParts {
    device: Arc<Device>,
    state: Arc<HeapBlock>,
    memory: Arc<QueueMemory>,
}

#[derive(Debug)]
struct State {
    ring: Arc<HeapBlock>,
    shape: RingShape,
    depth: u32,
    /// How many receives have been posted. It wraps around.
    tail: u32,
}

impl ReceiveQueue {
    /// Creates a QP's own receive queue.
    pub fn new(device: &Device, pd: u32, depth: u32, sges: u32) -> Result<Self> {
        let shape = RingShape::new(depth, sges);
        let ring = Arc::new(device.heap.allocate(shape.words() * 8)?);
        let (shared, retired) = (
            Arc::new(device.heap.allocate(size_of::<SharedReceives>())?),
            ArenaArc::<Retired>::zeroed(&device.heap)?,
        );
        let setup: &SharedReceives = shared.get();
        setup.ring.store(ring.line(), Relaxed);
        setup.entries.store(shape.entries, Relaxed);
        setup.sges.store(sges, Relaxed);
        setup.depth.store(depth, Relaxed);
        setup.retired.store(retired.line(), Relaxed);
        let state = BiasedMutex::new(State {
            ring,
            shape,
            depth,
            tail: 0,
        });
        Ok(Self {
            shared,
            state,
            srq: None,
            retired,
            pd,
        })
    }

    pub fn new_shared(device: &Arc<Device>, pd: u32, depth: u32, sges: u32) -> Result<Self> {
        let (queue, state) = (
            Self::new(device, pd, depth, sges)?,
            Arc::new(device.heap.allocate(size_of::<SrqState>())?),
        );
        let memory = {
            let State { ring, shape, .. } = &*queue.state.lock();
            state.get::<SrqState>().add_ring(ring.line(), *shape);
            QueueMemory::of([&queue.shared, &state, ring])
        };
        queue.shared().ring.store(state.line(), Relaxed);
        let srq = Some(Box::new(SrqParts {
            device: Arc::clone(device),
            state,
            memory,
        }));
        Ok(Self { srq, ..queue })
    }

    pub fn shared(&self) -> &SharedReceives {
        self.shared.get()
    }

    pub fn line(&self) -> LineIndex {
        self.shared.line()
    }

    fn srq(&self) -> &SrqParts {
        self.srq.as_ref().expect("it is an SRQ")
    }

    /// The shared state of an SRQ.
    pub fn srq_state(&self) -> &SrqState {
        self.srq().state.get()
    }

    /// The parts of the arena in which responders store, which only an SRQ has.
    pub fn memory(&self) -> Option<&Arc<QueueMemory>> {
        self.srq.as_ref().map(|srq| &srq.memory)
    }

    /// The depth, and the longest list.
    pub fn size(&self) -> (u32, u32) {
        let state = self.state.lock();
        (state.depth, state.shape.sges)
    }

    #[inline]
    pub fn poster(&self) -> ReceivePoster<'_> {
        ReceivePoster {
            state: self.state.lock(),
            queue: self,
        }
    }

    /// Sets an SRQ's limit.
    pub fn arm(&self, limit: u32) {
        if let Ok(srq) = self.shared().as_srq(&self.srq().device.view()) {
            srq.arm(limit);
        }
    }

    /// Drops every receive of a QP whose completions have been discarded. Returns the next position.
    pub fn clear(&self) -> u32 {
        let tail = self.state.lock().tail;
        self.retired.store(tail, Release);
        tail
    }

    /// Posts again a receive that a QP had taken and will not complete.
    pub fn give_back(&self, id: u64, list: &[Sge]) {
        let mut poster = self.poster();
        self.retired.fetch_add(1, Release);
        let _ = poster.post(id, list);
    }

    /// Changes an SRQ's depth.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let mut poster = self.poster();
        if poster.outstanding() > depth {
            return Err(Error::Invalid(
                "the SRQ holds more receives than the new max_wr",
            ));
        }
        let state = &mut *poster.state;
        let shape = RingShape::new(depth, state.shape.sges);
        if shape.entries > state.shape.entries {
            let ring = Arc::new(self.srq().device.heap.allocate(shape.words() * 8)?);
            self.srq().memory.add(&ring);
            self.srq_state().add_ring(ring.line(), shape);
            (state.ring, state.shape) = (ring, shape);
        }
        state.depth = depth;
        self.shared().depth.store(depth, Relaxed);
        Ok(())
    }
}

/// Holds a receive queue for a run of posts.
pub struct ReceivePoster<'a> {
    state: BiasedGuard<'a, State>,
    queue: &'a ReceiveQueue,
}

impl ReceivePoster<'_> {
    /// How many WQEs are in use. One is free once its CQE has been polled.
    #[inline]
    fn outstanding(&self) -> u32 {
        self.state
            .tail
            .wrapping_sub(self.queue.retired.load(Acquire))
    }

    #[inline(always)]
    pub fn post(&mut self, id: u64, list: &[Sge]) -> Result<()> {
        if self.outstanding() >= self.state.depth {
            return Err(Error::QueueFull {
                queue: QueueKind::Receive,
                capacity: self.state.depth,
            });
        }
        let state = &mut *self.state;
        Error::check_range(Quantity::NumSge, list.len() as i64, 0, state.shape.sges)?;

        let ring = state.shape.over(state.ring.slice());
        match &self.queue.srq {
            None => ring.post(state.tail, id, list),
            Some(srq) => {
                (srq.state.get::<SrqState>()).post(&srq.device.view(), state.shape, ring, id, list)
            }
        }
        state.tail = state.tail.wrapping_add(1);
        Ok(())
    }
}
