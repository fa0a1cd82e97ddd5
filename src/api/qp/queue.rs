//! What a QP's send queue and receive queue have in common: work is staged, then published to the CQ
//! and handed to the device, and what the device refuses is taken back.

use std::ffi::c_int;

use super::QpInner;
use crate::api::memory::Binding;
use crate::api::sys::check_status;
use crate::api::work::{Memory, Work, WorkRequest, WrId, WrList, Writer};
use crate::api::{Error, PostError, Result};
use softverbs_abi::ibv_qp;

type Post<W> = unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int;

pub struct WorkQueue<W> {
    pub writer: Writer,
    /// It has a request for each piece of work that is staged.
    pub wr_list: WrList<W>,
    post: Post<W>,
    member: u32,
}

impl<W: WorkRequest> WorkQueue<W> {
    pub fn new(writer: Writer, member: u32, post: Option<Post<W>>) -> Self {
        Self {
            writer,
            wr_list: WrList::new(),
            post: post.expect("every provider posts"),
            member,
        }
    }

    /// Between two posts, that is so only if the iterator of the first has panicked.
    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        !self.wr_list.requests.is_empty()
    }

    /// Whether it has room, and nothing staged.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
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
    pub fn wr_id(&self) -> WrId {
        let (member, sequence) = (self.member, self.writer.next());
        WrId::Qp { member, sequence }
    }

    /// Gives the device one request, without the chain. If it is refused, its work stays staged.
    ///
    /// # Safety
    /// The queue [is clear](Self::is_clear). `request` has its ticket, and `work` keeps all that the
    /// device may use of it after the call.
    #[inline(always)]
    pub unsafe fn submit_one(&mut self, qp: &QpInner, request: &mut W, work: Work) -> Result<()> {
        let mut refused = &raw mut *request;
        // SAFETY: the caller's promise, and the QP is live. A device that names no request has
        // taken it.
        unsafe {
            self.writer.stage(work);
            self.writer.publish();
            check_status(W::POST, (self.post)(qp.as_ptr(), refused, &mut refused))
                .inspect_err(|_| self.writer.unpublish((!refused.is_null()).into()))
        }
    }

    /// Gives the device what is staged. What it refuses stays staged.
    #[inline]
    pub fn submit(&mut self, qp: &QpInner) -> Result<()> {
        let (post, count) = (self.post, self.wr_list.requests.len());
        if count > 0 {
            self.writer.publish();
        }
        // SAFETY: the QP is live, and the ring keeps all that the requests point to, except for
        // inline data, which is copied now.
        let call = |first, refused| unsafe { post(qp.as_ptr(), first, refused) };
        self.wr_list.post(W::POST, call).map_err(|(error, taken)| {
            // SAFETY: the device has taken no more.
            unsafe { self.writer.unpublish((count - taken) as u32) };
            error
        })
    }

    /// Takes back what is staged, and undoes what staging it has done.
    #[cold]
    pub fn take_back(&mut self) -> Vec<Work> {
        self.wr_list.clear();
        let work = self.writer.unstage();
        let keep_alive = work.iter().filter_map(|work| work.keep_alive.as_deref());
        keep_alive
            .filter_map(|keep_alive| keep_alive.downcast_ref())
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
