//! A QP's own receive queue.

use std::ffi::c_int;

use super::Core;
use crate::abi::*;
use crate::api::sys::done;
use crate::api::work::{Chain, Memory, Ticket, Work, Writer};
use crate::api::{Buffer, Error, PostError, Result, Sink};

pub struct ReceiveQueue {
    writer: Writer,
    /// It has a request for each piece of work that is staged.
    chain: Chain<ibv_recv_wr>,
    post: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    seat: u32,
}

impl ReceiveQueue {
    pub fn new(qp: &Core, writer: Writer, seat: u32) -> Self {
        let operations = qp.pd().device().context().operations();
        Self {
            writer,
            chain: Chain::new(),
            post: operations.post_recv.expect("every provider receives"),
            seat,
        }
    }

    /// The short way for one buffer on a connected QP.
    #[inline(always)]
    pub fn post(&mut self, qp: &Core, sink: Sink) -> Result<(), PostError> {
        let has_headers = self.writer.ring().headers.get().is_some();
        let is_clear = self.chain.requests.is_empty() && self.writer.room() > 0 && !has_headers;
        let entry = sink.memory.lone_entry(qp.pd(), Buffer::capacity);
        let Some(mut entry) = entry.filter(|_| is_clear) else {
            return self.post_all(qp, std::iter::once(sink));
        };
        let (seat, sequence) = (self.seat, self.writer.next());
        let mut wr = ibv_recv_wr {
            wr_id: Ticket::Own { seat, sequence }.to_c(),
            next: std::ptr::null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        let mut refused = &raw mut wr;
        // SAFETY: there is room, and the rest is as in `submit`.
        unsafe {
            self.writer.stage(Work::receive(sink));
            self.writer.publish();
            done(
                "ibv_post_recv",
                (self.post)(qp.as_ptr(), refused, &mut refused),
            )
            .map_err(|error| {
                self.writer.unpublish((!refused.is_null()).into());
                self.refuse(sequence, error, None)
            })
        }
    }

    #[inline(never)]
    pub fn post_all(
        &mut self,
        qp: &Core,
        sinks: impl Iterator<Item = Sink>,
    ) -> Result<(), PostError> {
        if !self.chain.requests.is_empty() {
            // The iterator of the last call panicked.
            self.chain.clear();
            self.writer.unstage();
        }
        let first = self.writer.next();
        for sink in sinks {
            if let Err(error) = self.describe(qp, &sink.memory) {
                let error = self.submit(qp).err().unwrap_or(error);
                return Err(self.refuse(first, error, Some(sink.memory)));
            }
            // SAFETY: there is room.
            unsafe { self.writer.stage(Work::receive(sink)) };
        }
        self.submit(qp)
            .map_err(|error| self.refuse(first, error, None))
    }

    #[inline]
    fn describe(&mut self, qp: &Core, memory: &Memory) -> Result<()> {
        let (ring, seat, sequence) = (self.writer.ring(), self.seat, self.writer.next());
        if self.writer.room() == 0 {
            return Err(Error::QueueFull { depth: ring.depth });
        }
        let header = ring
            .headers
            .get()
            .map(|headers| headers.entry(ring.index(sequence)));
        let ticket = Ticket::Own { seat, sequence };
        self.chain
            .add_receive(ticket, header, memory, (qp.pd(), qp.options.segments))
    }

    /// Gives the device what is staged. What it refuses stays staged.
    #[inline]
    fn submit(&mut self, qp: &Core) -> Result<()> {
        let (post, count) = (self.post, self.chain.requests.len());
        self.writer.publish();
        // SAFETY: the QP is live, and the ring keeps all that the requests point to.
        let call = |first, refused| unsafe { post(qp.as_ptr(), first, refused) };
        self.chain
            .post("ibv_post_recv", call)
            .map_err(|(error, taken)| {
                // SAFETY: the device has taken no more.
                unsafe { self.writer.unpublish((count - taken) as u32) };
                error
            })
    }

    #[cold]
    fn refuse(&mut self, first: u32, error: Error, memory: Option<Memory>) -> PostError {
        let refused = self.writer.unstage().into_iter().map(|work| work.memory);
        let posted = self.writer.next().wrapping_sub(first);
        PostError::new(error, posted as usize, refused.chain(memory))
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
