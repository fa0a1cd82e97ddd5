//! A send queue: checking requests, and turning them into C's.

use std::ffi::c_int;

use super::Core;
use crate::abi::*;
use crate::api::memory::{Binding, Scratch};
use crate::api::sys::{done, made};
use crate::api::transport::Transport;
use crate::api::work::{Action, Chain, Held, Memory, Ticket, Work, Writer};
use crate::api::{Error, Operation, PostError, RemoteRegion, Request, Result, Source};
use crate::model::{Key, SendFlags};

pub struct SendQueue {
    pub writer: Writer,
    /// It has a request for each piece of work that is staged.
    chain: Chain<ibv_send_wr>,
    post: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    seat: u32,
    pub max_inline: u32,
    max_message: u32,
    /// How many more requests may go without a signal.
    may_skip: u32,
    /// The chain has a request whose end must be seen, and no signal at or after it.
    owes_signal: bool,
}

impl SendQueue {
    pub fn new(qp: &Core, writer: Writer, seat: u32, max_inline: u32, max_message: u32) -> Self {
        let operations = qp.pd().device().context().operations();
        Self {
            may_skip: writer.ring().depth / 2,
            owes_signal: false,
            writer,
            chain: Chain::new(),
            post: operations.post_send.expect("every provider sends"),
            seat,
            max_inline,
            max_message,
        }
    }

    /// The short way for what latency depends on: a plain send of one piece.
    #[inline(always)]
    pub fn post<T: Transport>(
        &mut self,
        qp: &Core,
        request: Request<'_, T>,
    ) -> Result<(), PostError> {
        let (data, is_inline) = (&request.data, !request.data.inline.is_empty());
        let entry = match is_inline {
            true => {
                (data.inline.len() <= self.max_inline as usize).then(|| inline_entry(data.inline))
            }
            false => data.memory.lone_entry(qp.pd(), |buffer| buffer.len()),
        };
        let is_clear =
            self.chain.requests.is_empty() && qp.takes_requests() && self.writer.room() > 0;
        let entry = entry.filter(|entry| is_clear && entry.length <= self.max_message);
        let (Action::Send(None), Some(mut entry)) = (&request.action, entry) else {
            return self.post_all(qp, [request]);
        };
        let (len, mut flags) = (entry.length, request.flags);
        if !is_inline {
            flags |= SendFlags::SIGNALED;
        }
        let mut wr = ibv_send_wr {
            wr_id: self.ticket(),
            sg_list: &mut entry,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: self.signal(flags) | if is_inline { IBV_SEND_INLINE } else { 0 },
            ..Zero::ZERO
        };
        let work = Work {
            id: request.id,
            memory: request.data.memory,
            held: None,
            len,
            operation: Operation::Send,
            is_awaited: flags.contains(SendFlags::SIGNALED),
        };
        let (first, mut refused) = (self.writer.next(), &raw mut wr);
        // SAFETY: there is room, and the rest is as in `submit`.
        unsafe {
            self.writer.stage(work);
            self.writer.publish();
            done(
                "ibv_post_send",
                (self.post)(qp.as_ptr(), refused, &mut refused),
            )
            .map_err(|error| {
                self.writer.unpublish((!refused.is_null()).into());
                self.refuse(first, error, None)
            })
        }
    }

