//! The regions of the page map, their extents, and the holds on their keys.

use std::ops::Range;
use std::sync::Arc;

use super::index::{AddressFilter, ExtentIndex};
use super::slab::{ChunkedSlab, SlabKey};
use super::{
    DeniedAccess, Extent, RegionInfo, RegionOwner, WATCHER, heap_limit, intersection, this_thread,
};
use crate::sharing;

pub struct RegionEntry {
    owner: Arc<dyn RegionOwner>,
    region: RegionInfo,
    /// The extents in the order of their registered addresses, without gaps.
    extents: Vec<Extent>,
    /// How many changes in progress block the region.
    holds: u32,
}

/// Some pages of one region.
#[derive(Clone)]
pub struct RegionPart {
    pub id: SlabKey,
    pub is_writable: bool,
    /// The program's addresses of these pages.
    pub pages: Range<u64>,
    pub extent: Extent,
}

pub struct RegionTable {
    entries: ChunkedSlab<RegionEntry>,
    index: ExtentIndex,
    filter: &'static AddressFilter,
    /// The ranges that are out of the index until a call on them ends, each with the calling thread.
    in_call: Vec<(usize, Range<u64>)>,
    /// An upper bound on the ends of the extents in the `brk` heap. It is maintained only for the
    /// hooks.
    heap_end: u64,
    /// How many `mprotect` calls are recorded in the extents, but may not have been made yet.
    pub protecting: u32,
}

impl RegionTable {
    pub fn new(filter: &'static AddressFilter) -> Self {
        Self {
            entries: ChunkedSlab::new(),
            index: ExtentIndex::new(filter),
            filter,
            in_call: Vec::new(),
            heap_end: 0,
            protecting: 0,
        }
    }

    pub fn enter(
        &mut self,
        owner: Arc<dyn RegionOwner>,
        region: RegionInfo,
        pages: Range<u64>,
    ) -> SlabKey {
        let extent = Extent::new(pages);
        let entry = RegionEntry {
            owner,
            region,
            extents: vec![extent.clone()],
            holds: 0,
        };
        let id = self.entries.insert(entry);
        self.watch(id, &extent);
        self.tell_watcher();
        id
    }

    /// Records the parts of a new region that already have a protection key.
    pub fn mark_keyed(&mut self, id: SlabKey, parts: Vec<Range<u64>>) {
        if parts.is_empty() {
            return;
        }
        self.hold_region(id);
        for pages in parts {
            let mut extent = Extent::new(pages);
            extent.denied = DeniedAccess::KEYED;
            self.replace(id, extent);
        }
        self.release(&[id]);
    }

    pub fn remove(&mut self, id: SlabKey) -> Option<RegionEntry> {
        let entry = self.entries.remove(id)?;
        entry.extents.iter().for_each(|it| self.unwatch(id, it));
        self.tell_watcher();
        Some(entry)
    }

    fn watch(&mut self, id: SlabKey, extent: &Extent) {
        if let Some(pages) = extent.watched() {
            self.index.insert(&pages, (id, extent.registered.start));
            if WATCHER.get().is_some() && pages.end > self.heap_end && pages.end <= heap_limit() {
                self.heap_end = pages.end;
            }
        }
    }

    fn unwatch(&mut self, id: SlabKey, extent: &Extent) {
        if let Some(pages) = extent.watched() {
            self.index.remove(&pages, (id, extent.registered.start));
        }
    }

    fn tell_watcher(&mut self) {
        if let Some(watcher) = WATCHER.get() {
            if self.heap_end != 0 {
                self.heap_end = self.heap_end.min(self.index.bound_below(self.heap_end));
            }
            watcher(!self.entries.is_empty(), self.heap_end);
        }
    }

    /// The range by which the `brk` heap has shrunk since the last call, as far as regions may cover
    /// it.
    pub fn take_trimmed(&mut self) -> Range<u64> {
        let trimmed = heap_limit()..self.heap_end;
        self.heap_end = self.heap_end.min(trimmed.start);
        self.tell_watcher();
        trimmed
    }

    pub fn has(&self, pages: &Range<u64>) -> bool {
        self.index.overlapping(pages).next().is_some()
    }

