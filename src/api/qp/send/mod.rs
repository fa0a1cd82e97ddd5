//! The send queue, and selective signaling.

mod encode;
mod placement;

use self::encode::inline_sge;
use super::QpInner;
use super::queue::WorkQueue;
use crate::api::transport::Transport;
use crate::api::work::{Action, Memory, Work, Writer};
use crate::api::{Error, Operation, PostError, Request, Result};
use softverbs_abi::*;
use softverbs_model::SendFlags;

pub struct SendQueue {
    queue: WorkQueue<ibv_send_wr>,
    pub max_inline: u32,
    max_message: u32,
    /// How many more requests may be unsignaled before one must be signaled.
    unsignaled_left: u32,
    /// Whether the WR list has a request whose completion is needed, with no signaled WR at or
    /// after it.
    needs_signal: bool,
}

impl SendQueue {
    pub fn new(
        qp: &QpInner,
        writer: Writer,
        member: u32,
        max_inline: u32,
        max_message: u32,
    ) -> Self {
        let operations = qp.pd().device().context().operations();
        Self {
            unsignaled_left: writer.ring().depth / 2,
            needs_signal: false,
            queue: WorkQueue::new(writer, member, operations.post_send),
            max_inline,
            max_message,
        }
    }

    #[inline]
    pub fn room(&self) -> u32 {
        self.queue.writer.room()
    }

    /// Posts one request. A plain send of one buffer or of inline data takes the fast path.
    #[inline(always)]
    pub fn post<T: Transport>(
        &mut self,
        qp: &QpInner,
        request: Request<'_, T>,
    ) -> Result<(), PostError> {
        let (data, is_inline) = (&request.data, !request.data.inline.is_empty());
        let sge = match is_inline {
            true => {
                (data.inline.len() <= self.max_inline as usize).then(|| inline_sge(data.inline))
            }
            false => data.memory.single_sge(qp.pd(), |buffer| buffer.len()),
        };
        let is_ready = self.queue.is_ready() && qp.accepts_requests();
        let sge = sge.filter(|sge| is_ready && sge.length <= self.max_message);
        let (Action::Send(None), Some(mut sge)) = (&request.action, sge) else {
            return self.post_all(qp, [request]);
        };
        let (len, mut flags) = (sge.length, request.flags);
        if !is_inline {
            flags |= SendFlags::SIGNALED;
        }
        let mut wr = ibv_send_wr {
            wr_id: self.queue.wr_id().to_c(),
            sg_list: &mut sge,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: self.signal(flags) | if is_inline { IBV_SEND_INLINE } else { 0 },
            ..Zero::ZERO
        };
        let work = Work {
            id: request.id,
            memory: request.data.memory,
            keep_alive: None,
            len,
            operation: Operation::Send,
            wants_completion: flags.contains(SendFlags::SIGNALED),
        };
        let first = self.queue.writer.next();
        // SAFETY: the queue is ready, and `wr` has its next `wr_id`. The work owns the buffer, or
        // the data is inline and borrowed for this call.
        unsafe { self.queue.submit_one(qp, &mut wr, work) }
            .map_err(|error| self.refuse(first, error, None))
    }

    /// Posts a batch. Inline data is borrowed for `'a`, so it is still valid when the list is
    /// posted.
    #[inline(never)]
    pub fn post_all<'a, T: Transport>(
        &mut self,
        qp: &QpInner,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), PostError> {
        if self.queue.has_staged() {
            self.forget_signals();
            self.queue.take_back();
        }
        let first = self.queue.writer.next();
        for request in requests {
            let staged = match request.action {
                Action::AtomicWrite(..) | Action::Flush(_) => self
                    .submit(qp)
                    .and_then(|()| self.post_placement(qp, &request))
                    .map_err(|error| (error, Memory::None)),
                _ => self.stage(qp, request),
            };
            if let Err((error, memory)) = staged {
                let error = self.submit(qp).err().unwrap_or(error);
                return Err(self.refuse(first, error, Some(memory)));
            }
        }
        self.submit(qp)
            .map_err(|error| self.refuse(first, error, None))
    }

    #[inline]
    fn stage<T: Transport>(
        &mut self,
        qp: &QpInner,
        request: Request<'_, T>,
    ) -> Result<(), (Error, Memory)> {
        let Request {
            action,
            data,
            id,
            flags,
            ..
        } = request;
        let operation = action.operation();
        let has_result = matches!(action, Action::FetchAdd(..) | Action::CompareSwap(..));
        let mut wr = ibv_send_wr::ZERO;
        let encoded = self
            .check_room(qp)
            .and_then(|()| self.encode(qp, action, &data, &mut wr));
        let (len, keep_alive) = match encoded {
            Ok(encoded) => encoded,
            Err(error) => return Err((error, data.memory)),
        };
        (wr.wr_id, wr.send_flags) = (
            self.queue.wr_id().to_c(),
            wr.send_flags | self.signal(flags),
        );
        let is_signaled = wr.send_flags & SendFlags::SIGNALED.bits() != 0;
        self.queue.wr_list.requests.push(wr);
        let has_buffers = matches!(data.memory, Memory::One(_) | Memory::Many(_));
        let work = Work {
            id,
            memory: data.memory,
            keep_alive,
            len,
            operation,
            wants_completion: flags.contains(SendFlags::SIGNALED) || has_buffers || has_result,
        };
        let holds_window = matches!(operation, Operation::Bind | Operation::Invalidate);
        self.needs_signal =
            !is_signaled && (self.needs_signal || work.wants_completion || holds_window);
        // SAFETY: `check_room` has succeeded.
        unsafe { self.queue.writer.stage(work) };
        Ok(())
    }

    #[inline]
    fn check_room(&self, qp: &QpInner) -> Result<()> {
        match qp.accepts_requests() {
            true => self.queue.check_room(),
            false => Err(Error::NotConnected),
        }
    }

    /// Returns the WR's flags. It adds the signaled flag after half a queue of unsignaled requests.
    #[inline]
    fn signal(&mut self, flags: SendFlags) -> u32 {
        if flags.contains(SendFlags::SIGNALED) || self.unsignaled_left == 0 {
            self.unsignaled_left = self.queue.writer.ring().depth / 2;
            return (flags | SendFlags::SIGNALED).bits();
        }
        self.unsignaled_left -= 1;
        flags.bits()
    }

    /// Posts the staged work, and signals the last WR if an earlier one needs that.
    #[inline]
    fn submit(&mut self, qp: &QpInner) -> Result<()> {
        if std::mem::take(&mut self.needs_signal) {
            let signal = self.signal(SendFlags::SIGNALED);
            let last = self.queue.wr_list.requests.last_mut();
            last.expect("only a request owes a signal").send_flags |= signal;
        }
        self.queue.submit(qp)
    }

    /// Makes the next request signaled. The last signaled WR may be among those that were taken
    /// back.
    fn forget_signals(&mut self) {
        (self.unsignaled_left, self.needs_signal) = (0, false);
    }

    #[cold]
    fn refuse(&mut self, first: u32, error: Error, memory: Option<Memory>) -> PostError {
        self.forget_signals();
        self.queue.refuse(first, error, memory)
    }
}
