//! Completion queues: polling, and matching each CQE with the work that it completes.

mod inner;
mod wait;
mod wakeup;

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

pub use inner::{CqInner, Membership};

use self::inner::Cleanup;
use super::completion::{Detail, FLUSHED};
use super::sys::check_status;
use super::work::{Reader, Ring, Work, WrId};
use super::{Completion, Device, Error, ObjectId, Operation, Result};
use softverbs_abi::*;
use softverbs_os::lock;

/// How many CQEs one `ibv_poll_cq` asks for.
const BATCH: usize = 16;

/// A completion queue (CQ), which returns the result and the buffers of each request and receive.
///
/// Any number of queue pairs may share a CQ. It grows to hold all the work that they can have in
/// flight, so it cannot overrun. One thread polls it, while others may post. Dropping it moves
/// those of its queue pairs that use a [`SharedReceiveQueue`](crate::SharedReceiveQueue) to the
/// error state, so that they stop consuming shared receives.
///
/// | to get the next completion | call |
/// |---|---|
/// | if there is one | [`poll`](Self::poll) |
/// | as soon as can be, with a core to spare | [`spin`](Self::spin) |
/// | asleep | [`wait`](Self::wait), or [`wait_any`](Self::wait_any) for several queues |
/// | in a task, with the feature `tokio` | `wait_async` |
/// | in an event loop of your own | [`poll_or_arm`](Self::poll_or_arm) |
pub struct CompletionQueue {
    inner: Arc<CqInner>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    /// The CQEs from `next` to `count` have been polled from the device, and not yet processed.
    cqes: Box<[ibv_wc; BATCH]>,
    next: usize,
    count: usize,
    /// The ring of each member, by its index. Each is claimed from the member table at its first
    /// CQE.
    readers: Vec<Option<Reader>>,
    solicited_only: bool,
    /// The descriptor's registration with the runtime that last waited on it.
    #[cfg(feature = "tokio")]
    reactor: Option<(tokio::runtime::Id, tokio::io::unix::AsyncFd<Arc<CqInner>>)>,
}

/// The options of a [`CompletionQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CompletionQueueBuilder {
    device: Device,
    depth: Option<u32>,
    vector: u32,
    solicited_only: bool,
}

impl CompletionQueueBuilder {
    /// The initial number of CQEs, 256 by default. On a device that cannot resize a CQ, it must
    /// cover the depths of all the queues that will use the CQ.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = Some(depth);
        self
    }

    /// The completion vector, which selects the interrupt that wakes a waiting thread. The default
    /// is 0.
    pub fn vector(mut self, vector: u32) -> Self {
        self.vector = vector;
        self
    }

    /// Makes a wait wake up only for a [solicited](crate::Request::solicited) message or a failure.
    pub fn solicited_only(mut self) -> Self {
        self.solicited_only = true;
        self
    }

    /// Creates the CQ.
    pub fn build(&self) -> Result<CompletionQueue> {
        let (context, most) = (
            self.device.context(),
            self.device.limits().completion_queue_depth,
        );
        let depth = self.depth.unwrap_or(most.min(256));
        Error::check_positive("depth", depth, most)?;
        Error::check(
            "vector",
            self.vector,
            context.completion_vectors().saturating_sub(1),
        )?;
        Ok(CompletionQueue {
            inner: CqInner::new(&self.device, depth, self.vector)?,
            poll: context.operations().poll_cq.expect("every provider polls"),
            cqes: Box::new(Zero::ZERO),
            next: 0,
            count: 0,
            readers: Vec::new(),
            solicited_only: self.solicited_only,
            #[cfg(feature = "tokio")]
            reactor: None,
        })
    }
}

impl CompletionQueue {
    /// Returns a builder, for a CQ with options. [`Device::completion_queue`] uses the defaults.
    pub fn builder(device: &Device) -> CompletionQueueBuilder {
        CompletionQueueBuilder {
            device: device.clone(),
            depth: None,
            vector: 0,
            solicited_only: false,
        }
    }

