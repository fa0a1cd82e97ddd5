//! The ring of posted receives, and the record of the one that a QP has taken from it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

use super::{ProcessView, pack, unpack};
use crate::device::link::shm::Attend;
use crate::model::{Fault, Key, MAX_SGE, Refusal, Sge};
use crate::os::arena::{Apart, Line, prefetch, prefetch_to_write};

use crate::os::holder::Lock;

/// How far ahead each side fetches entries. The other side's core had them last, and waiting for one
/// would cost as much as the whole message.
const AHEAD: u32 = 8;

/// A QP's own receive queue, or an SRQ.
#[derive(FromBytes)]
#[repr(C)]
pub struct Receives {
    pub setup: Apart<Setup>,
    pub taker: Apart<Taker>,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Setup {
    ring: AtomicU32,
    entries: AtomicU32,
    sges: AtomicU32,
    /// The index of an SRQ plus one, or 0 for a QP's own queue.
    pub srq: AtomicU32,
    /// The armed limit, and above it how often the limit has fired unreported.
    limit: AtomicU64,
    /// For `softverbs ps`: how many it holds, and the line of the count of slots given back.
    pub depth: AtomicU32,
    pub retired: AtomicU32,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Taker {
    /// Only an SRQ needs it. It names the slot that is taking a receive.
    pub lock: Lock,
    pub head: AtomicU64,
}

/// The entries of a queue. Each is a word with its position and list length, the request's id, and
/// the list. The position is written last, so there is no tail for takers to fetch.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    words: &'a [AtomicU64],
    mask: usize,
    stride: usize,
}

/// The shape of a [`Ring`].
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// A power of two.
    pub entries: u32,
    pub sges: u32,
}

impl Shape {
    /// It has spare entries, so that the poster of a full queue fetches none that are still to be taken.
    pub fn new(depth: u32, sges: u32) -> Self {
        Self {
            entries: (depth + 2 * AHEAD).next_power_of_two(),
            sges,
        }
    }

    #[inline]
    fn stride(self) -> usize {
        2 + 2 * self.sges as usize
    }

    #[inline]
    pub fn words(self) -> usize {
        self.entries as usize * self.stride()
    }

    #[inline]
    pub fn over(self, words: &[AtomicU64]) -> Ring<'_> {
        Ring {
            words,
            mask: self.entries as usize - 1,
            stride: self.stride(),
        }
    }
}

impl<'a> Ring<'a> {
    #[inline(always)]
    fn entry(&self, position: u64) -> &'a [AtomicU64] {
        &self.words[(position as usize & self.mask) * self.stride..][..self.stride]
    }

    /// The words of an entry with one piece.
    #[inline(always)]
    fn front(&self, position: u64) -> Option<&'a [AtomicU64; 4]> {
        let start = (position as usize & self.mask) * self.stride;
        self.words.get(start..start.wrapping_add(4))?.first_chunk()
    }

    /// What to prefetch at `position`.
    #[inline(always)]
    fn ahead(&self, position: u64) -> *const AtomicU64 {
        let index = (position as usize + AHEAD as usize) & self.mask;
        self.words.as_ptr().wrapping_add(index * self.stride)
    }

    #[inline(always)]
    pub fn post(&self, position: u64, id: u64, list: &[Sge]) {
        let first = match (list, self.front(position)) {
            ([sge], Some([first, word, buffer @ ..])) => {
                word.store(id, Relaxed);
                store_sge(buffer, *sge);
                first
            }
            _ => self.fill(position, id, list),
        };
        first.store(tag(position, list.len()), Release);
        prefetch_to_write(self.ahead(position));
    }

    /// Writes all but the first word, and gives that.
    #[inline(never)]
    fn fill(self, position: u64, id: u64, list: &[Sge]) -> &'a AtomicU64 {
        let entry = self.entry(position);
        entry[1].store(id, Relaxed);
        for (words, sge) in entry[2..].as_chunks().0.iter().zip(list) {
            store_sge(words, *sge);
        }
        &entry[0]
    }

    /// The id and the list of the entry at `position`, if it has been posted.
    #[inline(always)]
    fn posted(&self, position: u64) -> Option<&'a [AtomicU64]> {
        let entry = self.entry(position);
        let first = entry[0].load(Acquire);
        if first >> 8 == position.wrapping_add(1) {
            entry.get(1..2 + 2 * usize::from(first as u8))
        } else {
            None
        }
    }

    /// Copies an entry to a ring that is not yet in use.
    pub fn copy(&self, position: u64, to: &Self) {
        for (from, to) in self.entry(position).iter().zip(to.entry(position)) {
            to.store(from.load(Relaxed), Relaxed);
        }
    }
}

