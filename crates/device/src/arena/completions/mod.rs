//! The ring in which responders publish receive CQEs, without a lock.
//!
//! A responder writes its CQE in its DMA slot, and commits it by putting that slot in the producer's
//! word. Whoever then needs the entry copies it to the ring: the responder, the next one, or the
//! owner. Each word of an entry is stored by compare-and-swap, with its position beside it, so a thread
//! that was stopped in that copy changes nothing when it goes on.
//!
//! A CQ that grows gets a larger ring. The smaller ones stay, since such a thread may still look there.

mod arming;
mod cqe;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use softverbs_model::{Completion, CompletionError, DeliveryError};
use softverbs_os::arena::{CachePadded, LineIndex};
use softverbs_os::clock;
use zerocopy::FromBytes;

use super::owner::Doorbell;
use super::{ProcessView, pack, unpack};

pub use self::arming::Arm;
pub use self::cqe::{PendingCqe, SharedCqe};

/// How often a responder tries to commit a CQE. Each failure is another responder's success, so this many
/// mean that the arena is damaged.
const ATTEMPTS: usize = 1 << 16;

/// A completion queue as responders see it.
#[derive(FromBytes)]
#[repr(C)]
pub struct SharedCq {
    pub setup: CachePadded<CqSetup>,
    /// An [`arming::Arming`].
    arm: CachePadded<AtomicU64>,
    /// A [`Producer`].
    producer: CachePadded<AtomicU64>,
    /// The ring's head, and above it the number of CQEs in the owner's private queue.
    consumer: CachePadded<AtomicU64>,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct CqSetup {
    /// The address of its completion channel's socket, or 0.
    pub event_socket_id: AtomicU64,
    /// The CQ's depth, which counts the CQEs in the owner's private queue too.
    pub depth: AtomicU32,
    /// The CQ's index in the owner's table, which is also the token that its events send to the channel.
    pub index: AtomicU32,
    pub ignores_overrun: AtomicU8,
    pub has_timestamps: AtomicU8,
    has_overrun: AtomicU8,
    /// The lines of the rings, by the logarithm of their size.
    rings: [AtomicU32; 24],
}

/// How many CQEs have been committed, the DMA slot of the last, the ring's size, and a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Producer(u64);

impl Producer {
    const SLOT: u64 = 0x7ff << 32;
    const ORDER: u64 = 0x1f << 43;
    const VERSION: u64 = 1 << 48;

    #[inline(always)]
    fn tail(self) -> u32 {
        self.0 as u32
    }

    /// The DMA slot that holds the last CQE, or `None` if that is known to be in the ring.
    fn slot(self) -> Option<usize> {
        (((self.0 & Self::SLOT) >> 32) as usize).checked_sub(1)
    }

    fn order(self) -> u32 {
        ((self.0 & Self::ORDER) >> 43) as u32
    }

    fn committed(self, slot: usize) -> Self {
        let rest = self.0 & !(Self::SLOT | u64::from(u32::MAX));
        Self(rest | pack(self.tail().wrapping_add(1), slot as u32 + 1))
    }

    /// A word with a new version, so that the compare-and-swap of a responder that has read the old one
    /// fails.
    fn settled(self, order: u32) -> Self {
        Self(
            (self.0 & !(Self::SLOT | Self::ORDER) | u64::from(order) << 43)
                .wrapping_add(Self::VERSION),
        )
    }
}

impl SharedCq {
    #[inline(always)]
    fn producer(&self) -> Producer {
        Producer(self.producer.load(SeqCst))
    }