    /// Inline data outlives the call, so it is there until the device has copied it.
    #[inline(never)]
    pub fn post_all<'a, T: Transport>(
        &mut self,
        qp: &Core,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), PostError> {
        if !self.chain.requests.is_empty() {
            // The iterator of the last call panicked.
            self.take_back();
        }
        let first = self.writer.next();
        for request in requests {
            let staged = match request.action {
                Action::AtomicWrite(..) | Action::Flush(_) => self
                    .submit(qp)
                    .and_then(|()| self.post_extended(qp, &request))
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
        qp: &Core,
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
        let described = self
            .check_room(qp)
            .and_then(|()| self.describe(qp, action, &data, &mut wr));
        let (len, held) = match described {
            Ok(described) => described,
            Err(error) => return Err((error, data.memory)),
        };
        (wr.wr_id, wr.send_flags) = (self.ticket(), wr.send_flags | self.signal(flags));
        let is_signaled = wr.send_flags & SendFlags::SIGNALED.bits() != 0;
        self.chain.requests.push(wr);
        let has_buffers = matches!(data.memory, Memory::One(_) | Memory::Many(_));
        let work = Work {
            id,
            memory: data.memory,
            held,
            len,
            operation,
            is_awaited: flags.contains(SendFlags::SIGNALED) || has_buffers || has_result,
        };
        let holds_window = matches!(operation, Operation::Bind | Operation::Invalidate);
        self.owes_signal = !is_signaled && (self.owes_signal || work.is_awaited || holds_window);
        // SAFETY: there is room.
        unsafe { self.writer.stage(work) };
        Ok(())
    }

    #[inline]
    fn check_room(&self, qp: &Core) -> Result<()> {
        if !qp.takes_requests() {
            return Err(Error::NotConnected);
        }
        match self.writer.room() {
            0 => Err(Error::QueueFull {
                depth: self.writer.ring().depth,
            }),
            _ => Ok(()),
        }
    }

    #[inline]
    fn ticket(&self) -> u64 {
        let (seat, sequence) = (self.seat, self.writer.next());
        Ticket::Own { seat, sequence }.to_c()
    }

    /// The flags for the device. At most half the queue goes without a signal.
    #[inline]
    fn signal(&mut self, flags: SendFlags) -> u32 {
        if flags.contains(SendFlags::SIGNALED) || self.may_skip == 0 {
            self.may_skip = self.writer.ring().depth / 2;
            return (flags | SendFlags::SIGNALED).bits();
        }
        self.may_skip -= 1;
        flags.bits()
    }

    /// Fills in `wr` and adds its entries. Gives its length, and what it points to.
    #[inline]
    fn describe(
        &mut self,
        qp: &Core,
        action: Action<'_>,
        data: &Source<'_>,
        wr: &mut ibv_send_wr,
    ) -> Result<(u32, Option<Held>)> {
        let (pd, before) = (qp.pd(), self.chain.entries.len());
        let mut held = None;
        let mut notify = |plain, with, immediate: Option<u32>| {
            wr.opcode = if immediate.is_some() { with } else { plain };
            wr.imm_data = immediate.unwrap_or(0).to_be();
        };
        let len = match action {
            Action::Send(immediate) => {
                notify(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, immediate);
                self.gather(qp, data, wr)?
            }
            Action::SendTo(to, immediate) => {
                notify(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, immediate);
                let (ud, handle) = to.describe(pd)?;
                (wr.wr.ud, held) = (ud, Some(handle));
                self.gather(qp, data, wr)?
            }
            Action::SendInvalidating(key) => {
                (wr.opcode, wr.imm_data) = (IBV_WR_SEND_WITH_INV, key);
                self.gather(qp, data, wr)?
            }
            Action::Write(to, immediate) => {
                notify(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, immediate);
                wr.wr.rdma = rdma(to);
                let len = self.gather(qp, data, wr)?;
                Error::check("the length of the write", len, to.len())?;
                len
            }
            Action::Read(from) => {
                (wr.opcode, wr.wr.rdma) = (IBV_WR_RDMA_READ, rdma(from));
                let room = data
                    .memory
                    .scatter(pd, &mut self.chain.entries, from.len())?;
                Error::check("the length of the read", from.len(), room)?;
                room
            }
            Action::FetchAdd(at, addend) => {
                wr.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
                self.atomic(qp, at, (addend, 0), wr)?
            }
            Action::CompareSwap(at, expected, new) => {
                wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
                self.atomic(qp, at, (expected, new), wr)?
            }
            Action::Bind(window, access) => {
                let Memory::Shared(slice) = &data.memory else {
                    unreachable!("a bind is made with a slice")
                };
                pd.check_owns("the window", window.pd())?;
                pd.check_owns("the memory", slice.place().0.pd())?;
                let (bind, objects) = window.rebind(slice, access);
                (wr.opcode, wr.bind_mw, held) = (IBV_WR_BIND_MW, bind, Some(objects));
                0
            }
            Action::Invalidate(window) => {
                pd.check_owns("the window", window.pd())?;
                (wr.opcode, wr.imm_data, held) =
                    (IBV_WR_LOCAL_INV, window.key(), Some(window.hold()));
                0
            }
            Action::AtomicWrite(..) | Action::Flush(_) => unreachable!("these are not chained"),
        };
        let count = self.chain.entries.len() - before;
        Error::check("segments", count, qp.options.segments)?;
        Error::check("the length of the message", len, self.max_message)?;
        wr.num_sge = count as c_int;
        Ok((len as u32, held))
    }

    #[inline]
    fn gather(&mut self, qp: &Core, data: &Source<'_>, wr: &mut ibv_send_wr) -> Result<u64> {
        if data.inline.is_empty() {
            return data.memory.gather(qp.pd(), &mut self.chain.entries);
        }
        Error::check("inline", data.inline.len(), self.max_inline)?;
        wr.send_flags = IBV_SEND_INLINE;
        self.chain.entries.push(inline_entry(data.inline));
        Ok(data.inline.len() as u64)
    }

    fn atomic(
        &mut self,
        qp: &Core,
        at: RemoteRegion,
        (compare_add, swap): (u64, u64),
        wr: &mut ibv_send_wr,
    ) -> Result<u64> {
        check_word(at)?;
        let ring = self.writer.ring();
        let results = match ring.results.get() {
            Some(results) => results,
            None if !qp.pd().device().limits().has_atomics => {
                return Err(Error::invalid("the device", "has no atomic operations"));
            }
            None => {
                let results = Scratch::new(qp.pd(), ring.places())?;
                ring.results.get_or_init(|| results)
            }
        };
        self.chain
            .entries
            .push(results.entry(ring.index(self.writer.next())));
        wr.wr.atomic = ibv_send_wr_atomic {
            remote_addr: at.address(),
            compare_add,
            swap,
            rkey: at.key(),
        };
        Ok(8)
    }

    /// Gives the device what is staged. What it refuses stays staged.
    #[inline]
    fn submit(&mut self, qp: &Core) -> Result<()> {
        let (post, count) = (self.post, self.chain.requests.len());
        if count > 0 {
            if std::mem::take(&mut self.owes_signal) {
                self.chain.requests[count - 1].send_flags |= self.signal(SendFlags::SIGNALED);
            }
            self.writer.publish();
        }
        // SAFETY: the QP is live, and the ring keeps all that the requests point to, except for
        // inline data, which is copied now.
        let call = |first, refused| unsafe { post(qp.as_ptr(), first, refused) };
        self.chain
            .post("ibv_post_send", call)
            .map_err(|(error, taken)| {
                // SAFETY: the device has taken no more.
                unsafe { self.writer.unpublish((count - taken) as u32) };
                error
            })
    }

    /// Posts one of the requests that only `ibv_wr_*` has. Nothing is staged.
    #[cold]
    fn post_extended<T: Transport>(&mut self, qp: &Core, request: &Request<'_, T>) -> Result<()> {
        self.check_room(qp)?;
        let lacking = || Error::invalid("placement_operations", "were not asked of the builder");
        if !qp.options.has_placement {
            return Err(lacking());
        }
        let len = match request.action {
            Action::AtomicWrite(to, _) => check_word(to).map(|()| 8)?,
            Action::Flush(range) => {
                Error::check("the length of the flush", range.len(), u32::MAX).map(|()| 0)?
            }
            _ => unreachable!("the others are chained"),
        };
        let (ticket, flags) = (self.ticket(), self.signal(request.flags));
        let work = Work {
            id: request.id,
            memory: Memory::None,
            held: None,
            len,
            operation: request.action.operation(),
            is_awaited: request.flags.contains(SendFlags::SIGNALED),
        };
        // SAFETY: the QP is live, and was made for these two operations, so it has their functions.
        // Only its send queue posts to it. There is room, and a batch that fails is not posted.
        unsafe {
            let extend = qp.pd().device().verbs().ibv_qp_to_qp_ex;
            let qp = made("ibv_qp_to_qp_ex", extend(qp.as_ptr()))?.as_ptr();
            let functions = (
                (*qp).wr_start,
                (*qp).wr_atomic_write,
                (*qp).wr_flush,
                (*qp).wr_complete,
            );
            let (Some(start), Some(atomic_write), Some(flush), Some(complete)) = functions else {
                return Err(lacking());
            };
            self.writer.stage(work);
            self.writer.publish();
            start(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (ticket, flags);
            match request.action {
                Action::AtomicWrite(to, value) => {
                    atomic_write(qp, to.key(), to.address(), (&raw const value).cast());
                }
                Action::Flush(range) => {
                    let (key, address, len) = (range.key(), range.address(), range.len() as usize);
                    flush(qp, key, address, len, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
                }
                _ => {}
            }
            done("ibv_wr_complete", complete(qp)).inspect_err(|_| {
                self.writer.unpublish(1);
                self.writer.unstage();
            })
        }
    }

    #[cold]
    fn take_back(&mut self) -> Vec<Work> {
        self.chain.clear();
        // The last signal may have been among them.
        (self.may_skip, self.owes_signal) = (0, false);
        let work = self.writer.unstage();
        let held = work.iter().filter_map(|work| work.held.as_deref());
        held.filter_map(|held| held.downcast_ref())
            .for_each(Binding::undo);
        work
    }

    #[cold]
    fn refuse(&mut self, first: u32, error: Error, memory: Option<Memory>) -> PostError {
        let refused = self.take_back().into_iter().map(|work| work.memory);
        let posted = self.writer.next().wrapping_sub(first);
        PostError::new(error, posted as usize, refused.chain(memory))
    }
}

#[inline]
fn inline_entry(bytes: &[u8]) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        length: bytes.len() as u32,
        lkey: Key(0),
    }
}

#[inline]
fn rdma(remote: RemoteRegion) -> ibv_send_wr_rdma {
    ibv_send_wr_rdma {
        remote_addr: remote.address(),
        rkey: remote.key(),
    }
}

fn check_word(at: RemoteRegion) -> Result<()> {
    Error::check("the length of the atomic", 8, at.len())?;
    match at.address() % 8 {
        0 => Ok(()),
        _ => Err(Error::invalid(
            "the remote address",
            "is not a multiple of 8",
        )),
    }
}
