//! What the page map does before and after a call that changes the program's mappings.
//!
//! No lock is held during the call itself, which UCX and Open MPI patch to run code of their own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::retained::{self, RetainedMapping};
use super::slab::SlabKey;
use super::table::{RegionPart, RegionTable};
use super::{DeniedAccess, Extent, PageMap, TableGuard, arena_heap, heap_limit, only_watches};
use crate::maps::{self, Mapping};
use crate::protection_keys;
use softverbs_model::trace::UnmapCause;

/// What a call does to the pages in its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum PageEffect {
    /// All pages are unmapped.
    Unmap,
    /// Private pages are dropped, as by `MADV_DONTNEED`.
    Discard,
    /// Shared pages are dropped from their file, as by `MADV_REMOVE`.
    Remove,
    /// The program continues with copies of the private pages, as after a fork.
    Copy,
}

/// How a call ended. This is `struct outcome` in `hooks/memory.c`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CallOutcome {
    /// Whether the call failed and changed nothing.
    pub has_failed: bool,
    pub how: UnmapCause,
    /// How far the [held](MappingChange::hold) pages have moved, modulo 2^64.
    pub moved_by: u64,
    /// The held pages from this address on are gone.
    pub lost_from: u64,
}

impl CallOutcome {
    pub fn success(how: UnmapCause) -> Self {
        Self {
            has_failed: false,
            how,
            moved_by: 0,
            lost_from: u64::MAX,
        }
    }
}

/// Registered pages that have left their addresses.
#[derive(Clone, Debug)]
pub struct DepartedPages {
    pub pages: Range<u64>,
    pub how: UnmapCause,
    pub was_shared: bool,
}

/// Tracks one call of the program's that changes its mappings. It allocates nothing unless the call
/// affects a region.
#[derive(Default)]
pub struct MappingChange {
    /// The parts that have been retained, in their earlier state, which is restored if the call fails.
    retained_parts: Vec<RegionPart>,
    /// The mappings that retain those parts, each with the ranges of it that regions cover.
    retained: Vec<(Arc<RetainedMapping>, Vec<Range<u64>>)>,
    /// The parts that the call may move or drop. Their regions, in `held`, are blocked until it ends.
    in_call: Vec<RegionPart>,
    held: Vec<SlabKey>,
    /// The ranges on which other threads' changes wait for this call.
    begun: Vec<Range<u64>>,
    /// The pages of `in_call` that were resident or swapped, if [that was
    /// recorded](Self::record_populated).
    populated: Option<Vec<Range<u64>>>,
    is_protecting: bool,
    departed: Vec<DepartedPages>,
    counted: Option<CountedChange>,
}

/// Counts a change in [`PageMap::changes`] until it is dropped.
struct CountedChange(&'static PageMap);

impl Drop for CountedChange {
    fn drop(&mut self) {
        self.0.changes.fetch_sub(1, Release);
    }
}

/// The pages of `parts`, in order and merged.
fn runs(parts: &[RegionPart]) -> Vec<Range<u64>> {
    let mut runs = Vec::from_iter(parts.iter().map(|part| part.pages.clone()));
    runs.sort_unstable_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let touches = next.start <= run.end;
        if touches {
            run.end = run.end.max(next.end);
        }
        touches
    });
    runs
}