    /// The identifier that [events](crate::Event) use for this CQ.
    pub fn id(&self) -> ObjectId {
        self.inner.id
    }

    /// Returns the next completion, if there is one.
    ///
    /// A request that failed is a completion too: see [`Completion::into_result`].
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if self.next == self.count && !self.inner.has_cleanup() {
            self.fetch()?;
            if self.count == 0 {
                return Ok(None);
            }
        }
        match self.take_receive_fast_path() {
            Some((work, qp, wc)) => Ok(Some(Completion::of_receive(work, qp, wc, None))),
            None => self.poll_slow_path(),
        }
    }

    /// The fast path, for a successful receive that is the oldest of a connected QP.
    #[inline(always)]
    fn take_receive_fast_path(&mut self) -> Option<(Work, ObjectId, &ibv_wc)> {
        let wc = &self.cqes[self.next % BATCH];
        let WrId::Qp { member, sequence } = WrId::from_c(wc.wr_id) else {
            return None;
        };
        if self.next == self.count || wc.status != 0 || wc.opcode != IBV_WC_RECV {
            return None;
        }
        let reader = self.readers.get_mut(member as usize)?.as_mut()?;
        let (head, in_flight) = reader.span();
        if head != sequence || in_flight == 0 || reader.ring().headers.get().is_some() {
            return None;
        }
        self.next += 1;
        let queue_pair = reader.ring().queue_pair;
        // SAFETY: the ring is not empty, and this CQE is that of its oldest WQE.
        Some((unsafe { reader.pop(|_, _, _| ()) }.0, queue_pair, wc))
    }

    fn poll_slow_path(&mut self) -> Result<Option<Completion>> {
        loop {
            if self.next == self.count {
                if self.inner.has_cleanup() {
                    if let Some(completion) = self.fetch_or_clean_up()? {
                        return Ok(Some(completion));
                    }
                } else {
                    self.fetch()?;
                }
                if self.next == self.count {
                    return Ok(None);
                }
            }
            if let Some(completion) = self.process_cqe() {
                return Ok(Some(completion));
            }
        }
    }

    pub(super) fn notify_for_all_completions(&mut self) {
        self.solicited_only = false;
    }

    pub(super) fn inner(&self) -> &Arc<CqInner> {
        &self.inner
    }

    #[inline(always)]
    fn fetch(&mut self) -> Result<()> {
        // SAFETY: the CQ is live, and `cqes` has `BATCH` entries.
        let count =
            unsafe { (self.poll)(self.inner.as_ptr(), BATCH as c_int, self.cqes.as_mut_ptr()) };
        if count < 0 {
            return check_status("ibv_poll_cq", count);
        }
        (self.next, self.count) = (0, count as usize);
        Ok(())
    }

    /// Retires the oldest work of the next CQE's queue, and returns a completion if the program
    /// should get one. A CQE also completes the unsignaled WQEs before its own, so it is consumed
    /// only when its own work is retired.
    #[inline]
    fn process_cqe(&mut self) -> Option<Completion> {
        let wc = &self.cqes[self.next % BATCH];
        let WrId::Qp { member, sequence } = WrId::from_c(wc.wr_id) else {
            self.next += 1;
            return self.inner.complete_srq_receive(wc);
        };
        let reader = match self.readers.get_mut(member as usize) {
            Some(Some(reader)) => reader,
            _ => {
                self.next += usize::from(!self.claim_reader(member));
                return None;
            }
        };
        let (head, in_flight) = reader.span();
        let before = sequence.wrapping_sub(head);
        if before >= in_flight {
            self.next += 1;
            return None;
        }
        let was_full = in_flight == reader.ring().depth;
        // SAFETY: the ring has `before` slots ahead of the CQE's WQE, and WQEs complete in order.
        if !was_full && unsafe { reader.skip_unreported(before) } {
            return None;
        }
        self.next += usize::from(before == 0);
        // SAFETY: the ring is not empty, and its oldest WQE is the CQE's own or precedes it.
        unsafe { complete_oldest(reader, (before == 0).then_some(wc), 0, was_full) }
    }

    /// Moves a member's ring from the member table to `readers`. Returns whether `readers` has it.
    #[cold]
    fn claim_reader(&mut self, member: u32) -> bool {
        if let Some(reader) = self.inner.take_reader(member) {
            let len = self.readers.len().max(member as usize + 1);
            self.readers.resize_with(len, || None);
            self.readers[member as usize] = Some(reader);
        }
        matches!(self.readers.get(member as usize), Some(Some(_)))
    }

    /// Polls the device, and cleans up after dropped QPs if the CQ is empty. Each cleanup is chosen
    /// before the poll, so an empty poll proves that its QP has no CQEs left. The work that a
    /// destroyed QP had in flight is returned as flushed, one completion for each call.
    #[cold]
    fn fetch_or_clean_up(&mut self) -> Result<Option<Completion>> {
        loop {
            let cleanup = self.inner.next_cleanup();
            self.fetch()?;
            match cleanup.filter(|_| self.count == 0) {
                None => return Ok(None),
                Some(Cleanup::DestroyQp(index)) => self.inner.destroy_qp(index),
                Some(Cleanup::RemoveMember(member)) => {
                    if self.claim_reader(member) {
                        let slot = &mut self.readers[member as usize];
                        if let Some(reader) = slot.as_mut().filter(|reader| reader.span().1 > 0) {
                            // SAFETY: the ring is not empty, and its QP has been destroyed.
                            return Ok(unsafe { complete_oldest(reader, None, FLUSHED, true) });
                        }
                        *slot = None;
                    }
                    self.inner.remove_destroyed();
                }
            }
        }
    }
}

