//! Moving the bytes of a checked access, in the way that suits the process that has the memory.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use crate::device::arena::ProcessView;
use crate::model::KeyUse;
use crate::os::memory::{CopyError, Memory, Protection};
use crate::os::span::{Bytes, Sink, Source};

/// A copy through a view saves more than another system call costs, if it is this long.
const WORTH_A_CALL: u64 = 32 << 10;

/// Where one copy goes or comes from.
pub struct DmaTarget<'a> {
    /// The access that it is part of.
    pub wanted: &'a KeyUse,
    /// In the process that has the memory.
    pub address: u64,
    /// Whether the pages are still at the address that they were registered at.
    pub is_mappable: bool,
    pub protection: Protection,
}

impl ProcessView<'_> {
    /// # Safety
    /// The key is pinned, and permits a write of these bytes.
    #[inline]
    pub unsafe fn dma_write(&self, to: &DmaTarget<'_>, from: Source<'_>) -> Result<(), CopyError> {
        self.in_parts(to, from, |memory, address, part| {
            // Programs poll the last byte.
            fence(Release);
            // SAFETY: the caller's promise.
            unsafe { memory.write(address, part, to.protection) }
        })
    }

    /// # Safety
    /// The key is pinned, and covers these bytes.
    #[inline]
    pub unsafe fn dma_read(&self, from: &DmaTarget<'_>, to: Sink<'_>) -> Result<(), CopyError> {
        self.in_parts(from, to, |memory, address, part| {
            // SAFETY: the caller's promise.
            unsafe { memory.read(address, part, from.protection) }
        })
    }

    /// Calls `copy` in order with each part of `bytes`, and where that part is: in the process, or
    /// in our own view of the pages that it shares.
    #[inline(always)]
    fn in_parts<const W: bool>(
        &self,
        target: &DmaTarget<'_>,
        bytes: Bytes<'_, W>,
        copy: impl Fn(&Memory, u64, Bytes<'_, W>) -> Result<(), CopyError>,
    ) -> Result<(), CopyError> {
        let (memory, address) = (self.memory, target.address);
        let Some((shown, ours)) = self.view(target, address..address + bytes.len() as u64) else {
            return copy(memory, address, bytes);
        };
        let (before, rest) = bytes.split((shown.start - address) as usize);
        let (within, after) = rest.split((shown.end - shown.start) as usize);
        [
            (memory, address, before),
            (&Memory::Own, ours, within),
            (memory, shown.end, after),
        ]
        .into_iter()
        .filter(|(_, _, part)| part.len() > 0)
        .try_for_each(|(memory, address, part)| copy(memory, address, part))
    }

    /// The part of `range` that is worth reaching through a view, and our address of it.
    #[inline]
    fn view(&self, target: &DmaTarget<'_>, range: Range<u64>) -> Option<(Range<u64>, u64)> {
        if self.memory.is_own() || !target.is_mappable {
            return None;
        }
        let shared = self.key_slot(target.wanted.key)?.shared();
        let part = shared.start.max(range.start)..shared.end.min(range.end);
        let (shown, ours) = self.arena.view(part.clone(), part.start)?;
        (shown == range || shown.end - shown.start >= WORTH_A_CALL).then_some((shown, ours))
    }
}
