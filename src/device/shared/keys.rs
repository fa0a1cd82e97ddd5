//! The key table, and the pins by which a deregistration waits for those who use a key.
//!
//! A user pins the key, then looks it up. The owner withdraws the key, then looks at the pins. Both
//! are sequentially consistent, so one of them sees the other.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::{Header, Host, pack, unpack};
use crate::model::{Access, Backing, Key, KeyFault, KeyProblem, KeyUse, Qpn, Refusal, Region};
use crate::os::arena::{Apart, Arena, Line, Mapped};
use crate::os::holder::Holder;
use crate::os::sharing::Sharing;

/// The line of each key's [`KeySlot`], by the low bits of its id.
#[derive(FromBytes)]
#[repr(C)]
pub struct Directory([AtomicU32; 1 << 18]);

impl Directory {
    #[inline]
    fn cell(&self, id: u32) -> &AtomicU32 {
        &self.0[id as usize % self.0.len()]
    }

    /// Enters `line` under `id`, unless its cell is taken.
    pub fn insert(&self, id: u32, line: Line) -> bool {
        self.cell(id)
            .compare_exchange(0, line, Release, Relaxed)
            .is_ok()
    }

    pub fn remove(&self, id: u32) {
        self.cell(id).store(0, Release);
    }
}

/// One region or window. Its memory is never used for anything else.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct KeySlot {
    /// The lkey and the rkey, each 0 for none. They are written last and withdrawn first.
    keys: AtomicU64,
    pd: AtomicU32,
    access: AtomicU32,
    start: AtomicU64,
    len: AtomicU64,
    address: AtomicU64,
    backing: AtomicU32,
    qpn: AtomicU32,
    /// The line of its holes, or 0.
    holes: AtomicU32,
    /// Counts the times that what was published has ceased to hold.
    edition: AtomicU32,
    sharing: AtomicU32,
}

impl KeySlot {
    /// Makes `region` valid. The slot is withdrawn, and nobody uses it.
    pub fn publish(&self, region: &Region) {
        let (backing, address) = match region.backing {
            Backing::Pages(address) => (0, address),
            Backing::OnDemand(address) => (1, address),
            Backing::Null => (2, 0),
        };
        self.holes.store(0, Relaxed);
        self.share(Sharing::None);
        self.pd.store(region.pd, Relaxed);
        self.access.store(region.access.bits(), Relaxed);
        self.start.store(region.start, Relaxed);
        self.len.store(region.len, Relaxed);
        self.address.store(address, Relaxed);
        self.backing.store(backing, Relaxed);
        self.qpn
            .store(region.qpn.unwrap_or_default().get(), Relaxed);
        self.keys.store(
            pack(
                region.lkey.unwrap_or_default().0,
                region.rkey.unwrap_or_default().0,
            ),
            Release,
        );
    }

    /// Lets peers map a published region.
    pub fn share(&self, sharing: Sharing) {
        self.sharing.store(sharing as u32, Release);
    }

    /// Nobody may be using it.
    pub fn unshare(&self) {
        self.share(Sharing::None);
        self.edition.fetch_add(1, SeqCst);
    }

    /// The addresses that peers can map.
    #[inline]
    pub fn shared(&self) -> Range<u64> {
        let sharing = match self.sharing.load(Acquire) {
            0 => Sharing::None,
            1 => Sharing::WholePages,
            _ => Sharing::All,
        };
        let address = self.address.load(Relaxed);
        sharing.of(address..address.saturating_add(self.len.load(Relaxed)))
    }

    /// Gives a region of pages holes. Like on-demand memory, it then leaves the fast paths.
    pub fn set_holes(&self, line: Line) {
        self.holes.store(line, Release);
        self.backing.store(1, SeqCst);
        self.edition.fetch_add(1, SeqCst);
    }

    pub fn holes(&self) -> Option<Line> {
        Some(self.holes.load(Acquire)).filter(|line| *line != 0)
    }

