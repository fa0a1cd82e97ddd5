//! The ring in which responders publish receive completions.

mod arming;
mod parcels;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

pub use self::arming::Arm;
use self::parcels::OUTSIDE;
pub use self::parcels::Parcel;
use super::receives::{Record, Stage, load_sge};
use super::{ProcessView, pack, unpack};
use crate::device::link::shm::Attend;
use crate::model::{
    Completion, CompletionFlags, CompletionOpcode, Fault, Qpn, Refusal, Sge, Status,
};
use crate::os::arena::{Apart, Line, prefetch, prefetch_to_write};
use crate::os::clock;
use crate::os::holder::Lock;

/// A completion queue as responders see it.
#[derive(FromBytes)]
#[repr(C)]
pub struct Completions {
    pub setup: Apart<Setup>,
    /// How the CQ is armed, and above that how often it has fired.
    arm: Apart<AtomicU64>,
    pub producer: Apart<Producer>,
    consumer: Apart<Consumer>,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Setup {
    ring: AtomicU32,
    entries: AtomicU32,
    /// One timestamp for each entry, or 0 if none are wanted.
    stamps: AtomicU32,
    parcels: AtomicU32,
    parcel_words: AtomicU32,
    /// How many completions it holds, counting those that the owner keeps privately.
    depth: AtomicU32,
    /// The owner's number for it, and its token on the bell.
    pub index: AtomicU32,
    /// The bell of its channel, or 0.
    pub bell: AtomicU64,
    pub ignores_overrun: AtomicU8,
    has_overrun: AtomicU8,
    /// At least as many as the owner keeps privately. It changes seldom, so a producer can usually
    /// tell that there is room without fetching the consumer's line.
    most_kept: AtomicU32,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Producer {
    /// Names the slot that is publishing.
    pub lock: Lock,
    tail: AtomicU32,
    parcel_tail: AtomicU32,
    /// The consumer's two heads, as last fetched.
    head: AtomicU32,
    parcel_head: AtomicU32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Consumer {
    /// The head, and above it the number of private completions.
    head_and_kept: AtomicU64,
    parcel_head: AtomicU32,
}

/// One completion, in one cache line with the smallest parcels.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Entry {
    /// The position plus one, written last.
    sequence: AtomicU32,
    /// Status, opcode, flags with the service level, and the length of `parcel` in words.
    facts: AtomicU32,
    id: AtomicU64,
    len_and_immediate: AtomicU64,
    member_and_qpn: AtomicU64,
    /// The parcel, or its position and length in the parcel ring.
    parcel: [AtomicU64; 4],
}

/// At least one entry, and a power of two unless the arena is damaged.
#[derive(Clone, Copy)]
pub struct Ring<'a>(&'a [Entry]);

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(entries: &'a [Entry]) -> Self {
        Self(entries)
    }

    #[inline(always)]
    fn entry(self, position: u32) -> &'a Entry {
        &self.0[position as usize & (self.0.len() - 1)]
    }

    #[inline(always)]
    fn visible(self, position: u32) -> Option<&'a Entry> {
        let entry = self.entry(position);
        (entry.sequence.load(Acquire) == position.wrapping_add(1)).then_some(entry)
    }

    #[inline(always)]
    pub fn has(self, position: u32) -> bool {
        self.visible(position).is_some()
    }

    /// Starts to fetch the entry that the owner will read a few after `position`.
    #[inline(always)]
    pub fn prefetch(self, position: u32) {
        prefetch(self.entry(position.wrapping_add(AHEAD)));
    }
}

/// An entry that is reserved for a completion.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    position: u32,
    entry: &'a Entry,
}

/// How far ahead each side fetches entries while messages stream.
const AHEAD: u32 = 4;

/// Where the parts of a CQ lie.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ring: Line,
    /// A power of two, as is `parcel_words`.
    pub entries: u32,
    pub stamps: Line,
    pub parcels: Line,
    pub parcel_words: u32,
    pub depth: u32,
}

