//! The pins by which a deregistration waits for those who use a key.
//!
//! A user pins the key, then looks it up. The owner withdraws the key, then looks at the pins. Both are
//! sequentially consistent, so one of them sees the other. A responder pins in its [DMA slot](super::dma),
//! and the owner's other threads in the cells here. A busy queue has a [`QueuePin`], which pins with a
//! plain store; the deregistration then calls `membarrier`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::dma::{DmaSlots, DmaUse};
use super::primitives::fence;
use super::{Header, ProcessView};
use softverbs_model::DeliveryError;
use softverbs_os::arena::{Arena, ArenaRef, CachePadded};
use softverbs_os::identity::ProcessTag;

/// The id that pins every key.
pub const ALL_KEYS: u32 = u32::MAX;

const CELLS: usize = 64;

#[derive(FromBytes)]
#[repr(C)]
pub struct Pins {
    cells: [CachePadded<PinCell>; CELLS],
    queue_cells: [CachePadded<PinCell>; u32::BITS as usize],
    /// A bit for each of `queue_cells` that is taken.
    queue_cells_taken: CachePadded<AtomicU32>,
    pub dma: DmaSlots,
}

impl<'a> ProcessView<'a> {
    /// Returns, for each cell, an attempt to pin all keys in it. Whoever holds them all, and a [`Pause`],
    /// has every region to itself once it has invalidated the MR caches and seen the other uses end.
    pub fn every_pin(
        self,
    ) -> impl Iterator<Item = impl FnMut() -> Result<Pin<'a>, Option<ProcessTag>>> {
        (self.header().pins.cells.iter()).map(|cell| || cell.claim(ALL_KEYS).ok_or(None))
    }

    /// Keeps responders from pinning any key.
    pub fn pause_responders(self) -> Pause<'a> {
        let slots = &self.header().pins.dma;
        slots.is_paused.store(1, SeqCst);
        Pause(slots)
    }

    /// Announces that this thread is using the key `id`.
    #[inline(always)]
    pub fn pin(&self, id: u32) -> Result<Pin<'a>, DeliveryError> {
        let pins = &self.header().pins;
        let pin = match self.dma_slot() {
            Some(slot) => {
                slot.key.store(id, SeqCst);
                Some(Pin {
                    key: &slot.key,
                    turns: None,
                })
                .filter(|_| pins.dma.is_paused.load(SeqCst) == 0)
            }
            None => pins.cells[usual_cell()]
                .claim(id)
                .or_else(|| pins.claim_another(id)),
        };
        pin.ok_or(DeliveryError::Busy)
    }
}

/// Lets responders go on when it is dropped.
pub struct Pause<'a>(&'a DmaSlots);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.is_paused.store(0, Release);
    }
}

#[inline(always)]
fn usual_cell() -> usize {
    thread_number() * 7 % CELLS
}

/// The cell in which one of the owner's threads usually pins, looked up once.
pub struct ThreadPin(ArenaRef<PinCell>);

impl ThreadPin {
    pub fn new(arena: &Arc<Arena>) -> Self {
        Self(ArenaRef::new(arena, |arena| {
            &*arena.header::<Header>().pins.cells[usual_cell()]
        }))
    }

    /// As [`ProcessView::pin`], unless another thread has the cell.
    #[inline(always)]
    pub fn pin(&self, id: u32) -> Option<Pin<'_>> {
        self.0.claim(id)
    }
}

/// A cell that one queue of the arena's owner has to itself.
pub struct QueuePin {
    cell: ArenaRef<PinCell>,
    number: u32,
}

impl QueuePin {
    /// Takes a cell of this process's arena, if one is free.
    #[cold]
    pub fn new(arena: &Arc<Arena>) -> Option<Self> {
        fence::is_available().then_some(())?;
        let take = |taken: u32| Some(taken | 1_u32.checked_shl(taken.trailing_ones())?);
        let before = arena
            .header::<Header>()
            .pins
            .queue_cells_taken
            .fetch_update(SeqCst, Relaxed, take);
        let number = before.ok()?.trailing_ones();
        Some(Self {
            cell: ArenaRef::new(arena, |arena| {
                &*arena.header::<Header>().pins.queue_cells[number as usize]
            }),
            number,
        })
    }

    /// Pins every key, for an access whose check was made under an ordinary pin and has been cached.
    #[inline(always)]
    pub fn pin(&mut self) -> Pin<'_> {
        self.cell.key.store(ALL_KEYS, Relaxed);
        // Pairs with the fence in `queue_uses`.
        fence::light();
        self.cell.pinned()
    }
}

