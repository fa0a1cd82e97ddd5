//! The posting logic that a QP's send queue and receive queue share. Work is staged in the ring,
//! then published to the CQ and posted to the device. What the device refuses is taken back.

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
    /// One WR for each staged slot of the ring.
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

    /// Whether work is staged. Between two posts, that happens only if the iterator of the first
    /// one panicked.
    #[inline(always)]
    pub fn has_staged(&self) -> bool {
        !self.wr_list.requests.is_empty()
    }

    /// Whether the queue has room and nothing staged, as the fast path requires.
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

    /// The `wr_id` of the next WQE.
    #[inline(always)]
    pub fn wr_id(&self) -> WrId {
        let (member, sequence) = (self.member, self.writer.next());
        WrId::Qp { member, sequence }
    }

    /// The fast path: posts one WR without the list. If the device refuses it, its work stays
    /// staged.
    ///
    /// # Safety
    /// The queue must be [ready](Self::is_ready), and `request` must have the next
    /// [`wr_id`](Self::wr_id). `work` must own everything that the device may access after the
    /// call.
    #[inline(always)]
    pub unsafe fn submit_one(&mut self, qp: &QpInner, request: &mut W, work: Work) -> Result<()> {
        let mut refused = &raw mut *request;
        // SAFETY: the QP is live, and the caller guarantees room and the lifetime of the memory.
        // The work is unpublished only if `bad_wr` says that the device refused it.
        unsafe {
            self.writer.stage(work);
            self.writer.publish();
            check_status(W::POST, (self.post)(qp.as_ptr(), refused, &mut refused))
                .inspect_err(|_| self.writer.unpublish((!refused.is_null()).into()))
        }
    }

    /// Posts the staged work. What the device refuses stays staged.
    #[inline]
    pub fn submit(&mut self, qp: &QpInner) -> Result<()> {
        let (post, count) = (self.post, self.wr_list.requests.len());
        if count > 0 {
            self.writer.publish();
        }
        // SAFETY: the QP is live. The ring owns everything that the WRs point to, except inline
        // data, which the device copies during the call.
        let call = |first, refused| unsafe { post(qp.as_ptr(), first, refused) };
        self.wr_list.post(W::POST, call).map_err(|(error, taken)| {
            // SAFETY: the device accepted only the first `taken` WRs.
            unsafe { self.writer.unpublish((count - taken) as u32) };
            error
        })
    }

    /// Removes the staged work, and restores the windows of its bind requests.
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

    /// Builds the error of a post that began at the sequence number `first`. It returns the buffers
    /// of the staged work, followed by `memory`, which belongs to a request that was never staged.
    #[cold]
    pub fn refuse(&mut self, first: u32, error: Error, memory: Option<Memory>) -> PostError {
        let refused = self.take_back().into_iter().map(|work| work.memory);
        let posted = self.writer.next().wrapping_sub(first);
        PostError::new(error, posted as usize, refused.chain(memory))
    }
}