/// The first word of the entry at `position`, with a list of `sges` pieces.
#[inline(always)]
fn tag(position: u64, sges: usize) -> u64 {
    position.wrapping_add(1) << 8 | sges as u64
}

/// A receive that is still in its queue.
pub(super) struct Peeked {
    head: u64,
    pub id: u64,
    pub buffer: Sge,
}

#[inline]
pub(super) fn store_sge([address, rest]: &[AtomicU64; 2], sge: Sge) {
    address.store(sge.addr, Relaxed);
    rest.store(pack(sge.length, sge.lkey.0), Relaxed);
}

#[inline]
pub(super) fn load_sge([address, rest]: &[AtomicU64; 2]) -> Sge {
    let (length, lkey) = unpack(rest.load(Relaxed));
    Sge {
        addr: address.load(Relaxed),
        length,
        lkey: Key(lkey),
    }
}

impl Receives {
    /// Points takers at a ring. The queue is new, or the caller holds its lock.
    pub fn set_ring(&self, line: Line, shape: Shape) {
        self.setup.ring.store(line, Relaxed);
        self.setup.entries.store(shape.entries, Relaxed);
        self.setup.sges.store(shape.sges, Relaxed);
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.setup.srq.load(Relaxed) != 0
    }

    #[inline(always)]
    pub(super) fn ring_line(&self) -> Line {
        self.setup.ring.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn layout(&self) -> Result<(Line, Shape), Refusal> {
        let shape = Shape {
            entries: self.setup.entries.load(Relaxed),
            sges: self.setup.sges.load(Relaxed),
        };
        if shape.entries == 0 || shape.sges as usize > MAX_SGE {
            return Err(Fault::Damaged.into());
        }
        Ok((self.ring_line(), shape))
    }

    #[inline(always)]
    fn ring<'a>(&self, host: ProcessView<'a>) -> Result<Ring<'a>, Refusal> {
        let (line, shape) = self.layout()?;
        Ok(shape.over(host.slice(line, shape.words())?))
    }

    /// How many receives wait to be taken. Without the lock, this is only a hint.
    #[cfg(feature = "cli")]
    pub fn available(&self, host: ProcessView<'_>) -> u32 {
        let Ok(ring) = self.ring(host) else { return 0 };
        let head = self.taker.head.load(Acquire);
        let (mut least, mut most) = (0, ring.mask as u32);
        while least < most {
            let middle = least.midpoint(most);
            match ring.posted(head.wrapping_add(middle.into())) {
                Some(_) => least = middle + 1,
                None => most = middle,
            }
        }
        least
    }

    /// Moves the oldest receive into `record`, if there is one. The caller is the only taker.
    ///
    /// The record is complete before the head moves, so a receive is always in one or the other.
    #[inline(always)]
    pub(super) fn take(&self, host: ProcessView<'_>, record: &Record) -> Result<bool, Refusal> {
        let ring = self.ring(host)?;
        let head = self.taker.head.load(Relaxed);
        let Some(entry) = ring.posted(head) else {
            return Ok(false);
        };
        for (to, from) in record.words.iter().zip(entry) {
            to.store(from.load(Relaxed), Relaxed);
        }
        self.advance(|| host, ring, head, record, (entry.len() / 2) as u8);
        Ok(true)
    }

    /// The oldest receive, if its buffer is one piece.
    #[inline(always)]
    pub(super) fn peek(&self, ring: Ring<'_>) -> Option<Peeked> {
        let head = self.taker.head.load(Relaxed);
        let [first, id, buffer @ ..] = ring.front(head)?;
        (first.load(Acquire) == tag(head, 1)).then(|| Peeked {
            head,
            id: id.load(Relaxed),
            buffer: load_sge(buffer),
        })
    }

    /// As [`Receives::take`].
    #[inline(always)]
    pub(super) fn take_peeked<'a>(
        &self,
        host: impl FnOnce() -> ProcessView<'a>,
        ring: Ring<'_>,
        receive: &Peeked,
        record: &Record,
    ) {
        let [id, buffer @ ..] = record.words.first_chunk::<3>().expect("it has many");
        id.store(receive.id, Relaxed);
        store_sge(buffer, receive.buffer);
        self.advance(host, ring, receive.head, record, 1);
    }

    /// Moves past the receive at `head`, whose words are in `record`.
    #[inline(always)]
    fn advance<'a>(
        &self,
        host: impl FnOnce() -> ProcessView<'a>,
        ring: Ring<'_>,
        head: u64,
        record: &Record,
        sges: u8,
    ) {
        record.sges.store(sges, Relaxed);
        record.ticket.store(head, Relaxed);
        record.set_stage(Stage::Held);
        self.taker.head.store(head + 1, Release);
        prefetch(ring.ahead(head));
        if self.is_shared() {
            self.check_limit(host(), head + 1);
        }
    }

    /// Finishes a [`Receives::take`] whose thread died.
    pub(super) fn roll_forward(
        &self,
        host: ProcessView<'_>,
        record: &Record,
    ) -> Result<(), Refusal> {
        let mut head = self.taker.head.load(Relaxed);
        if record.stage() == Stage::Held && record.ticket.load(Relaxed) == head {
            head += 1;
            self.taker.head.store(head, Release);
        }
        self.check_limit(host, head);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn check_limit(&self, host: ProcessView<'_>, head: u64) {
        // Pairs with the fence in `arm`: we see the limit, or the owner sees the new head.
        fence(SeqCst);
        let limit = self.limit();
        let is_short = |ring: Ring<'_>| ring.posted(head + u64::from(limit) - 1).is_none();
        if limit != 0 && self.ring(host).is_ok_and(is_short) && self.fire(limit) {
            host.ring(Attend::Srq(self.setup.srq.load(Relaxed).wrapping_sub(1)));
        }
    }

    pub fn limit(&self) -> u32 {
        unpack(self.setup.limit.load(Relaxed)).0
    }

    /// Sets the limit, and fires it at once if fewer receives than that remain before `tail`.
    pub fn arm(&self, limit: u32, tail: u64) {
        let _ = self
            .setup
            .limit
            .fetch_update(Release, Relaxed, |word| Some(pack(limit, unpack(word).1)));
        fence(SeqCst);
        if tail.wrapping_sub(self.taker.head.load(Relaxed)) < limit.into() {
            self.fire(limit);
        }
    }

    fn fire(&self, armed: u32) -> bool {
        let fire = |word| {
            let (limit, fired) = unpack(word);
            (limit == armed).then(|| pack(0, fired.wrapping_add(1)))
        };
        self.setup
            .limit
            .fetch_update(Release, Relaxed, fire)
            .is_ok()
    }

    /// How often the limit has fired since the last call.
    pub fn take_fired(&self) -> u32 {
        unpack(self.setup.limit.fetch_and(u32::MAX.into(), Acquire)).1
    }
}

