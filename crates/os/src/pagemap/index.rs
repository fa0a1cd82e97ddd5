//! Finding the extents that overlap a range, at a cost that does not grow with those elsewhere.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::slab::SlabKey;

/// Identifies an extent by its region and the address at which it was registered.
pub type ExtentKey = (SlabKey, u64);

/// A counting filter that rules most ranges out without a lock. It counts the extents in each 64 MiB of
/// addresses, and ranges that are 64 GiB apart share a count.
pub struct AddressFilter([AtomicU32; 1024]);

impl Default for AddressFilter {
    fn default() -> Self {
        Self([const { AtomicU32::new(0) }; _])
    }
}

impl AddressFilter {
    fn counts(&self, pages: &Range<u64>) -> impl Iterator<Item = &AtomicU32> {
        let granules = (pages.start >> 26..=(pages.end - 1) >> 26).take(self.0.len());
        granules.map(|granule| &self.0[granule as usize % self.0.len()])
    }

    pub fn add(&self, pages: &Range<u64>) {
        self.counts(pages)
            .for_each(|it| _ = it.fetch_add(1, Relaxed));
    }

    pub fn remove(&self, pages: &Range<u64>) {
        self.counts(pages)
            .for_each(|it| _ = it.fetch_sub(1, Relaxed));
    }

    pub fn may_have(&self, pages: &Range<u64>) -> bool {
        !pages.is_empty() && self.counts(pages).any(|count| count.load(Relaxed) != 0)
    }
}

/// An interval index, ordered by size class and then by start. A range of class `n` is at most `2^n`
/// bytes long, so a search in that class looks back no further than that.
pub struct ExtentIndex {
    ends: BTreeMap<(u64, ExtentKey), u64>,
    filter: &'static AddressFilter,
}

fn class(pages: &Range<u64>) -> u32 {
    (pages.end - pages.start).next_power_of_two().ilog2()
}

/// User addresses have at most 57 bits, so the bits above hold the class.
const CLASS_SHIFT: u32 = 57;
const ADDRESS: u64 = (1 << CLASS_SHIFT) - 1;

fn key(class: u32, address: u64, extent: ExtentKey) -> (u64, ExtentKey) {
    (
        u64::from(class) << CLASS_SHIFT | address.min(ADDRESS),
        extent,
    )
}

impl ExtentIndex {
    pub fn new(filter: &'static AddressFilter) -> Self {
        Self {
            ends: BTreeMap::new(),
            filter,
        }
    }

    pub fn insert(&mut self, pages: &Range<u64>, extent: ExtentKey) {
        (self.ends).insert(key(class(pages), pages.start, extent), pages.end);
        self.filter.add(pages);
    }

    pub fn remove(&mut self, pages: &Range<u64>, extent: ExtentKey) {
        self.ends.remove(&key(class(pages), pages.start, extent));
        self.filter.remove(pages);
    }

    fn classes(&self) -> impl Iterator<Item = u32> {
        let from = |class| {
            let ((first, _), _) = self.ends.range(key(class, 0, (0, 0))..).next()?;
            Some((first >> CLASS_SHIFT) as u32)
        };
        std::iter::successors(from(0), move |class| from(class + 1))
    }

    pub fn overlapping(&self, pages: &Range<u64>) -> impl Iterator<Item = ExtentKey> {
        let Range { start, end } = *pages;
        self.classes().flat_map(move |class| {
            let key = |address| key(class, address, (0, 0));
            let near = key(start.saturating_sub(1 << class))..key(end.max(start));
            (self.ends.range(near))
                .filter(move |(_, end)| start < **end)
                .map(|((_, extent), _)| *extent)
        })
    }

    /// An upper bound on the ends of the ranges that begin below `limit`.
    pub fn bound_below(&self, limit: u64) -> u64 {
        let last = |class: u32| {
            let below = key(class, 0, (0, 0))..key(class, limit, (0, 0));
            Some((self.ends.range(below).next_back()?.0.0 & ADDRESS) + (1 << class))
        };
        self.classes().filter_map(last).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_a_scan_finds() {
        let filter = &*Box::leak(Box::default());
        let mut index = ExtentIndex::new(filter);
        let range = |n: u64| n * 7919 % 1000..n * 7919 % 1000 + 1 + n * n % 300;
        (0..400).for_each(|n| index.insert(&range(n), (n, 0)));
        (200..400).for_each(|n| index.remove(&range(n), (n, 0)));
        for asked in (400..600).map(range) {
            let mut found = Vec::from_iter(index.overlapping(&asked).map(|(n, _)| n));
            found.sort();
            let overlaps = |n: &u64| range(*n).start < asked.end && asked.start < range(*n).end;
            assert_eq!(found, Vec::from_iter((0..200).filter(overlaps)));
        }
        assert!(filter.may_have(&(0..1)) && !filter.may_have(&(1 << 26..1 << 27)));
    }
}