impl Layout {
    /// The ring has spare entries, so that a producer fetches none that are still to be read.
    pub fn entries_for(depth: u32) -> u32 {
        (depth + 2 * AHEAD).next_power_of_two()
    }
}

impl Completions {
    /// Starts on empty rings. The CQ is new, or the caller holds its lock and has taken every entry.
    pub fn lay_out(&self, layout: Layout) {
        let (setup, producer) = (&self.setup, &self.producer);
        setup.ring.store(layout.ring, Relaxed);
        setup.entries.store(layout.entries, Relaxed);
        setup.stamps.store(layout.stamps, Relaxed);
        setup.parcels.store(layout.parcels, Relaxed);
        setup.parcel_words.store(layout.parcel_words, Relaxed);
        setup.depth.store(layout.depth, Relaxed);
        for position in [
            &producer.tail,
            &producer.parcel_tail,
            &producer.head,
            &producer.parcel_head,
            &self.consumer.parcel_head,
        ] {
            position.store(0, Relaxed);
        }
    }

    /// The line of the ring, and its entries.
    #[inline(always)]
    pub(super) fn layout(&self) -> (Line, usize) {
        let entries = self.setup.entries.load(Relaxed).max(1);
        (self.setup.ring.load(Relaxed), entries as usize)
    }