/// Retires a queue's oldest work with the CQE `wc`. Without a CQE, a request gets `status`, and a
/// receive is flushed. A successful unsignaled request yields no completion, unless `always_report`
/// is set.
///
/// # Safety
/// The ring must not be empty, and the device must have finished with its oldest WQE.
#[inline]
unsafe fn complete_oldest(
    reader: &mut Reader,
    wc: Option<&ibv_wc>,
    status: u32,
    always_report: bool,
) -> Option<Completion> {
    let status = wc.map_or(status, |wc| wc.status);
    let (mut header, mut detail) = (None, Detail::None);
    // SAFETY: the caller guarantees that the device has finished with the WQE, and so with its
    // scratch memory.
    let (work, ()) = unsafe {
        reader.pop(|ring, slot, work| match work.operation {
            Operation::Receive => header = ring.headers.get().map(|headers| headers.read(slot)),
            Operation::FetchAdd | Operation::CompareSwap if status == 0 => {
                let result = ring.results.get().map(|results| results.read(slot));
                detail = Detail::Previous(u64::from_ne_bytes(result.unwrap_or_default()));
            }
            _ => {}
        })
    };
    let queue_pair = reader.ring().queue_pair;
    match (work.operation, wc) {
        (Operation::Receive, Some(wc)) => {
            Some(Completion::of_receive(work, queue_pair, wc, header))
        }
        (Operation::Receive, None) => {
            let flushed = ibv_wc {
                status: FLUSHED,
                ..Zero::ZERO
            };
            Some(Completion::of_receive(work, queue_pair, &flushed, None))
        }
        _ if work.wants_completion || status != 0 || always_report => {
            if status != 0 {
                fail_unreliable(reader.ring());
            }
            Some(Completion::of_request(work, queue_pair, status, detail))
        }
        _ => None,
    }
}

/// A failed send moves a UC or UD QP to SQE, where its receives are not flushed. This moves it on
/// to ERR.
#[cold]
fn fail_unreliable(sends: &Ring) {
    let qp = std::mem::take(&mut *lock(&sends.unreliable));
    let _ = qp.upgrade().map(|qp| qp.fail());
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.inner.stop_srq_users();
        // An SRQ frees a slot only when its CQE is polled, so the remaining CQEs are polled here.
        for _ in 0..self.inner.most_srq_cqes() {
            if !matches!(self.poll(), Ok(Some(_))) {
                break;
            }
        }
        self.inner.close();
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("id", &self.id())
            .finish_non_exhaustive()
    }
}
