//! Posting receives, to a QP's own queue or to an SRQ.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::device::Device;
use crate::device::arena::receives::{Receives, Shape};
use crate::device::queues::cq::Retired;
use crate::model::{Error, Result, Sge};
use crate::os::arena::Line;
use crate::os::heap::{Extent, Placed};
use crate::os::latch::{Guard, Latch};

#[derive(Debug)]
pub(in crate::device) struct ReceiveQueue {
    shared: Extent,
    state: Latch<State>,
    pub retired: Placed<Retired>,
    /// The protection domain of the buffers.
    pub pd: u32,
}

#[derive(Debug)]
struct State {
    ring: Extent,
    shape: Shape,
    depth: u32,
    tail: u64,
}

fn allocate(device: &Device, depth: u32, sges: u32) -> Result<(Extent, Shape)> {
    let shape = Shape::new(depth, sges);
    Ok((device.heap.allocate(shape.words() * 8)?, shape))
}

impl ReceiveQueue {
    pub fn new(device: &Device, pd: u32, depth: u32, sges: u32) -> Result<Self> {
        let (ring, shape) = allocate(device, depth, sges)?;
        let state = Latch::new(State {
            ring,
            shape,
            depth,
            tail: 0,
        });
        let queue = Self {
            shared: device.heap.allocate(size_of::<Receives>())?,
            state,
            retired: Placed::zeroed(&device.heap)?,
            pd,
        };
        queue
            .shared()
            .set_ring(queue.state.lock().ring.line(), shape);
        let setup = &queue.shared().setup;
        setup.depth.store(depth, Relaxed);
        setup.retired.store(queue.retired.line(), Relaxed);
        Ok(queue)
    }

    pub fn shared(&self) -> &Receives {
        self.shared.get()
    }

    pub fn line(&self) -> Line {
        self.shared.line()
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
            retired: &self.retired,
        }
    }

    pub fn arm(&self, limit: u32) {
        self.shared().arm(limit, self.state.lock().tail);
    }

    /// Drops every receive. No responder can reach the queue, and its completions are discarded.
    pub fn clear(&self) {
        let state = self.state.lock();
        self.shared().taker.head.store(state.tail, Release);
        self.retired.store(state.tail as u32, Release);
    }

    /// Posts again a receive that a QP had taken and will not complete.
    pub fn give_back(&self, id: u64, list: &[Sge]) {
        let mut poster = self.poster();
        self.retired.fetch_add(1, Release);
        let _ = poster.post(id, list, || {});
    }

    pub fn resize(&self, device: &Device, depth: u32) -> Result<()> {
        let shared = self.shared();
        let (ring, shape) = allocate(device, depth, self.size().1)?;
        let _taking = device.take_as_owner("resizing an SRQ", &shared.taker.lock);
        let mut poster = self.poster();
        if poster.outstanding() > depth {
            return Err(Error::Invalid(
                "the SRQ holds more receives than the new max_wr",
            ));
        }
        let state = &mut *poster.state;
        let (from, to) = (
            state.shape.over(state.ring.slice()),
            shape.over(ring.slice()),
        );
        let head = shared
            .taker
            .head
            .load(Relaxed)
            .max(state.tail.saturating_sub(depth.into()));
        (head..state.tail).for_each(|position| from.copy(position, &to));
        shared.set_ring(ring.line(), shape);
        shared.setup.depth.store(depth, Relaxed);
        *state = State {
            ring,
            shape,
            depth,
            tail: state.tail,
        };
        Ok(())
    }
}

/// Holds a receive queue for a run of posts.
pub struct ReceivePoster<'a> {
    state: Guard<'a, State>,
    retired: &'a Retired,
}

impl ReceivePoster<'_> {
    /// A slot is free once its completion has been polled. That is after it was taken, so the
    /// takers' head never has to be read.
    #[inline]
    fn outstanding(&self) -> u32 {
        (self.state.tail as u32).wrapping_sub(self.retired.load(Acquire))
    }

    /// `accepted` runs before any responder can take the receive.
    #[inline(always)]
    pub fn post(&mut self, id: u64, list: &[Sge], accepted: impl FnOnce()) -> Result<()> {
        if self.outstanding() >= self.state.depth {
            return Err(Error::QueueFull {
                queue: "receive",
                capacity: self.state.depth,
            });
        }
        let state = &mut *self.state;
        Error::check_range("num_sge", list.len() as i64, 0, state.shape.sges)?;
        accepted();
        state
            .shape
            .over(state.ring.slice())
            .post(state.tail, id, list);
        state.tail += 1;
        Ok(())
    }
}
