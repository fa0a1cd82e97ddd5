//! A QP's own receive queue.

use super::Core;
use super::queue::Queue;
use crate::api::work::{Memory, Work, Writer};
use crate::api::{Buffer, Error, PostError, Result, Sink};
use softverbs_abi::ibv_recv_wr;

pub struct ReceiveQueue(Queue<ibv_recv_wr>);

impl ReceiveQueue {
    pub fn new(qp: &Core, writer: Writer, seat: u32) -> Self {
        let operations = qp.pd().device().context().operations();
        Self(Queue::new(writer, seat, operations.post_recv))
    }

    /// The short way for one buffer on a connected QP.
    #[inline(always)]
    pub fn post(&mut self, qp: &Core, sink: Sink) -> Result<(), PostError> {
        let queue = &mut self.0;
        let is_clear = queue.is_clear() && queue.writer.ring().headers.get().is_none();
        let entry = sink.memory.lone_entry(qp.pd(), Buffer::capacity);
        let Some(mut entry) = entry.filter(|_| is_clear) else {
            return self.post_all(qp, std::iter::once(sink));
        };
        let mut wr = ibv_recv_wr {
            wr_id: queue.ticket().to_c(),
            next: std::ptr::null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        let first = queue.writer.next();
        // SAFETY: the queue is clear, and the work has the buffer.
        unsafe { queue.submit_one(qp, &mut wr, Work::receive(sink)) }
            .map_err(|error| queue.refuse(first, error, None))
    }

    #[inline(never)]
    pub fn post_all(
        &mut self,
        qp: &Core,
        sinks: impl Iterator<Item = Sink>,
    ) -> Result<(), PostError> {
        if self.0.has_staged() {
            self.0.take_back();
        }
        let first = self.0.writer.next();
        for sink in sinks {
            if let Err(error) = self.describe(qp, &sink.memory) {
                let error = self.0.submit(qp).err().unwrap_or(error);
                return Err(self.0.refuse(first, error, Some(sink.memory)));
            }
            // SAFETY: there is room.
            unsafe { self.0.writer.stage(Work::receive(sink)) };
        }
        let submitted = self.0.submit(qp);
        submitted.map_err(|error| self.0.refuse(first, error, None))
    }

    #[inline]
    fn describe(&mut self, qp: &Core, memory: &Memory) -> Result<()> {
        self.0.check_room()?;
        let (ring, ticket) = (self.0.writer.ring(), self.0.ticket());
        let place = ring.index(self.0.writer.next());
        let header = ring.headers.get().map(|headers| headers.entry(place));
        let limits = (qp.pd(), qp.options.segments);
        self.0.chain.add_receive(ticket, header, memory, limits)
    }
}

/// The answer of a QP that has an SRQ.
#[cold]
pub fn refuse(mut sinks: impl Iterator<Item = Sink>) -> Result<(), PostError> {
    let error = Error::invalid("the queue pair", "has a shared receive queue: post to that");
    sinks
        .next()
        .map_or(Ok(()), |sink| Err(PostError::new(error, 0, [sink.memory])))
}
