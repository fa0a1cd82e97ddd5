//! The pins by which a deregistration waits for those who use a key.
//!
//! A user pins the key, then looks it up. The owner withdraws the key, then looks at the pins. Both
//! are sequentially consistent, so one of them sees the other. A busy queue of the owner's has a
//! [`Lease`], which pins by a plain store and leaves the cost of that order to the deregistration.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::{Header, ProcessView, pack, unpack};
use crate::model::Refusal;
use crate::os::arena::{Apart, Arena, Mapped};
use crate::os::fence;
use crate::os::holder::Holder;

impl<'a> ProcessView<'a> {
    /// For each cell, an attempt to pin in it, which fails with its holder. Whoever has them all has
    /// every region to itself, once it has voided the passes and seen [`Pins::leased_uses`] end.
    pub fn every_pin(
        self,
    ) -> impl Iterator<Item = impl FnMut() -> Result<Pin<'a>, Option<Holder>>> {
        let (pins, word) = (&self.header().pins, pack(ALL_KEYS, self.me.holder().0));
        pins.own.iter().chain(&pins.others).map(move |cell| {
            move || {
                cell.reap(&self);
                let holder = || Some(Holder(unpack(cell.word.load(Relaxed)).1));
                cell.claim(word).ok_or_else(holder)
            }
        })
    }

    /// Announces that this thread is using the key `id`.
    #[inline(always)]
    pub fn pin(&self, id: u32) -> Result<Pin<'a>, Refusal> {
        let (half, word) = (self.half(self.header()), pack(id, self.me.holder().0));
        half[self.usual_cell()]
            .claim(word)
            .or_else(|| self.pin_elsewhere(half, word))
            .ok_or(Refusal::Busy)
    }

    /// The owner's threads and the others keep to their own halves, so that a stopped peer can never
    /// hold up a poll.
    #[inline(always)]
    fn half<'h>(&self, header: &'h Header) -> &'h [Apart<PinCell>; HALF] {
        match self.memory.is_own() {
            true => &header.pins.own,
            false => &header.pins.others,
        }
    }

    #[inline(always)]
    fn usual_cell(&self) -> usize {
        (thread_number() * 7 + usize::from(self.me.holder().block().0)) % HALF
    }

    /// Work within one process pins twice. The cell after the usual one is then this thread's alone too.
    #[inline(never)]
    fn pin_elsewhere(&self, half: &'a [Apart<PinCell>], word: u64) -> Option<Pin<'a>> {
        let (before, after) = half.split_at(self.usual_cell() + 1);
        let mut freed = half.iter().filter(|cell| cell.reap(self));
        (after.iter().chain(before))
            .find_map(|cell| cell.claim(word))
            .or_else(|| freed.find_map(|cell| cell.claim(word)))
    }
}

/// The cell in which one thread usually pins, looked up once.
pub struct Peg {
    cell: Mapped<PinCell>,
    holder: Holder,
}

impl Peg {
    /// `arena` is that of `host`.
    pub fn new(host: ProcessView<'_>, arena: &Arc<Arena>) -> Self {
        Self {
            cell: Mapped::new(arena, |arena| {
                &*host.half(arena.header())[host.usual_cell()]
            }),
            holder: host.me.holder(),
        }
    }

    /// As [`ProcessView::pin`], unless another thread has the cell.
    #[inline(always)]
    pub fn pin(&self, id: u32) -> Option<Pin<'_>> {
        self.cell.claim(pack(id, self.holder.0))
    }
}

/// A cell that one queue of the arena's owner has to itself.
pub struct Lease {
    cell: Mapped<PinCell>,
    word: u64,
    number: u32,
}

impl Lease {
    /// Takes a cell, if one is free. `host` is this process, and `arena` its arena.
    #[cold]
    pub fn new(host: ProcessView<'_>, arena: &Arc<Arena>) -> Option<Self> {
        fence::is_available().then_some(())?;
        let take = |taken: u32| Some(taken | 1_u32.checked_shl(taken.trailing_ones())?);
        let before = host
            .header()
            .pins
            .leases
            .fetch_update(SeqCst, Relaxed, take);
        let number = before.ok()?.trailing_ones();
        Some(Self {
            cell: Mapped::new(arena, |arena| {
                &*arena.header::<Header>().pins.leased[number as usize]
            }),
            word: pack(ALL_KEYS, host.me.holder().0),
            number,
        })
    }

