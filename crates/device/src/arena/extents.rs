//! Where the pages are of a region that the program has unmapped, moved or protected.
//!
//! A list is a count, and then three words for each extent, in order. Peers read it in the arena and
//! trust none of it. The owner reads a copy of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Key;
use softverbs_model::trace::UnmapCause;
use softverbs_os::arena::LineIndex;
use softverbs_os::heap::{self, Heap};
use softverbs_os::pagemap::{DeniedAccess, Extent};

use super::ProcessView;

/// An address is that of a page, which leaves these bits for the rest.
const FLAGS: u64 = 0xfff;
const LEFT_SHIFT: u32 = 8;

pub struct ExtentList {
    words: Box<[AtomicU64]>,
    /// The copy for peers. If the arena has no room for it, they find the region unmapped.
    shared: Option<heap::HeapBlock>,
}

impl ExtentList {
    pub fn new(heap: &Arc<Heap>, extents: &[Extent]) -> Self {
        let encode = |extent: &Extent| {
            let left = extent.unmap_cause.map_or(0, |how| how as u64 + 1);
            let flags = u64::from(extent.denied.bits()) | left << LEFT_SHIFT;
            [
                extent.registered.start,
                extent.registered.end,
                extent.address | flags,
            ]
        };
        let count = [extents.len() as u64].into_iter();
        let words = count.chain(extents.iter().flat_map(encode));
        let words: Box<[_]> = words.map(AtomicU64::new).collect();
        let shared = heap.allocate(size_of_val(&*words)).ok();
        for (to, from) in (shared.iter().flat_map(|it| it.slice::<AtomicU64>())).zip(&words) {
            to.store(from.load(Relaxed), Relaxed);
        }
        Self { words, shared }
    }

    pub fn line(&self) -> LineIndex {
        self.shared.as_ref().map_or(0, heap::HeapBlock::line)
    }
}

/// The bytes of an access that lie in one extent.
#[derive(Clone, Copy, Debug)]
pub struct Located {
    pub address: u64,
    pub len: usize,
    pub denied: DeniedAccess,
    pub left: Option<UnmapCause>,
}

/// The extents of a key that is pinned.
pub enum Extents<'a> {
    Own(Arc<ExtentList>),
    Shared(&'a [AtomicU64]),
}

impl<'a> ProcessView<'a> {
    pub(crate) fn extents(&self, key: Key) -> Option<Extents<'a>> {
        if let Some(keys) = self.keys {
            return keys.extents(key.id()).map(Extents::Own);
        }
        let line = self.key_slot(key)?.extents();
        let count = u32::try_from(self.arena.get::<AtomicU64>(line)?.load(Relaxed)).ok()?;
        let words = self.arena.slice(line, 1 + 3 * count as usize)?;
        Some(Extents::Shared(words))
    }
}

impl Extents<'_> {
    /// The first part of the bytes that were registered at `home`, unless its pages are lost.
    pub fn locate(&self, home: Range<u64>) -> Option<Located> {
        let words = match self {
            Self::Own(list) => &list.words[..],
            Self::Shared(words) => words,
        };
        let (extents, _) = words[1..].as_chunks::<3>();
        let at = extents.partition_point(|[_, end, _]| end.load(Relaxed) <= home.start);
        let [start, end, word] = extents.get(at)?.each_ref().map(|it| it.load(Relaxed));
        let first = Some(word & !FLAGS).filter(|first| *first != 0)?;
        let len = end.min(home.end).checked_sub(home.start)?;
        let address = first.checked_add(home.start.checked_sub(start)?)?;
        address.checked_add(len).filter(|_| len > 0)?;
        let left = ((word & FLAGS) >> LEFT_SHIFT).checked_sub(1);
        Some(Located {
            address,
            len: len as usize,
            denied: DeniedAccess::from_bits_truncate(word as u8),
            left: left.and_then(|how| UnmapCause::from_number(how as u8)),
        })
    }
}
