//! A small message rides with its completion as a *parcel*: for each piece of the receive buffer,
//! its address, length and key, then its bytes. The owner scatters it when it takes the completion.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Arrival, Completions, Place};
use crate::device::arena::receives::{load_sge, store_sge};
use crate::device::arena::{ProcessView, pack};
use crate::model::{Fault, Refusal, Sge};
use crate::os::arena::LINE;
use crate::os::span::{Source, Span};

/// The length of `Entry::parcel` that stands for a parcel in the ring.
pub(super) const OUTSIDE: u8 = 0xff;

impl Completions {
    /// As [`Completions::pack`], for bytes in one place that go to one place.
    #[inline(always)]
    pub(in crate::device::arena) fn pack_one<'a>(
        &self,
        host: impl FnOnce() -> ProcessView<'a>,
        place: Place<'_>,
        piece: Sge,
        bytes: Span<'_, false>,
    ) -> Option<u8> {
        let [_, _, data @ ..] = &place.entry.parcel;
        if bytes.len() > size_of_val(data) {
            return self.pack_outside(host(), place, piece, bytes);
        }
        store_sge(place.entry.parcel.first_chunk()?, piece);
        bytes.bytes().copy_to(Span::of_words(data));
        Some(2 + bytes.len().div_ceil(8) as u8)
    }

    #[inline(never)]
    fn pack_outside(
        &self,
        host: ProcessView<'_>,
        place: Place<'_>,
        piece: Sge,
        bytes: Span<'_, false>,
    ) -> Option<u8> {
        self.pack(host, place, std::iter::once(piece), bytes.bytes())
            .ok()?
    }

    /// Packs `bytes` for the completion at `place`, to be scattered over `pieces`. Gives what
    /// [`Completions::publish`] needs to know of it, or nothing if there is no room.
    #[inline(always)]
    pub(in crate::device::arena) fn pack(
        &self,
        host: ProcessView<'_>,
        Place { entry, .. }: Place<'_>,
        pieces: impl Iterator<Item = Sge> + Clone,
        mut bytes: Source<'_>,
    ) -> Result<Option<u8>, Refusal> {
        let len: u32 = pieces
            .clone()
            .map(|piece| 2 + piece.length.div_ceil(8))
            .sum();
        let (mut words, marker) = match entry.parcel.get(..len as usize) {
            Some(words) => (words, len as u8),
            None => {
                let Some(start) = self.reserve_parcel(len) else {
                    return Ok(None);
                };
                entry.parcel[0].store(pack(start, len), Relaxed);
                (self.parcel(host, start, len)?, OUTSIDE)
            }
        };
        for piece in pieces {
            let (header, data, rest) = split_piece(words, piece.length).ok_or(Fault::Damaged)?;
            let (these, later) = bytes.split(piece.length as usize);
            store_sge(header, piece);
            these.hand_over(Span::of_words(data));
            (words, bytes) = (rest, later);
        }
        Ok(Some(marker))
    }

    /// Each parcel starts a line, and none wraps around.
    #[inline]
    fn reserve_parcel(&self, len: u32) -> Option<u32> {
        let (producer, size) = (&self.producer, self.setup.parcel_words.load(Relaxed));
        let tail = producer.parcel_tail.load(Relaxed);
        let before_end = size - (tail & size.checked_sub(1)?);
        let start = if len <= before_end {
            tail
        } else {
            tail.wrapping_add(before_end)
        };
        let end = start.wrapping_add(len.next_multiple_of(LINE as u32 / 8));
        let fits = || end.wrapping_sub(producer.parcel_head.load(Relaxed)) <= size;
        if !fits() {
            producer
                .parcel_head
                .store(self.consumer.parcel_head.load(Acquire), Relaxed);
        }
        fits().then(|| {
            producer.parcel_tail.store(end, Relaxed);
            start
        })
    }

    #[inline]
    pub(super) fn parcel<'a>(
        &self,
        host: ProcessView<'a>,
        start: u32,
        len: u32,
    ) -> Result<&'a [AtomicU64], Refusal> {
        let size = self.setup.parcel_words.load(Relaxed);
        let ring: &[AtomicU64] = host.slice(self.setup.parcels.load(Relaxed), size as usize)?;
        let start = (start & size.wrapping_sub(1)) as usize;
        ring.get(start..start + len as usize)
            .ok_or(Fault::Damaged.into())
    }

    /// Gives an arrival's place in the parcel ring back.
    #[inline]
    pub fn release(&self, arrival: &Arrival<'_>) {
        if let Some(end) = arrival.end {
            self.consumer.parcel_head.store(end, Release);
        }
    }
}

/// The pieces of a receive buffer, each with the words that hold its bytes.
#[derive(Clone, Copy)]
pub struct Parcel<'a>(pub &'a [AtomicU64]);

impl Parcel<'_> {
    /// Nothing, if there is no memory for it.
    pub fn copy(self) -> Option<Box<[AtomicU64]>> {
        let mut words = Vec::new();
        words.try_reserve_exact(self.0.len()).ok()?;
        words.extend(self.0.iter().map(|word| AtomicU64::new(word.load(Relaxed))));
        Some(words.into())
    }
}

impl<'a> Iterator for Parcel<'a> {
    type Item = (Sge, &'a [AtomicU64]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let piece = load_sge(self.0.first_chunk()?);
        let (_, data, rest) = split_piece(self.0, piece.length)?;
        self.0 = rest;
        Some((piece, data))
    }
}

/// The header and the data of a parcel's first piece, and the rest of the parcel.
#[inline]
fn split_piece(
    words: &[AtomicU64],
    len: u32,
) -> Option<(&[AtomicU64; 2], &[AtomicU64], &[AtomicU64])> {
    let (header, rest) = words.split_first_chunk()?;
    let (data, rest) = rest.split_at_checked(len.div_ceil(8) as usize)?;
    Some((header, data, rest))
}
