//! Receive queues as responders see them, and the ring of a QP's own.
//!
//! A WQE stays in its ring until it has completed. The QP's [lock](super::qp_lock) says which one the
//! next message fills.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::qp_lock::QpLock;
use super::{ProcessView, pack, unpack};
use softverbs_model::{CompletionError, DeliveryError, Key, MAX_SGE, Sge};
use softverbs_os::arena::{LineIndex, prefetch};

/// How far ahead a responder fetches entries. The ring has as many to spare.
const AHEAD: u32 = 8;

/// A QP's own receive queue, or an SRQ.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct SharedReceives {
    /// The line of the ring, or of an SRQ's [`SrqState`](super::srq::SrqState).
    pub ring: AtomicU32,
    /// The number of entries of a QP's own ring.
    pub entries: AtomicU32,
    pub sges: AtomicU32,
    /// The index of an SRQ plus one, or 0 for a QP's own queue.
    pub srq: AtomicU32,
    /// For `softverbs ps`: the queue's depth, and the line of the count of WQEs that polling has freed.
    pub depth: AtomicU32,
    pub retired: AtomicU32,
}

/// The shape of a [`ReceiveRing`].
#[derive(Clone, Copy, Debug)]
pub struct RingShape {
    /// A power of two.
    pub entries: u32,
    pub sges: u32,
}

impl RingShape {
    pub fn new(depth: u32, sges: u32) -> Self {
        Self {
            entries: (depth + AHEAD).next_power_of_two(),
            sges,
        }
    }

    #[inline(always)]
    fn stride(self) -> usize {
        2 + 2 * self.sges as usize
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        self.entries as usize * self.stride()
    }

    #[inline(always)]
    pub fn over(self, words: &[AtomicU64]) -> ReceiveRing<'_> {
        ReceiveRing {
            words,
            mask: self.entries as usize - 1,
            stride: self.stride(),
        }
    }

    /// The ring at `line`, if this is a shape that one can have.
    #[inline(always)]
    pub(super) fn at<'a>(
        self,
        view: &ProcessView<'a>,
        line: LineIndex,
    ) -> Result<ReceiveRing<'a>, DeliveryError> {
        if self.entries == 0 || self.sges as usize > MAX_SGE {
            return Err(CompletionError::Damaged.into());
        }
        Ok(self.over(view.slice(line, self.words())?))
    }
}

/// The entries of a queue. Each is a word that says whether it is posted, the request's id, and the
/// list. That word is written last.
#[derive(Clone, Copy)]
pub struct ReceiveRing<'a> {
    words: &'a [AtomicU64],
    mask: usize,
    stride: usize,
}

impl<'a> ReceiveRing<'a> {
    #[inline(always)]
    pub(super) fn entry(&self, position: u32) -> &'a [AtomicU64] {
        &self.words[(position as usize & self.mask) * self.stride..][..self.stride]
    }

    /// Writes all but the first word of an entry, and returns that.
    #[inline(always)]
    pub(super) fn fill(&self, position: u32, id: u64, list: &[Sge]) -> &'a AtomicU64 {
        let entry = self.entry(position);
        entry[1].store(id, Relaxed);
        for ([address, rest], sge) in entry[2..].as_chunks().0.iter().zip(list) {
            address.store(sge.addr, Relaxed);
            rest.store(pack(sge.length, sge.lkey.0), Relaxed);
        }
        &entry[0]
    }

    /// Posts to a QP's own queue.
    #[inline(always)]
    pub fn post(&self, position: u32, id: u64, list: &[Sge]) {
        let tag = pack(list.len() as u32, QpLock::after(position));
        self.fill(position, id, list).store(tag | POSTED, Release);
    }

    /// The WQE at `position` of a QP's own queue, if it has been posted.
    #[inline(always)]
    pub fn posted(&self, position: u32) -> Option<ReceiveWqe<'a>> {
        let entry = self.entry(position);
        let (sges, next) = unpack(entry[0].load(Acquire) ^ POSTED);
        let ahead = (position.wrapping_add(AHEAD) as usize & self.mask) * self.stride;
        prefetch(self.words.as_ptr().wrapping_add(ahead));
        ReceiveWqe::new(entry, sges).filter(|_| next == QpLock::after(position))
    }

    /// How many are posted from `head` on.
    pub(super) fn available(&self, head: u32) -> u32 {
        let (mut least, mut most) = (0, self.mask as u32);
        while least < most {
            let middle = least.midpoint(most);
            match self.posted(head.wrapping_add(middle)) {
                Some(_) => least = middle + 1,
                None => most = middle,
            }
        }
        least
    }
}

/// The bit that tells a posted entry from the zeros of a new ring.
const POSTED: u64 = 1 << 63;

impl SharedReceives {
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.srq.load(Relaxed) != 0
    }

    /// The ring of a QP's own queue.
    #[inline(always)]
    pub fn own_ring<'a>(&self, view: &ProcessView<'a>) -> Result<ReceiveRing<'a>, DeliveryError> {
        let shape = RingShape {
            entries: self.entries.load(Relaxed),
            sges: self.sges.load(Relaxed),
        };
        shape.at(view, self.ring.load(Relaxed))
    }

    /// How many receives wait for a QP whose lock is `lock`. This is only a hint.
    pub fn available(&self, view: &ProcessView<'_>, lock: QpLock) -> u32 {
        match self.is_shared() {
            true => self.as_srq(view).map_or(0, |srq| srq.remaining()),
            false => self
                .own_ring(view)
                .map_or(0, |ring| ring.available(lock.receive())),
        }
    }
}

/// A receive WQE in its ring.
#[derive(Clone, Copy)]
pub struct ReceiveWqe<'a> {
    id: &'a AtomicU64,
    list: &'a [[AtomicU64; 2]],
}

impl<'a> ReceiveWqe<'a> {
    #[inline(always)]
    pub(super) fn new(entry: &'a [AtomicU64], sges: u32) -> Option<Self> {
        let ([_, id], list) = entry.split_first_chunk()?;
        Some(Self {
            id,
            list: list.as_chunks().0.get(..sges as usize)?,
        })
    }

    #[inline(always)]
    pub fn id(self) -> u64 {
        self.id.load(Relaxed)
    }

    #[inline(always)]
    pub fn list(self) -> impl Iterator<Item = Sge> + Clone + use<'a> {
        self.list.iter().map(|[address, rest]| {
            let (length, lkey) = unpack(rest.load(Relaxed));
            Sge {
                addr: address.load(Relaxed),
                length,
                lkey: Key(lkey),
            }
        })
    }

    /// How many bytes its buffer has room for.
    #[inline]
    pub fn room(self) -> u64 {
        self.list().map(|sge| u64::from(sge.length)).sum()
    }
}