    #[inline(always)]
    fn ring<'a>(&self, host: ProcessView<'a>) -> Result<Ring<'a>, Refusal> {
        let (line, entries) = self.layout();
        host.slice(line, entries).map(Ring)
    }

    #[inline(always)]
    pub(super) fn prefetch_next(&self, ring: Ring<'_>) {
        prefetch_to_write(ring.entry(self.producer.tail.load(Relaxed)));
    }

    /// Where the next completion goes. The caller holds the lock.
    #[inline(always)]
    pub(super) fn reserve<'a>(&self, host: ProcessView<'a>) -> Result<Place<'a>, Refusal> {
        self.place(self.ring(host)?)
            .ok_or_else(|| self.refuse(host))
    }

    /// As [`Completions::reserve`], but a full CQ is left as it is.
    #[inline(always)]
    pub(super) fn place<'a>(&self, ring: Ring<'a>) -> Option<Place<'a>> {
        let (setup, producer) = (&self.setup, &self.producer);
        let (position, depth) = (producer.tail.load(Relaxed), setup.depth.load(Relaxed));
        let at_most = u64::from(position.wrapping_sub(producer.head.load(Relaxed)))
            + u64::from(setup.most_kept.load(Relaxed));
        if self.has_overrun() || at_most >= depth.into() && self.count_exactly(position) >= depth {
            return None;
        }
        prefetch_to_write(ring.entry(position.wrapping_add(AHEAD)));
        Some(Place {
            position,
            entry: ring.entry(position),
        })
    }

    /// The completions that take up room.
    #[cold]
    #[inline(never)]
    fn count_exactly(&self, tail: u32) -> u32 {
        let (head, kept) = unpack(self.consumer.head_and_kept.load(Acquire));
        self.producer.head.store(head, Relaxed);
        let counts_kept = self.setup.ignores_overrun.load(Relaxed) == 0;
        tail.wrapping_sub(head)
            .saturating_add(kept * u32::from(counts_kept))
    }

    /// There is no room.
    #[cold]
    fn refuse(&self, host: ProcessView<'_>) -> Refusal {
        if self.setup.ignores_overrun.load(Relaxed) == 0 {
            self.overrun(host);
            return Fault::CqOverrun.into();
        }
        // The owner makes room, by dropping the oldest.
        host.ring(Attend::Cq(self.setup.index.load(Relaxed)));
        Refusal::Busy
    }

    #[inline(always)]
    fn stamp<'a>(
        &self,
        host: impl FnOnce() -> ProcessView<'a>,
        position: u32,
    ) -> Option<&'a AtomicU64> {
        let line = Some(self.setup.stamps.load(Relaxed)).filter(|line| *line != 0)?;
        self.stamp_at(host(), line, position)
    }

    #[cold]
    #[inline(never)]
    fn stamp_at<'a>(
        &self,
        host: ProcessView<'a>,
        line: Line,
        position: u32,
    ) -> Option<&'a AtomicU64> {
        let entries = self.setup.entries.load(Relaxed);
        host.arena
            .slice(line, entries as usize)?
            .get((position & entries.wrapping_sub(1)) as usize)
    }

    /// Completes the receive in `record`. Of its two QP numbers only the one that the owner cannot
    /// know is kept: `source`, or for XRC `qpn`.
    #[inline(always)]
    pub(super) fn publish<'a>(
        &self,
        host: impl FnOnce() -> ProcessView<'a>,
        Place { position, entry }: Place<'_>,
        record: &Record,
        member: u32,
        completion: &Completion,
        parcel: u8,
    ) {
        let next = position.wrapping_add(1);
        if let Some(stamp) = self.stamp(host, position) {
            stamp.store(clock(), Relaxed);
        }
        let flags = completion.flags.bits() | completion.service_level << 4;
        let facts = [
            completion.status as u8,
            completion.opcode as u8,
            flags,
            parcel,
        ];
        let qpn = completion.source.max(completion.qpn);
        record.position.store(position, Relaxed);
        record.set_stage(Stage::Publishing);
        entry.facts.store(u32::from_le_bytes(facts), Relaxed);
        entry.id.store(completion.id, Relaxed);
        entry
            .len_and_immediate
            .store(pack(completion.len, completion.immediate), Relaxed);
        entry.member_and_qpn.store(pack(member, qpn.get()), Relaxed);
        entry.sequence.store(next, Release);
        self.producer.tail.store(next, Release);
        record.set_stage(Stage::Idle);
    }

    /// Finishes a [`Completions::publish`] whose thread died. Says whether it had become visible.
    pub(super) fn roll_forward(
        &self,
        host: ProcessView<'_>,
        position: u32,
    ) -> Result<bool, Refusal> {
        let next = position.wrapping_add(1);
        let is_visible = self.ring(host)?.entry(position).sequence.load(Relaxed) == next;
        if is_visible {
            self.producer.tail.store(next, Release);
        }
        Ok(is_visible)
    }

    /// Whether the owner has anything to take, privately kept or in the ring.
    #[inline(always)]
    pub fn has_any(&self, host: ProcessView<'_>) -> bool {
        let before = self.consumer.head_and_kept.load(Acquire);
        let (head, kept) = unpack(before);
        if kept != 0 || self.visible(host, head).is_some() {
            return true;
        }
        // Another thread may have moved the entries to the private queue, and replaced the ring.
        fence(Acquire);
        self.consumer.head_and_kept.load(Relaxed) != before
    }

    /// Whether the ring has an entry. Without the owner's lock, this is only a hint.
    #[inline(always)]
    pub fn has_arrivals(&self, host: ProcessView<'_>) -> bool {
        self.visible(host, unpack(self.consumer.head_and_kept.load(Relaxed)).0)
            .is_some()
    }

    /// How many completions it holds, and how many it can. From outside, this is only a hint.
    #[cfg(feature = "cli")]
    pub fn fill(&self, host: ProcessView<'_>) -> (u32, u32) {
        let (head, kept) = unpack(self.consumer.head_and_kept.load(Acquire));
        let depth = self.setup.depth.load(Relaxed);
        let arrivals = self.ring(host).map_or(0, |ring| self.arrivals(ring, head));
        (kept.saturating_add(arrivals).min(depth), depth)
    }

    /// How many entries the ring has after `head`.
    #[inline(always)]
    pub fn arrivals(&self, ring: Ring<'_>, head: u32) -> u32 {
        match ring.has(head) {
            true => self.producer.tail.load(Relaxed).wrapping_sub(head).max(1),
            false => 0,
        }
    }

    #[inline(always)]
    fn visible<'a>(&self, host: ProcessView<'a>, position: u32) -> Option<&'a Entry> {
        self.ring(host).ok()?.visible(position)
    }

    /// The entry at `position`, if it is the usual kind: a good receive of one piece that fits in it.
    #[inline(always)]
    pub fn read_short<'a>(&self, ring: Ring<'a>, position: u32) -> Option<Short<'a>> {
        const RECEIVED: u8 = CompletionOpcode::Receive as u8;
        let entry = ring.visible(position)?;
        let [0, RECEIVED, flags, marker] = entry.facts.load(Relaxed).to_le_bytes() else {
            return None;
        };
        let (len, immediate) = unpack(entry.len_and_immediate.load(Relaxed));
        let (member, qpn) = unpack(entry.member_and_qpn.load(Relaxed));
        let (header, data) = entry.parcel.split_first_chunk()?;
        let piece = load_sge(header);
        let is_short = matches!(marker, 3 | 4) && piece.length as usize <= size_of_val(data);
        (is_short && self.setup.stamps.load(Relaxed) == 0).then(|| Short {
            completion: Completion {
                id: entry.id.load(Relaxed),
                opcode: CompletionOpcode::Receive,
                flags: CompletionFlags::from_bits_truncate(flags & 0xf),
                service_level: flags >> 4,
                len,
                immediate,
                source: Qpn::new(qpn),
                ..Completion::default()
            },
            member,
            piece,
            data,
        })
    }

    /// The entry at `position`, for the owner.
    #[inline(always)]
    pub fn read<'a>(&self, host: ProcessView<'a>, position: u32) -> Option<Arrival<'a>> {
        let entry = self.visible(host, position)?;
        let [status, opcode, flags, marker] = entry.facts.load(Relaxed).to_le_bytes();
        let (len, immediate) = unpack(entry.len_and_immediate.load(Relaxed));
        let (member, qpn) = unpack(entry.member_and_qpn.load(Relaxed));
        let (words, end) = if marker == OUTSIDE {
            let (start, len) = unpack(entry.parcel[0].load(Relaxed));
            (
                self.parcel(host, start, len).ok(),
                Some(start.wrapping_add(len)),
            )
        } else {
            (entry.parcel.get(..marker.into()), None)
        };
        let status = words.and(Status::try_from(u32::from(status)).ok());
        let completion = Completion {
            id: entry.id.load(Relaxed),
            status: status.unwrap_or(Status::General),
            opcode: u32::from(opcode)
                .try_into()
                .unwrap_or(CompletionOpcode::Receive),
            flags: CompletionFlags::from_bits_truncate(flags & 0xf),
            service_level: flags >> 4,
            len,
            immediate,
            qpn: Qpn::new(qpn),
            source: Qpn::new(qpn),
            timestamp: self
                .stamp(|| host, position)
                .map_or(0, |stamp| stamp.load(Relaxed)),
        };
        Some(Arrival {
            completion,
            member,
            parcel: Parcel(words.unwrap_or_default()),
            end,
        })
    }

    /// Tells producers how far the owner has read, and how many completions it keeps privately.
    #[inline]
    pub fn set_consumed(&self, head: u32, kept: u32) {
        self.consumer.head_and_kept.store(pack(head, kept), Release);
        let (most, step) = (
            self.setup.most_kept.load(Relaxed),
            self.setup.depth.load(Relaxed) / 8 + 1,
        );
        if kept > most || kept + 2 * step < most {
            self.setup.most_kept.store(kept + step, Relaxed);
        }
    }

    #[inline]
    pub fn has_overrun(&self) -> bool {
        self.setup.has_overrun.load(Relaxed) != 0
    }

    #[cold]
    pub fn overrun(&self, host: ProcessView<'_>) {
        if self.setup.has_overrun.swap(1, Release) == 0 {
            host.ring(Attend::Cq(self.setup.index.load(Relaxed)));
        }
    }
}

/// An entry that the owner has read.
pub struct Arrival<'a> {
    pub completion: Completion,
    pub member: u32,
    pub parcel: Parcel<'a>,
    end: Option<u32>,
}

/// An [`Arrival`] whose parcel is one piece.
pub struct Short<'a> {
    pub completion: Completion,
    pub member: u32,
    pub piece: Sge,
    pub data: &'a [AtomicU64],
}
