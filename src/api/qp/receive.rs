//! A QP's own receive queue.

use super::QpInner;
use super::queue::WorkQueue;
use crate::api::work::{Memory, Work, Writer};
use crate::api::{Buffer, Error, PostError, Result, Sink};
use softverbs_abi::ibv_recv_wr;

pub struct ReceiveQueue(WorkQueue<ibv_recv_wr>);

impl ReceiveQueue {
    pub fn new(qp: &QpInner, writer: Writer, member: u32) -> Self {
        let operations = qp.pd().device().context().operations();
        Self(WorkQueue::new(writer, member, operations.post_recv))
    }

    /// Posts one receive. One buffer on a connected QP takes the fast path.
    #[inline(always)]
    pub fn post(&mut self, qp: &QpInner, sink: Sink) -> Result<(), PostError> {
        let queue = &mut self.0;
        let is_ready = queue.is_ready() && queue.writer.ring().headers.get().is_none();
        let sge = sink.memory.single_sge(qp.pd(), Buffer::capacity);
        let Some(mut sge) = sge.filter(|_| is_ready) else {
            return self.post_all(qp, std::iter::once(sink));
        };
        let mut wr = ibv_recv_wr {
            wr_id: queue.wr_id().to_c(),
            next: std::ptr::null_mut(),
            sg_list: &mut sge,
            num_sge: 1,
        };
        let first = queue.writer.next();
        // SAFETY: the queue is ready, `wr` has its next `wr_id`, and the work owns the buffer.
        unsafe { queue.submit_one(qp, &mut wr, Work::receive(sink)) }
            .map_err(|error| queue.refuse(first, error, None))
    }

    #[inline(never)]
    pub fn post_all(
        &mut self,
        qp: &QpInner,
        sinks: impl Iterator<Item = Sink>,
    ) -> Result<(), PostError> {
        if self.0.has_staged() {
            self.0.take_back();
        }
        let first = self.0.writer.next();
        for sink in sinks {
            if let Err(error) = self.encode(qp, &sink.memory) {
                let error = self.0.submit(qp).err().unwrap_or(error);
                return Err(self.0.refuse(first, error, Some(sink.memory)));
            }
            // SAFETY: `encode` has checked that the ring has room.
            unsafe { self.0.writer.stage(Work::receive(sink)) };
        }
        let submitted = self.0.submit(qp);
        submitted.map_err(|error| self.0.refuse(first, error, None))
    }

    #[inline]
    fn encode(&mut self, qp: &QpInner, memory: &Memory) -> Result<()> {
        self.0.check_room()?;
        let (ring, wr_id) = (self.0.writer.ring(), self.0.wr_id());
        let slot = ring.index(self.0.writer.next());
        let header = ring.headers.get().map(|headers| headers.sge(slot));
        let limits = (qp.pd(), qp.options.segments);
        self.0.wr_list.add_receive(wr_id, header, memory, limits)
    }
}

/// Refuses receives that are posted to a QP with an SRQ.
#[cold]
pub fn refuse(mut sinks: impl Iterator<Item = Sink>) -> Result<(), PostError> {
    let error = Error::invalid("the queue pair", "has a shared receive queue: post to that");
    sinks
        .next()
        .map_or(Ok(()), |sink| Err(PostError::new(error, 0, [sink.memory])))
}