impl Drop for QueuePin {
    fn drop(&mut self) {
        let pins = &self.cell.arena().header::<Header>().pins;
        pins.queue_cells_taken
            .fetch_and(!(1 << self.number), Release);
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct PinCell {
    /// The key's id, or 0.
    key: AtomicU32,
    /// Counts releases, so that a waiter can tell one use from the next.
    turns: AtomicU64,
}

impl PinCell {
    #[inline(always)]
    fn pinned(&self) -> Pin<'_> {
        Pin {
            key: &self.key,
            turns: Some(&self.turns),
        }
    }

    #[inline]
    fn claim(&self, id: u32) -> Option<Pin<'_>> {
        // No key has the id 0, but a request may name it.
        self.key
            .compare_exchange(0, id.max(1), SeqCst, Relaxed)
            .ok()
            .map(|_| self.pinned())
    }

    fn current_use(&self, matches: impl Fn(u32) -> bool) -> Option<KeyUser<'_>> {
        let (key, turns) = (self.key.load(SeqCst), self.turns.load(Acquire));
        (key != 0 && matches(key)).then_some(KeyUser::Cell(self, turns))
    }
}

/// A use of a key that began before it was withdrawn.
pub enum KeyUser<'a> {
    /// A pin cell, with its count of releases when the use was seen.
    Cell(&'a PinCell, u64),
    Dma(DmaUse<'a>),
}

impl KeyUser<'_> {
    /// The process that is still using the key, if any. A peer that is stopped is revoked instead.
    pub fn holder(&self, view: &ProcessView<'_>) -> Option<ProcessTag> {
        match self {
            Self::Cell(cell, turns) => {
                let goes_on = cell.key.load(Acquire) != 0 && cell.turns.load(Acquire) == *turns;
                goes_on.then(|| view.me.tag())
            }
            Self::Dma(dma) => {
                (dma.slot.key.load(Acquire) != 0 && !dma.ends(view)).then_some(dma.holder)
            }
        }
    }
}

impl Pins {
    #[inline(never)]
    fn claim_another(&self, id: u32) -> Option<Pin<'_>> {
        let (before, after) = self.cells.split_at(usual_cell() + 1);
        after.iter().chain(before).find_map(|cell| cell.claim(id))
    }

    /// The current pins whose id `matches`, without those of [`QueuePin`]s.
    pub fn uses(&self, matches: impl Fn(u32) -> bool + Copy) -> impl Iterator<Item = KeyUser<'_>> {
        let cells = self
            .cells
            .iter()
            .filter_map(move |cell| cell.current_use(matches));
        cells.chain(self.responders(matches))
    }

    /// The current pins in DMA slots whose id `matches`.
    pub fn responders(&self, matches: impl Fn(u32) -> bool) -> impl Iterator<Item = KeyUser<'_>> {
        (self
            .dma
            .uses()
            .filter(move |it| matches(it.slot.key.load(SeqCst))))
        .map(KeyUser::Dma)
    }

    /// The current pins of [`QueuePin`]s, each of which may be for any region.
    pub fn queue_uses(&self) -> impl Iterator<Item = KeyUser<'_>> {
        let queue_cells_taken = self.queue_cells_taken.load(SeqCst);
        if queue_cells_taken != 0 {
            fence::heavy();
        }
        let cells = &self.queue_cells[..(u32::BITS - queue_cells_taken.leading_zeros()) as usize];
        cells.iter().filter_map(|cell| cell.current_use(|_| true))
    }

    /// Every pin that may be for the key `id`.
    pub fn uses_of(&self, id: u32) -> impl Iterator<Item = KeyUser<'_>> {
        (self.uses(move |pinned| pinned == id || pinned == ALL_KEYS)).chain(self.queue_uses())
    }
}

/// Keeps a key's memory registered.
pub struct Pin<'a> {
    key: &'a AtomicU32,
    /// The cell's count of releases. A DMA slot has none, since it counts its own uses.
    turns: Option<&'a AtomicU64>,
}

impl Drop for Pin<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(turns) = self.turns {
            turns.store(turns.load(Relaxed).wrapping_add(1), Release);
        }
        self.key.store(0, Release);
    }
}

/// A small number that differs between threads, so that each has a pin's cache line to itself.
#[inline]
fn thread_number() -> usize {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NUMBER: u32 = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number as usize)
}