/// The smallest range that contains all of `parts`.
fn bounding_range(parts: &[RegionPart]) -> Option<Range<u64>> {
    let pages = parts.iter().map(|part| part.pages.clone());
    pages.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// The ranges of `runs` minus those of `others`. Both lists are in order.
fn difference(runs: &[Range<u64>], others: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    for run in runs {
        let first = others.partition_point(|other| other.end <= run.start);
        let mut start = run.start;
        for other in others[first..].iter().take_while(|it| it.start < run.end) {
            left.push(start..other.start);
            start = other.end;
        }
        left.push(start..run.end);
    }
    left.retain(|run| !run.is_empty());
    left
}

/// The pages of `parts` that are no longer mapped, or that were `populated` and no longer are.
fn dropped(parts: &[RegionPart], populated: &[Range<u64>]) -> Vec<Range<u64>> {
    let runs = runs(parts);
    let emptied = maps::populated(populated).map(|still| difference(populated, &still));
    let holes = bounding_range(parts).and_then(maps::of).map(|mappings| {
        let mapped = Vec::from_iter(mappings.into_iter().map(|it| it.range));
        difference(&runs, &mapped)
    });
    let staying = difference(&runs, &emptied.unwrap_or_default());
    difference(&runs, &difference(&staying, &holes.unwrap_or_default()))
}

/// Each mapping in `pages` that contains `wanted` parts, clipped to the range of those parts, together
/// with the parts.
fn by_mapping(
    table: &RegionTable,
    pages: &Range<u64>,
    wanted: impl Fn(&RegionPart) -> bool,
) -> Vec<(Mapping, Vec<RegionPart>)> {
    let mappings = maps::of(pages.clone()).unwrap_or_else(|| vec![Mapping::plain(pages.clone())]);
    let with_parts = |mapping: &Mapping| {
        let parts = Vec::from_iter(table.parts(&mapping.range).filter(&wanted));
        let cut = maps::within(std::slice::from_ref(mapping), bounding_range(&parts)?).next()?;
        Some((cut, parts))
    };
    mappings.iter().filter_map(with_parts).collect()
}

impl RegionPart {
    /// Whether the program still has these pages at [`RegionPart::pages`].
    fn is_the_programs(&self) -> bool {
        self.extent.retained.is_none() || self.extent.unmap_cause.is_none()
    }

    /// The part's new extent, once its pages are in `retained`.
    fn retained_in(
        &self,
        retained: Option<&Arc<RetainedMapping>>,
        how: Option<UnmapCause>,
    ) -> Extent {
        let denied = retained.map_or(DeniedAccess::empty(), |retained| retained.denied);
        Extent {
            address: retained.map_or(0, |retained| retained.address_of(self.pages.start)),
            denied: denied | self.extent.denied & DeniedAccess::KEYED,
            unmap_cause: self.extent.unmap_cause.or(how),
            retained: retained.cloned(),
            ..self.extent.clone()
        }
    }
}

impl MappingChange {
    pub fn is_empty(&self) -> bool {
        self.counted.is_none()
    }

    /// Locks the table if a region covers any of `pages`, and counts this change from then on.
    fn lock_for(&mut self, pages: &Range<u64>) -> Option<TableGuard> {
        let (table, map) = (PageMap::lock_for(pages)?, PageMap::existing()?);
        self.counted.get_or_insert_with(|| {
            map.changes.fetch_add(1, Relaxed);
            CountedChange(map)
        });
        Some(table)
    }

    /// Moves or copies the registered pages among `pages` to a mapping of ours, where their regions
    /// keep them.
    ///
    /// # Safety
    /// The program is about to make a call that has `effect` on the pages.
    pub unsafe fn retain(&mut self, pages: Range<u64>, effect: PageEffect, how: UnmapCause) {
        let Some(table) = &mut self.lock_for(&pages) else {
            return;
        };
        let parts = Vec::from_iter(table.parts(&pages).filter(RegionPart::is_the_programs));
        let Some(pages) = bounding_range(&parts) else {
            return;
        };
        let held = table.hold(&parts);
        table.unshare(&held, &pages);
        for (mapping, parts) in by_mapping(table, &pages, RegionPart::is_the_programs) {
            // SAFETY: the caller's promise. Other calls on these pages wait for our lock.
            let retained = unsafe {
                let copy = || RetainedMapping::copy(&mapping);
                match (effect, mapping.is_shared) {
                    (PageEffect::Discard | PageEffect::Copy, true)
                    | (PageEffect::Remove, false) => continue,
                    (_, true) if only_watches() => continue,
                    _ if only_watches() => None,
                    (PageEffect::Remove | PageEffect::Copy, _) => copy(),
                    (PageEffect::Unmap, true) => {
                        RetainedMapping::duplicate(&mapping, true).or_else(copy)
                    }
                    (PageEffect::Unmap | PageEffect::Discard, false) => {
                        RetainedMapping::moved(&mapping).or_else(copy)
                    }
                }
            };
            let (retained, runs) = (retained.map(Arc::new), runs(&parts));
            for part in &parts {
                table.replace(part.id, part.retained_in(retained.as_ref(), Some(how)));
            }
            self.report_departed(&runs, how, mapping.is_shared);
            self.retained
                .extend(retained.map(|retained| (retained, runs)));
            self.retained_parts.extend(parts);
        }
        table.release(&held);
    }

    /// Blocks the regions in `pages` until [`MappingChange::finish`] learns what the call did to them.
    pub fn hold(&mut self, pages: Range<u64>, may_move: bool) {
        if let Some(table) = &mut self.lock_for(&pages) {
            self.hold_in(table, &pages, may_move);
        }
    }

    fn hold_in(&mut self, table: &mut RegionTable, pages: &Range<u64>, may_move: bool) {
        let parts = Vec::from_iter(table.parts(pages).filter(RegionPart::is_the_programs));
        let held = table.hold(&parts);
        if may_move {
            table.unshare(&held, pages);
        }
        if let Some(pages) = bounding_range(&parts) {
            table.begin_call(pages.clone());
            self.begun.push(pages);
        }
        for part in &parts {
            let hidden = Extent {
                is_in_call: true,
                ..part.extent.clone()
            };
            table.replace(part.id, hidden);
        }
        self.in_call.extend(parts);
        self.held.extend(held);
    }

    /// As [`MappingChange::hold`], for `malloc_trim`, which drops free pages anywhere in glibc's heaps.
    pub fn hold_heaps(&mut self) {
        let Some(table) = &mut self.lock_for(&(0..u64::MAX)) else {
            return;
        };
        let limit = heap_limit();
        for Mapping { range, inode, .. } in maps::all().unwrap_or_default() {
            let in_arena = range.start.checked_next_multiple_of(arena_heap());
            if range.end <= limit {
                self.hold_in(table, &range, true);
            } else if let Some(start) = in_arena.filter(|start| inode == 0 && *start < range.end) {
                self.hold_in(table, &(start..range.end), false);
            }
        }
        self.read_populated();
    }

    /// Records which of the held pages are populated. For a call that does not report which pages it
    /// drops, they are compared afterwards.
    pub fn record_populated(&mut self) {
        if let Some(_table) = PageMap::existing().and_then(PageMap::lock) {
            self.read_populated();
        }
    }

    fn read_populated(&mut self) {
        self.populated = Some(maps::populated(&runs(&self.in_call)).unwrap_or_default());
    }

    /// Prepares for `pages` to be protected: their regions will use a second mapping or
    /// `/proc/self/mem`.
    pub fn protect(&mut self, pages: Range<u64>, denied: DeniedAccess) {
        let Some(table) = &mut self.lock_for(&pages).filter(|_| !only_watches()) else {
            return;
        };
        self.is_protecting = true;
        table.protecting += 1;
        let is_newly_denied = |part: &RegionPart| {
            part.extent.retained.is_none() && !part.extent.denied.contains(denied)
        };
        let parts = Vec::from_iter(table.parts(&pages).filter(is_newly_denied));
        let Some(pages) = bounding_range(&parts) else {
            return;
        };
        let held = table.hold(&parts);
        table.unshare(&held, &pages);
        for (mapping, parts) in by_mapping(table, &pages, is_newly_denied) {
            // `/proc/self/mem` does not write to a shared mapping that is read-only.
            let is_hit = |part: &RegionPart| mapping.is_shared && !denied.allows(part.is_writable);
            let duplicate =
                || RetainedMapping::duplicate(&mapping, !denied.contains(DeniedAccess::KEYED));
            let retained = parts.iter().any(is_hit).then(duplicate).flatten();
            let retained = retained.map(Arc::new);
            for part in &parts {
                let extent = match &retained {
                    Some(retained) if is_hit(part) => part.retained_in(Some(retained), None),
                    _ => Extent {
                        denied: part.extent.denied | denied,
                        ..part.extent.clone()
                    },
                };
                table.replace(part.id, extent);
            }
        }
        table.release(&held);
    }

    /// Ends the change, and returns the registered pages that have left their addresses.
    ///
    /// # Safety
    /// `outcome` says what the call has really done. Requests will use the addresses that follow from
    /// it.
    pub unsafe fn finish(mut self, outcome: CallOutcome) -> Vec<DepartedPages> {
        let map = PageMap::existing().filter(|_| !self.is_empty());
        let Some(table) = &mut map.and_then(PageMap::lock) else {
            return Vec::new();
        };
        table.protecting -= u32::from(self.is_protecting);
        let in_call = std::mem::take(&mut self.in_call);
        for part in &in_call {
            table.replace(part.id, part.extent.clone());
        }
        if outcome.has_failed {
            self.undo(table);
        } else {
            self.retained
                .iter()
                .for_each(|(retained, runs)| retained.trim(runs));
            self.follow(table, &in_call, outcome);
        }
        self.begun.drain(..).for_each(|pages| table.end_call(pages));
        table.release(&self.held);
        self.departed
    }

    fn undo(&mut self, table: &mut RegionTable) {
        let held = table.hold(&self.retained_parts);
        for (retained, _) in &self.retained {
            // SAFETY: the call has failed, and the regions are held until they have left `retained`.
            unsafe { retained.put_back() };
        }
        for part in self.retained_parts.drain(..) {
            table.replace(part.id, part.extent);
        }
        table.release(&held);
        self.departed.clear();
    }

    /// Brings the parts that were held up to date with what the call has done.
    fn follow(&mut self, table: &mut RegionTable, parts: &[RegionPart], outcome: CallOutcome) {
        let CallOutcome { how, moved_by, .. } = outcome;
        for part in parts.iter().filter(|_| moved_by != 0) {
            let mut extent = part.extent.clone();
            if extent.retained.is_none() {
                extent.address = extent.address.wrapping_add(moved_by);
            }
            let is_back = extent.address == extent.registered.start;
            extent.unmap_cause = extent.unmap_cause.or(Some(how)).filter(|_| !is_back);
            table.replace(part.id, extent);
        }
        if moved_by != 0 {
            return self.report_departed(&runs(parts), how, false);
        }
        let lost = match &self.populated {
            Some(populated) => dropped(parts, populated),
            None => Vec::from_iter(Some(outcome.lost_from..u64::MAX)),
        };
        let cut = |part: &RegionPart| {
            let first = lost.partition_point(|pages| pages.end <= part.pages.start);
            let cuts = lost[first..].iter().map_while(|pages| {
                let (pages, extent) = part.extent.cut_watched(pages)?;
                Some(RegionPart {
                    pages,
                    extent,
                    ..*part
                })
            });
            Vec::from_iter(cuts)
        };
        self.replace_lost(table, &Vec::from_iter(parts.iter().flat_map(cut)), how);
    }

    /// Gives zeroed pages to held parts whose own pages the call has freed.
    fn replace_lost(&mut self, table: &mut RegionTable, parts: &[RegionPart], how: UnmapCause) {
        let runs = runs(parts);
        let fresh =
            |run: &Range<u64>| RetainedMapping::fresh(&Mapping::plain(run.clone())).map(Arc::new);
        let retained = Vec::from_iter(runs.iter().map(fresh));
        for part in parts {
            let retained = &retained[runs.partition_point(|run| run.end <= part.pages.start)];
            table.replace(part.id, part.retained_in(retained.as_ref(), Some(how)));
        }
        self.report_departed(&runs, how, false);
    }

    fn report_departed(&mut self, runs: &[Range<u64>], how: UnmapCause, was_shared: bool) {
        self.departed.extend(runs.iter().map(|pages| DepartedPages {
            pages: pages.clone(),
            how,
            was_shared,
        }));
    }

    /// Handles a `brk` heap that has shrunk without a hook seeing it: the regions above the new break
    /// get zeroed pages.
    pub fn after_trim(how: UnmapCause) -> Vec<DepartedPages> {
        let mut change = Self::default();
        if let Some(table) = &mut PageMap::lock_for(&(0..u64::MAX)) {
            let trimmed = table.take_trimmed();
            let parts = Vec::from_iter(table.parts(&trimmed).filter(RegionPart::is_the_programs));
            let held = table.hold(&parts);
            change.replace_lost(table, &parts, how);
            table.release(&held);
        }
        change.departed
    }

    /// After `mprotect` or a new shared mapping, lets regions use `pages` directly again where they
    /// can. Returns the pages that are back at their registered addresses.
    pub fn refresh(pages: Range<u64>) -> Vec<Range<u64>> {
        let is_indirect =
            |part: &RegionPart| part.extent.retained.is_some() || !part.extent.denied.is_empty();
        let table = PageMap::lock_for(&pages);
        let Some(table) = &mut table.filter(|it| it.parts(&pages).any(|part| is_indirect(&part)))
        else {
            return Vec::new();
        };
        let (mut changed, mut returned) = (Vec::new(), Vec::new());
        let is_settled = table.protecting == 0;
        for mapping in maps::of(pages).unwrap_or_default() {
            for mut part in table.parts(&mapping.range).filter(is_indirect) {
                let (denied, old) = (DeniedAccess::of(&mapping), part.extent.clone());
                match &old.retained {
                    None if is_settled => {
                        part.extent.denied = denied | old.denied & DeniedAccess::KEYED
                    }
                    Some(retained)
                        if retained.is_same_page(old.address, &mapping, part.pages.start) =>
                    {
                        returned.extend(old.unmap_cause.map(|_| part.pages.clone()));
                        part.extent.unmap_cause = None;
                        if is_settled && denied.allows(part.is_writable) {
                            part.extent = Extent::new(old.registered.clone());
                            part.extent.denied = denied;
                            (part.extent.denied)
                                .set(DeniedAccess::KEYED, protection_keys::has_key(&mapping));
                        }
                    }
                    _ => {}
                }
                let state = |it: &Extent| (it.address, it.denied, it.unmap_cause);
                changed.extend((state(&part.extent) != state(&old)).then_some(part));
            }
        }
        let held = table.hold(&changed);
        (changed.into_iter()).for_each(|part| table.replace(part.id, part.extent));
        table.release(&held);
        returned
    }

    /// If regions cover some of `pages`, applies `MADV_FREE` only to the others and returns true. The
    /// kernel would not reclaim a page that an adapter has pinned.
    ///
    /// # Safety
    /// The program has asked for that advice.
    pub unsafe fn free_lazily(pages: Range<u64>) -> bool {
        let Some(table) = PageMap::lock_for(&pages) else {
            return false;
        };
        let parts = Vec::from_iter(table.parts(&pages).filter(RegionPart::is_the_programs));
        for gap in difference(std::slice::from_ref(&pages), &runs(&parts)) {
            // SAFETY: the caller's promise.
            unsafe { retained::free_lazily(&gap) };
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_leaves_what_only_the_first_list_has() {
        let left = difference(&[0..10, 20..30, 40..50], &[2..4, 8..22, 40..50]);
        assert_eq!(left, [0..2, 4..8, 22..30]);
    }
}