/// How far a QP has come with a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    /// The record has the receive. The next message fills it, or an error flushes it.
    Held,
    /// Its completion is being written, at the noted position.
    Publishing,
}

/// The receive that a QP is filling.
#[derive(FromBytes)]
#[repr(C)]
pub struct Record {
    stage: AtomicU8,
    sges: AtomicU8,
    /// How many bytes of the current message it has.
    pub filled: AtomicU32,
    /// The position of its completion.
    pub(super) position: AtomicU32,
    /// Its position in the receive queue.
    ticket: AtomicU64,
    /// The id, and the list.
    words: [AtomicU64; 1 + 2 * MAX_SGE],
}

impl Record {
    #[inline]
    pub(super) fn stage(&self) -> Stage {
        match self.stage.load(Relaxed) {
            0 => Stage::Idle,
            1 => Stage::Held,
            _ => Stage::Publishing,
        }
    }

    /// The store comes after those before it, as whoever rolls forward assumes.
    #[inline]
    pub(super) fn set_stage(&self, stage: Stage) {
        self.stage.store(stage as u8, Release);
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.words[0].load(Relaxed)
    }

    /// The first `len` bytes of the buffer, if its first piece has them all.
    #[inline]
    pub fn front(&self, len: u32) -> Option<Sge> {
        let first = self
            .list()
            .next()
            .filter(|first| (1..=first.length).contains(&len))?;
        Some(Sge {
            length: len,
            ..first
        })
    }

    #[inline]
    pub fn list(&self) -> impl Iterator<Item = Sge> + Clone {
        self.words[1..]
            .as_chunks()
            .0
            .iter()
            .take(self.sges.load(Relaxed).into())
            .map(load_sge)
    }
}