    /// Pins every key, for a check that was made under an ordinary pin and has been kept.
    #[inline(always)]
    pub fn pin(&mut self) -> Pin<'_> {
        self.cell.word.store(self.word, Relaxed);
        // Pairs with the fence in `leased_uses`.
        fence::light();
        Pin(&self.cell)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let pins = &self.cell.arena().header::<Header>().pins;
        pins.leases.fetch_and(!(1 << self.number), Release);
    }
}

/// The id that pins every key.
pub const ALL_KEYS: u32 = u32::MAX;

const HALF: usize = 64;

#[derive(FromBytes)]
#[repr(C)]
pub struct Pins {
    own: [Apart<PinCell>; HALF],
    others: [Apart<PinCell>; HALF],
    leased: [Apart<PinCell>; u32::BITS as usize],
    /// A bit for each of those that is taken.
    leases: Apart<AtomicU32>,
}

#[derive(FromBytes)]
#[repr(C)]
struct PinCell {
    /// The key's id and the holder, or 0.
    word: AtomicU64,
    /// Counts releases, so that a waiter can tell one use from the next.
    turns: AtomicU32,
}

impl PinCell {
    #[inline]
    fn claim(&self, word: u64) -> Option<Pin<'_>> {
        self.word
            .compare_exchange(0, word, SeqCst, Relaxed)
            .ok()
            .map(|_| Pin(self))
    }

    fn current_use(&self) -> Option<Use<'_>> {
        let (word, turns) = (self.word.load(SeqCst), self.turns.load(Acquire));
        (word != 0).then_some(Use {
            cell: self,
            word,
            turns,
        })
    }

    /// Frees the cell if its holder has died. Says whether it is free.
    fn reap(&self, host: &ProcessView<'_>) -> bool {
        let word = self.word.load(SeqCst);
        word == 0
            || host.me.is_dead(Holder(unpack(word).1))
                && self.word.compare_exchange(word, 0, SeqCst, Relaxed).is_ok()
    }
}

/// A use of a key that began before it was withdrawn.
pub struct Use<'a> {
    cell: &'a PinCell,
    word: u64,
    turns: u32,
}

impl Use<'_> {
    /// The process that it still waits for.
    pub fn holder(&self, host: &ProcessView<'_>) -> Option<Holder> {
        let goes_on = self.cell.word.load(Acquire) == self.word
            && self.cell.turns.load(Acquire) == self.turns;
        (goes_on && !self.cell.reap(host)).then(|| Holder(unpack(self.word).1))
    }
}

impl Pins {
    /// The current pins whose id `matches`, but for leased ones.
    pub fn uses(&self, matches: impl Fn(u32) -> bool) -> impl Iterator<Item = Use<'_>> {
        let cells = self.own.iter().chain(&self.others);
        (cells.filter_map(|cell| cell.current_use())).filter(move |it| matches(unpack(it.word).0))
    }

    /// The current pins of leases, each of which may be using any lkey.
    pub fn leased_uses(&self) -> impl Iterator<Item = Use<'_>> {
        let leases = self.leases.load(SeqCst);
        if leases != 0 {
            fence::heavy();
        }
        let cells = &self.leased[..(u32::BITS - leases.leading_zeros()) as usize];
        cells.iter().filter_map(|cell| cell.current_use())
    }

    /// All that may be using the key `id`.
    pub fn uses_of(&self, id: u32) -> impl Iterator<Item = Use<'_>> {
        (self.uses(move |pinned| pinned == id || pinned == ALL_KEYS)).chain(self.leased_uses())
    }
}

/// Keeps a key's memory registered.
pub struct Pin<'a>(&'a PinCell);

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0
            .turns
            .store(self.0.turns.load(Relaxed).wrapping_add(1), Release);
        self.0.word.store(0, Release);
    }
}

/// A small number that differs between threads, so that each has a pin's cache line to itself.
#[inline]
fn thread_number() -> usize {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NUMBER: u32 = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number as usize)
}
