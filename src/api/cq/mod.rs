//! Completion queues: polling, and matching each entry with the work that it ends.

mod bell;
mod roster;
mod wait;

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

pub use roster::{Core, Seat};

use self::roster::Chore;
use super::completion::{Detail, FLUSHED};
use super::sys::done;
use super::work::{Reader, Ring, Ticket, Work};
use super::{Completion, Device, Error, ObjectId, Operation, Result};
use softverbs_abi::*;
use softverbs_os::lock;

/// How many entries one call asks the device for.
const BATCH: usize = 16;

/// Where requests and receives end, and their buffers come back.
///
/// Any number of queue pairs may share one. It grows to hold all that they can have in flight, so
/// it cannot overrun. One thread takes completions from it, while others may post. Dropping it
/// fails those of its queue pairs that would go on using up a
/// [`SharedReceiveQueue`](crate::SharedReceiveQueue).
///
/// | to get the next completion | call |
/// |---|---|
/// | if there is one | [`poll`](Self::poll) |
/// | as soon as can be, with a core to spare | [`spin`](Self::spin) |
/// | asleep | [`wait`](Self::wait), or [`wait_any`](Self::wait_any) for several queues |
/// | in a task, with the feature `tokio` | `wait_async` |
/// | in an event loop of your own | [`poll_or_arm`](Self::poll_or_arm) |
pub struct CompletionQueue {
    core: Arc<Core>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    /// Those from `next` to `count` have come from the device, and are not yet used up.
    entries: Box<[ibv_wc; BATCH]>,
    next: usize,
    count: usize,
    /// By seat. Each is fetched from the roster at its first completion.
    readers: Vec<Option<Reader>>,
    solicited_only: bool,
    #[cfg(feature = "tokio")]
    reactor: Option<tokio::io::unix::AsyncFd<Arc<Core>>>,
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
    /// The entries that it has at first, 256 by default. On a device that cannot resize a
    /// completion queue, they must be as many as the depths of all its queues together.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = Some(depth);
        self
    }

    /// The interrupt that wakes a waiting thread, 0 by default.
    pub fn vector(mut self, vector: u32) -> Self {
        self.vector = vector;
        self
    }

    /// Lets a wait sleep on until a [solicited](crate::Request::solicited) message or a failure
    /// comes.
    pub fn solicited_only(mut self) -> Self {
        self.solicited_only = true;
        self
    }

    /// Makes it.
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
            core: Core::new(&self.device, depth, self.vector)?,
            poll: context.operations().poll_cq.expect("every provider polls"),
            entries: Box::new(Zero::ZERO),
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
    /// Begins one with options. [`Device::completion_queue`] makes one without.
    pub fn builder(device: &Device) -> CompletionQueueBuilder {
        CompletionQueueBuilder {
            device: device.clone(),
            depth: None,
            vector: 0,
            solicited_only: false,
        }
    }

    /// What an [`Event`](crate::Event) names it by.
    pub fn id(&self) -> ObjectId {
        self.core.id
    }

    /// The next completion, if there is one.
    ///
    /// A request that failed is a completion too: see [`Completion::into_result`].
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if self.next == self.count && !self.core.has_chores() {
            self.fetch()?;
            if self.count == 0 {
                return Ok(None);
            }
        }
        match self.take_plain_receive() {
            Some((work, qp, wc)) => Ok(Some(Completion::of_receive(work, qp, wc, None))),
            None => self.poll_any(),
        }
    }

    /// The short way for what latency depends on: a message in a connected QP's oldest receive.
    #[inline(always)]
    fn take_plain_receive(&mut self) -> Option<(Work, ObjectId, &ibv_wc)> {
        let wc = &self.entries[self.next % BATCH];
        let Ticket::Own { seat, sequence } = Ticket::from_c(wc.wr_id) else {
            return None;
        };
        if self.next == self.count || wc.status != 0 || wc.opcode != IBV_WC_RECV {
            return None;
        }
        let reader = self.readers.get_mut(seat as usize)?.as_mut()?;
        let (head, in_flight) = reader.span();
        if head != sequence || in_flight == 0 || reader.ring().headers.get().is_some() {
            return None;
        }
        self.next += 1;
        let queue_pair = reader.ring().queue_pair;
        // SAFETY: it is there, and this is its completion.
        Some((unsafe { reader.pop(|_, _, _| ()) }.0, queue_pair, wc))
    }

    fn poll_any(&mut self) -> Result<Option<Completion>> {
        loop {
            if self.next == self.count {
                if self.core.has_chores() {
                    if let Some(completion) = self.fetch_or_tidy()? {
                        return Ok(Some(completion));
                    }
                } else {
                    self.fetch()?;
                }
                if self.next == self.count {
                    return Ok(None);
                }
            }
            if let Some(completion) = self.step() {
                return Ok(Some(completion));
            }
        }
    }

    pub(super) fn core(&self) -> &Arc<Core> {
        &self.core
    }

    #[inline(always)]
    fn fetch(&mut self) -> Result<()> {
        // SAFETY: the CQ is live, and there is room for so many.
        let count = unsafe {
            (self.poll)(
                self.core.as_ptr(),
                BATCH as c_int,
                self.entries.as_mut_ptr(),
            )
        };
        if count < 0 {
            return done("ibv_poll_cq", count);
        }
        (self.next, self.count) = (0, count as usize);
        Ok(())
    }

    /// Ends one piece of work on account of the next entry, and gives its completion if the program
    /// is to have one. The entry is used up when its own work has ended, after all that came before.
    #[inline]
    fn step(&mut self) -> Option<Completion> {
        let wc = &self.entries[self.next % BATCH];
        let Ticket::Own { seat, sequence } = Ticket::from_c(wc.wr_id) else {
            self.next += 1;
            return self.core.end_shared_receive(wc);
        };
        let reader = match self.readers.get_mut(seat as usize) {
            Some(Some(reader)) => reader,
            _ => {
                self.next += usize::from(!self.adopt(seat));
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
        // SAFETY: so many are there, before the one that has completed.
        if !was_full && unsafe { reader.skip_silent(before) } {
            return None;
        }
        self.next += usize::from(before == 0);
        // SAFETY: it is there, and a queue's work completes in order.
        unsafe { end_oldest(reader, (before == 0).then_some(wc), 0, was_full) }
    }

    /// Fetches the reader of a seat, and says whether there is one.
    #[cold]
    fn adopt(&mut self, seat: u32) -> bool {
        if let Some(reader) = self.core.take_reader(seat) {
            let len = self.readers.len().max(seat as usize + 1);
            self.readers.resize_with(len, || None);
            self.readers[seat as usize] = Some(reader);
        }
        matches!(self.readers.get(seat as usize), Some(Some(_)))
    }

    /// Does the chores that were due before a fetch that finds nothing, and so can have no entries
    /// left. Gives the work that a destroyed QP had in flight, a piece at a time.
    #[cold]
    fn fetch_or_tidy(&mut self) -> Result<Option<Completion>> {
        loop {
            let chore = self.core.next_chore();
            self.fetch()?;
            match chore.filter(|_| self.count == 0) {
                None => return Ok(None),
                Some(Chore::Release(index)) => self.core.release(index),
                Some(Chore::Vacate(seat)) => {
                    if self.adopt(seat) {
                        let place = &mut self.readers[seat as usize];
                        if let Some(reader) = place.as_mut().filter(|reader| reader.span().1 > 0) {
                            // SAFETY: it is there, and its QP has been destroyed.
                            return Ok(unsafe { end_oldest(reader, None, FLUSHED, true) });
                        }
                        *place = None;
                    }
                    self.core.vacate();
                }
            }
        }
    }
}

/// Ends a queue's oldest work, as its entry says. Without one, a request ends with `status`, and a
/// receive is flushed. Gives nothing if there is nothing to tell, unless it `must` be told.
///
/// # Safety
/// There is such work, and the device is done with it.
#[inline]
unsafe fn end_oldest(
    reader: &mut Reader,
    wc: Option<&ibv_wc>,
    status: u32,
    must: bool,
) -> Option<Completion> {
    let status = wc.map_or(status, |wc| wc.status);
    let (mut header, mut detail) = (None, Detail::None);
    // SAFETY: the caller's promise, which also covers the scratch of that place.
    let (work, ()) = unsafe {
        reader.pop(|ring, place, work| match work.operation {
            Operation::Receive => header = ring.headers.get().map(|headers| headers.read(place)),
            Operation::FetchAdd | Operation::CompareSwap if status == 0 => {
                let result = ring.results.get().map(|results| results.read(place));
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
        _ if work.is_awaited || status != 0 || must => {
            if status != 0 {
                fail_unreliable(reader.ring());
            }
            Some(Completion::of_request(work, queue_pair, status, detail))
        }
        _ => None,
    }
}

/// A failed request takes a UC or UD QP to SQE, where its receives would never be flushed.
#[cold]
fn fail_unreliable(sends: &Ring) {
    let qp = std::mem::take(&mut *lock(&sends.unreliable));
    let _ = qp.upgrade().map(|qp| qp.fail());
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.core.stop_sharers();
        // An SRQ would miss the receives that have ended here.
        for _ in 0..self.core.shared_receives() {
            if !matches!(self.poll(), Ok(Some(_))) {
                break;
            }
        }
        self.core.close();
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("id", &self.id())
            .finish_non_exhaustive()
    }
}
