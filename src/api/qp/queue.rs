//! What a QP's send queue and receive queue have in common: work is staged, then published to the CQ
//! and handed to the device, and what the device refuses is taken back.

use std::ffi::c_int;

use super::Core;
use crate::api::memory::Binding;
use crate::api::sys::done;
use crate::api::work::{Chain, Linked, Memory, Ticket, Work, Writer};
use crate::api::{Error, PostError, Result};
use softverbs_abi::ibv_qp;

type Post<W> = unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int;

pub struct Queue<W> {
    pub writer: Writer,
    /// It has a request for each piece of work that is staged.
    pub chain: Chain<W>,
    post: Post<W>,
    seat: u32,
}

impl<W: Linked> Queue<W> {
    pub fn new(writer: Writer, seat: u32, post: Option<Post<W>>) -> Self {
        Self {
            writer,
            chain: Chain::new(),
            post: post.expect("every provider posts"),
            seat,
        }
    }

    /// Between two posts, that is so only if the iterator of the first has panicked.
    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        !self.chain.requests.is_empty()
    }

    /// Whether it has room, and nothing staged.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        !self.has_staged() && self.writer.room() > 0
    }

    #[inline]
    pub fn check_room(&self) -> Result<()> {
        match self.writer.room() {
            0 => Err(Error::QueueFull {
                depth: self.writer.ring().depth,
            }),
            _ => Ok(()),
        }
    }

    /// That of the next work.
    #[inline(always)]
    pub fn ticket(&self) -> Ticket {
        let (seat, sequence) = (self.seat, self.writer.next());
        Ticket::Own { seat, sequence }
    }

    /// Gives the device one request, without the chain. If it is refused, its work stays staged.
    ///
    /// # Safety
    /// The queue [is clear](Self::is_clear). `request` has its ticket, and `work` keeps all that the
    /// device may use of it after the call.
    #[inline(always)]
    pub unsafe fn submit_one(&mut self, qp: &Core, request: &mut W, work: Work) -> Result<()> {
        let mut refused = &raw mut *request;
        // SAFETY: the caller's promise, and the QP is live. A device that names no request has
        // taken it.
        unsafe {
            self.writer.stage(work);
            self.writer.publish();
            done(W::POST, (self.post)(qp.as_ptr(), refused, &mut refused))
                .inspect_err(|_| self.writer.unpublish((!refused.is_null()).into()))
        }
    }

    /// Gives the device what is staged. What it refuses stays staged.
    #[inline]
    pub fn submit(&mut self, qp: &Core) -> Result<()> {
        let (post, count) = (self.post, self.chain.requests.len());
        if count > 0 {
            self.writer.publish();
        }
        // SAFETY: the QP is live, and the ring keeps all that the requests point to, except for
        // inline data, which is copied now.
        let call = |first, refused| unsafe { post(qp.as_ptr(), first, refused) };
        self.chain.post(W::POST, call).map_err(|(error, taken)| {
            // SAFETY: the device has taken no more.
            unsafe { self.writer.unpublish((count - taken) as u32) };
            error
        })
    }

    /// Takes back what is staged, and undoes what staging it has done.
    #[cold]
    pub fn take_back(&mut self) -> Vec<Work> {
        self.chain.clear();
        let work = self.writer.unstage();
        let held = work.iter().filter_map(|work| work.held.as_deref());
        held.filter_map(|held| held.downcast_ref())
            .for_each(Binding::undo);
        work
    }

    /// Ends a post that began at the sequence number `first`. It refuses what is staged, and then
    /// the request that had `memory`.
    #[cold]
    pub fn refuse(&mut self, first: u32, error: Error, memory: Option<Memory>) -> PostError {
        let refused = self.take_back().into_iter().map(|work| work.memory);
        let posted = self.writer.next().wrapping_sub(first);
        PostError::new(error, posted as usize, refused.chain(memory))
    }
}