    pub fn withdraw(&self) {
        self.keys.store(0, SeqCst);
        self.edition.fetch_add(1, SeqCst);
    }

    #[inline(always)]
    pub fn edition(&self) -> u32 {
        self.edition.load(SeqCst)
    }

    #[inline(always)]
    pub fn region(&self) -> Option<Region> {
        let keys = Some(self.keys.load(SeqCst)).filter(|keys| *keys != 0)?;
        let (lkey, rkey) = unpack(keys);
        let key = |key| (key != 0).then_some(Key(key));
        let address = self.address.load(Relaxed);
        Some(Region {
            lkey: key(lkey),
            rkey: key(rkey),
            pd: self.pd.load(Relaxed),
            access: Access::from_bits_retain(self.access.load(Relaxed)),
            start: self.start.load(Relaxed),
            len: self.len.load(Relaxed),
            backing: match self.backing.load(Relaxed) {
                0 => Backing::Pages(address),
                1 => Backing::OnDemand(address),
                _ => Backing::Null,
            },
            qpn: Some(Qpn::new(self.qpn.load(Relaxed))).filter(|qpn| qpn.get() != 0),
        })
    }
}

impl<'a> Host<'a> {
    #[inline(always)]
    pub fn key_line(&self, key: Key) -> Line {
        self.header().keys.cell(key.id()).load(Acquire)
    }

    #[inline(always)]
    pub fn key_slot(&self, key: Key) -> Option<&'a KeySlot> {
        self.arena.get(self.key_line(key))
    }

    pub fn key_slots(self) -> impl Iterator<Item = &'a KeySlot> {
        let cells = self.header().keys.0.iter();
        cells.filter_map(move |cell| self.arena.get(cell.load(Acquire)))
    }

    /// For each cell, an attempt to pin in it, which fails with its holder. Whoever has them all has
    /// every region to itself.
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

    /// Checks an access. The answer holds for as long as the key is pinned.
    #[inline(always)]
    pub fn check_key(&self, wanted: &KeyUse) -> Result<Backing, KeyFault> {
        let region = self
            .key_slot(wanted.key)
            .and_then(KeySlot::region)
            .ok_or(KeyProblem::Unknown);
        region
            .and_then(|region| region.check(wanted))
            .map_err(|problem| wanted.fault(problem))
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

    #[cold]
    fn pin_elsewhere(&self, half: &'a [Apart<PinCell>], word: u64) -> Option<Pin<'a>> {
        let mut freed = half.iter().filter(|cell| cell.reap(self));
        half.iter()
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
    pub fn new(host: Host<'_>, arena: &Arc<Arena>) -> Self {
        Self {
            cell: Mapped::new(arena, |arena| {
                &*host.half(arena.header())[host.usual_cell()]
            }),
            holder: host.me.holder(),
        }
    }

    /// As [`Host::pin`], unless another thread has the cell.
    #[inline(always)]
    pub fn pin(&self, id: u32) -> Option<Pin<'_>> {
        self.cell.claim(pack(id, self.holder.0))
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

    /// Frees the cell if its holder has died. Says whether it is free.
    fn reap(&self, host: &Host<'_>) -> bool {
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
    pub fn holder(&self, host: &Host<'_>) -> Option<Holder> {
        let goes_on = self.cell.word.load(Acquire) == self.word
            && self.cell.turns.load(Acquire) == self.turns;
        (goes_on && !self.cell.reap(host)).then(|| Holder(unpack(self.word).1))
    }
}

impl Pins {
    /// The current pins whose id `matches`.
    pub fn uses(&self, matches: impl Fn(u32) -> bool) -> impl Iterator<Item = Use<'_>> {
        self.own.iter().chain(&self.others).filter_map(move |cell| {
            let (word, turns) = (cell.word.load(SeqCst), cell.turns.load(Acquire));
            (word != 0 && matches(unpack(word).0)).then_some(Use { cell, word, turns })
        })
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