    fn entry<'a>(
        &self,
        view: &ProcessView<'a>,
        order: u32,
        position: u32,
    ) -> Result<&'a SharedCqe, DeliveryError> {
        let line = self
            .setup
            .rings
            .get(order as usize)
            .ok_or(CompletionError::Damaged)?;
        let ring: &[SharedCqe] = view.slice(line.load(Relaxed), 1 << order)?;
        Ok(&ring[position as usize & (ring.len() - 1)])
    }

    /// Sends later CQEs to a new ring of `entries`, a power of two above those of the last. Gives the
    /// position of the first. All before it are then in the last ring.
    pub fn add_ring(&self, view: &ProcessView<'_>, line: LineIndex, entries: u32) -> u32 {
        self.setup.rings[entries.ilog2() as usize].store(line, Relaxed);
        loop {
            if let Some(tail) = self.try_settle(view, Some(entries.ilog2())) {
                return tail;
            }
        }
    }

    /// Makes the last CQE visible, and keeps revoked responders from committing one.
    pub(super) fn settle(&self, view: &ProcessView<'_>) {
        // If the word has changed, a revoked responder's commit fails too. But the change may be that very
        // commit.
        if self.try_settle(view, None).is_none() {
            let _ = self.finish(view, self.producer());
        }
    }

    fn try_settle(&self, view: &ProcessView<'_>, order: Option<u32>) -> Option<u32> {
        let found = self.producer();
        // A damaged ring has nothing to make visible.
        let _ = self.finish(view, found);
        let settled = found.settled(order.unwrap_or(found.order()));
        self.producer
            .compare_exchange(found.0, settled.0, SeqCst, Relaxed)
            .ok()?;
        Some(found.tail())
    }

    /// Copies the last CQE of `producer` to the ring, unless that has been done.
    #[inline]
    fn finish(&self, view: &ProcessView<'_>, producer: Producer) -> Result<(), DeliveryError> {
        if let Some(slot) = producer.slot() {
            let position = producer.tail().wrapping_sub(1);
            let entry = self.entry(view, producer.order(), position)?;
            entry.copy_from(&view.dma_slot_at(slot).cqe, position, || {
                self.producer() == producer
            });
        }
        Ok(())
    }

    /// Adds a receive's CQE, for the queue that the owner knows as `member`. The caller has a DMA slot.
    #[inline]
    pub(super) fn publish(
        &self,
        view: &ProcessView<'_>,
        member: u32,
        completion: &Completion,
    ) -> Result<(), DeliveryError> {
        let ticket = view.ticket.expect("a responder has a DMA slot");
        let pending = &view.dma_slot_at(ticket.index()).cqe;
        let timestamp = if self.setup.has_timestamps.load(Relaxed) == 0 {
            0
        } else {
            clock()
        };
        let words = pending.set(
            ticket,
            member,
            &Completion {
                timestamp,
                ..*completion
            },
        );
        for _ in 0..ATTEMPTS {
            let found = self.producer();
            self.finish(view, found)?;
            let entry = self.entry(view, found.order(), found.tail())?;
            let has_room = self.has_room(found.tail());
            // Whoever revokes this thread changes the word afterwards.
            view.is_permitted()
                .then_some(())
                .ok_or(DeliveryError::Busy)?;
            if !has_room {
                if self.producer() == found {
                    return Err(self.refuse(view));
                }
                continue;
            }
            let (before, committed) = (entry.load(), found.committed(ticket.index()));
            if self
                .producer
                .compare_exchange(found.0, committed.0, SeqCst, Relaxed)
                .is_ok()
            {
                pending.set_published(ticket);
                entry.replace(before, words, found.tail());
                return Ok(());
            }
        }
        Err(DeliveryError::Busy)
    }

    fn has_room(&self, tail: u32) -> bool {
        let (head, kept) = unpack(self.consumer.load(Acquire));
        let counts_kept = self.setup.ignores_overrun.load(Relaxed) == 0;
        let held = tail
            .wrapping_sub(head)
            .saturating_add(kept * u32::from(counts_kept));
        held < self.setup.depth.load(Acquire) && !self.has_overrun()
    }

    /// Handles a CQE for which there is no room.
    #[cold]
    fn refuse(&self, view: &ProcessView<'_>) -> DeliveryError {
        if self.setup.ignores_overrun.load(Relaxed) == 0 {
            self.overrun(view);
            return CompletionError::CqOverrun.into();
        }
        // The owner makes room, by dropping the oldest.
        view.ring(Doorbell::Cq(self.setup.index.load(Relaxed)));
        DeliveryError::Busy
    }

    /// Whether the owner has anything to take, privately kept or in the ring.
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        let (head, kept) = unpack(self.consumer.load(Acquire));
        kept != 0 || self.arrivals(head) != 0
    }

    /// Whether the ring has an entry. Without the owner's lock, this is only a hint.
    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        self.arrivals(unpack(self.consumer.load(Relaxed)).0) != 0
    }

    /// How many entries the ring has from `head` on.
    #[inline(always)]
    pub fn arrivals(&self, head: u32) -> u32 {
        Producer(self.producer.load(Acquire))
            .tail()
            .wrapping_sub(head)
    }

    /// How many completions it holds, and how many it can. From outside, this is only a hint.
    pub fn fill(&self) -> (u32, u32) {
        let (head, kept) = unpack(self.consumer.load(Acquire));
        let depth = self.setup.depth.load(Relaxed);
        (kept.saturating_add(self.arrivals(head)).min(depth), depth)
    }

    /// Reads the committed CQE at `position` of `ring`, with its work queue's number. Only the owner does
    /// this.
    #[inline]
    pub fn read(
        &self,
        view: &ProcessView<'_>,
        ring: &[SharedCqe],
        position: u32,
    ) -> Option<(u32, Completion)> {
        let entry = &ring[position as usize & (ring.len() - 1)];
        entry.read(position).or_else(|| {
            self.finish(view, self.producer()).ok()?;
            fence(Acquire);
            entry.read(position)
        })
    }

    /// Tells responders how far the owner has read, and how many completions it keeps privately.
    #[inline(always)]
    pub fn set_consumed(&self, head: u32, kept: u32) {
        self.consumer.store(pack(head, kept), Release);
    }

    #[inline]
    pub fn has_overrun(&self) -> bool {
        self.setup.has_overrun.load(Relaxed) != 0
    }

    #[cold]
    pub fn overrun(&self, view: &ProcessView<'_>) {
        if self.setup.has_overrun.swap(1, Release) == 0 {
            view.ring(Doorbell::Cq(self.setup.index.load(Relaxed)));
        }
    }
}