    /// The parts of regions that lie at these addresses of the program's.
    pub fn parts(&self, pages: &Range<u64>) -> impl Iterator<Item = RegionPart> {
        self.index
            .overlapping(pages)
            .filter_map(|(id, registered)| {
                let entry = self.entries.get(id)?;
                let at = entry
                    .extents
                    .partition_point(|it| it.registered.start < registered);
                let (pages, extent) = entry.extents.get(at)?.cut_watched(pages)?;
                Some(RegionPart {
                    id,
                    is_writable: entry.region.is_writable,
                    pages,
                    extent,
                })
            })
    }

    /// Replaces what a region has at `new.registered` with `new`. The caller holds the region. If it has been
    /// deregistered meanwhile, this does nothing.
    pub fn replace(&mut self, id: SlabKey, new: Extent) {
        let Some(RegionEntry { extents, .. }) = self.entries.get_mut(id) else {
            return;
        };
        // The neighbours are included, since they may merge with it.
        let first = extents.partition_point(|it| it.registered.end < new.registered.start);
        let last = extents.partition_point(|it| it.registered.start <= new.registered.end);
        let (below, above) = (0..new.registered.start, new.registered.end..u64::MAX);
        let near = || extents[first..last].iter();
        let mut fresh: Vec<_> = (near().filter_map(|it| it.cut(&below)))
            .chain([new])
            .chain(near().filter_map(|it| it.cut(&above)))
            .collect();
        fresh.dedup_by(|next, extent| extent.try_merge(next));
        let old: Vec<_> = extents.splice(first..last, fresh.clone()).collect();
        // The filter is read without a lock, so the ranges that stay must be counted throughout.
        let (filter, staying) = (self.filter, || fresh.iter().filter_map(Extent::watched));
        staying().for_each(|pages| filter.add(&pages));
        old.iter().for_each(|it| self.unwatch(id, it));
        fresh.iter().for_each(|it| self.watch(id, it));
        staying().for_each(|pages| filter.remove(&pages));
    }

    /// Makes other threads' changes to `pages` wait for [`RegionTable::end_call`].
    pub fn begin_call(&mut self, pages: Range<u64>) {
        self.filter.add(&pages);
        self.in_call.push((this_thread(), pages));
    }

    pub fn end_call(&mut self, pages: Range<u64>) {
        let call = (this_thread(), pages);
        if let Some(index) = self.in_call.iter().rposition(|it| *it == call) {
            self.in_call.swap_remove(index);
            self.filter.remove(&call.1);
        }
    }

    /// Whether this thread has to wait for another thread's call on `pages`. A thread that is in a call
    /// itself never waits, which rules out a deadlock.
    pub fn must_wait(&self, pages: &Range<u64>) -> bool {
        let calls = || self.in_call.iter();
        calls().any(|(_, held)| !intersection(held, pages).is_empty())
            && calls().all(|(thread, _)| *thread != this_thread())
    }

    /// Blocks the regions of `parts`, and returns their keys for [`RegionTable::release`].
    pub fn hold<'a>(&mut self, parts: impl IntoIterator<Item = &'a RegionPart>) -> Vec<SlabKey> {
        let mut ids = Vec::from_iter(parts.into_iter().map(|part| part.id));
        ids.sort_unstable();
        ids.dedup();
        ids.iter().for_each(|id| self.hold_region(*id));
        ids
    }

    fn hold_region(&mut self, id: SlabKey) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.holds += 1;
            if entry.holds == 1 {
                entry.owner.hold(&entry.region);
            }
        }
    }

    pub fn release(&mut self, ids: &[SlabKey]) {
        for id in ids {
            if let Some(entry) = self.entries.get_mut(*id) {
                entry.holds -= 1;
                if entry.holds == 0 {
                    let RegionEntry {
                        region, extents, ..
                    } = &*entry;
                    let is_plain = extents.iter().all(|it| it.is_plain(region.is_writable));
                    (entry.owner).resume(region, (!is_plain).then_some(extents));
                }
            }
        }
        self.tell_watcher();
    }

    /// Makes any of `pages` that were shared for peers private again, so that the program's call has
    /// its usual effect on them. `held` are the regions that cover any of the pages.
    pub fn unshare(&self, held: &[SlabKey], pages: &Range<u64>) {
        let entries = || held.iter().filter_map(|id| self.entries.get(*id));
        if entries().any(|entry| entry.region.is_leased) {
            sharing::make_private(pages, || {
                entries().for_each(|entry| entry.owner.unshare(&entry.region));
            });
        }
    }
}
