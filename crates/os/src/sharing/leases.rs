//! The lease table: how many leases cover each page, and which page file backs the shared pages.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rangemap::RangeMap;

use super::PageFile;
use super::{LIMIT, LeaseHolder, moves};
use crate::{maps, thread};

/// A longer region is not moved, because that would take seconds.
const MAX_MOVED_LEN: u64 = 1 << 30;
/// Each run may cost three mappings, of the 65,530 that `vm.max_map_count` allows by default.
const MAX_RUNS: usize = 8192;

pub struct LeaseTable {
    runs: RangeMap<u64, LeaseRun>,
    holders: Vec<Weak<dyn LeaseHolder>>,
    /// How often all of the program's pages have been made private again.
    pub epoch: u32,
}

/// The state of a run of adjacent pages.
#[derive(Clone, Default, PartialEq, Eq)]
struct LeaseRun {
    leases: u32,
    backing: Option<SharedBacking>,
}

/// The file that backs some shared pages.
#[derive(Clone)]
struct SharedBacking {
    page_file: Arc<PageFile>,
    /// Whether the pages hold the program's data, which must outlast the lease and be inherited by
    /// children.
    has_program_data: bool,
}

impl PartialEq for SharedBacking {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.page_file, &other.page_file)
            && self.has_program_data == other.has_program_data
    }
}

impl Eq for SharedBacking {}

impl LeaseRun {
    fn is_in(&self, page_file: &Arc<PageFile>) -> bool {
        self.backing
            .as_ref()
            .is_some_and(|backing| Arc::ptr_eq(&backing.page_file, page_file))
    }

    fn has_program_data(&self) -> bool {
        self.backing
            .as_ref()
            .is_some_and(|backing| backing.has_program_data)
    }

    fn unshare(&mut self, pages: Range<u64>) {
        match self.backing.take() {
            Some(backing) if backing.has_program_data => moves::restore(&backing.page_file, pages),
            Some(backing) => moves::discard(&backing.page_file, &pages),
            None => {}
        }
    }
}

impl LeaseTable {
    pub const fn new() -> Self {
        Self {
            runs: RangeMap::new(),
            holders: Vec::new(),
            epoch: 0,
        }
    }

    pub fn add_holder(&mut self, holder: Weak<dyn LeaseHolder>) {
        self.holders
            .retain(|known| known.strong_count() > 0 && !known.ptr_eq(&holder));
        self.holders.push(holder);
    }

    /// The runs that overlap `pages`, clipped to that range.
    fn parts(&self, pages: &Range<u64>) -> Vec<(Range<u64>, LeaseRun)> {
        let cut = |range: &Range<u64>| range.start.max(pages.start)..range.end.min(pages.end);
        let runs = self.runs.overlapping(pages);
        runs.map(|(range, run)| (cut(range), run.clone())).collect()
    }

    pub fn lease(&mut self, pages: &Range<u64>) {
        let mut parts = self.parts(pages);
        parts.extend(self.runs.gaps(pages).map(|gap| (gap, LeaseRun::default())));
        for (part, mut run) in parts {
            run.leases += 1;
            self.runs.insert(part, run);
        }
    }

    /// Ends one lease on `pages`, and unshares those that no other lease covers. Fresh pages are always
    /// unshared, because their owner unmaps them next.
    pub fn release(&mut self, pages: &Range<u64>, are_fresh: bool) {
        for (part, mut run) in self.parts(pages) {
            run.leases -= 1;
            if run.leases == 0 || are_fresh && !run.has_program_data() {
                run.unshare(part.clone());
            }
            match run.leases {
                0 => self.runs.remove(part),
                _ => self.runs.insert(part, run),
            }
        }
    }

    /// Whether all of `pages` are backed by `page_file`. The program may have unmapped its pages since
    /// they were moved, so those are checked with the kernel.
    pub fn is_shared(&self, page_file: &Arc<PageFile>, pages: &Range<u64>) -> bool {
        let runs = || self.runs.overlapping(pages).map(|(_, run)| run);
        self.runs.gaps(pages).next().is_none()
            && runs().all(|run| run.is_in(page_file))
            && (!runs().any(LeaseRun::has_program_data) || moves::are_in_place(page_file, pages))
    }

    /// Shares those of `pages` that no lease covers. Does nothing if the others are not in `page_file`,
    /// because the region could then not be mapped anyway.
    ///
    /// # Safety
    /// As for [`PageLease::take`](super::PageLease::take): with `Move` if `has_program_data`, and
    /// otherwise with `Fresh`.
    pub unsafe fn share(
        &mut self,
        page_file: &Arc<PageFile>,
        pages: &Range<u64>,
        has_program_data: bool,
    ) {
        let gaps: Vec<_> = self.runs.gaps(pages).collect();
        let fits = pages.end <= LIMIT && self.runs.len() < MAX_RUNS;
        let has_one_file = self
            .runs
            .overlapping(pages)
            .all(|(_, run)| run.is_in(page_file));
        if gaps.is_empty() || !(fits && has_one_file && moves::extend_file(page_file)) {
            return;
        }
        let enter = |gap: &Range<u64>| {
            let page_file = Arc::clone(page_file);
            let backing = Some(SharedBacking {
                page_file,
                has_program_data,
            });
            self.runs
                .insert(gap.clone(), LeaseRun { leases: 0, backing });
        };
        if !has_program_data {
            gaps.iter()
                // SAFETY: the caller's promise.
                .filter(|gap| unsafe { moves::replace(page_file, gap) })
                .for_each(enter);
        } else if pages.end - pages.start <= MAX_MOVED_LEN {
            thread::alone(|| {
                let mappings = maps::all().unwrap_or_default();
                if gaps.iter().all(|gap| moves::is_movable(&mappings, gap)) {
                    gaps.iter()
                        // SAFETY: this thread is alone, the gaps are movable, and no lease covers them.
                        .filter(|gap| unsafe { moves::move_in(page_file, gap) })
                        .for_each(enter);
                }
            });
        }
    }

    /// As [`super::make_private`].
    pub fn make_private(&mut self, pages: &Range<u64>, before: impl FnOnce()) {
        let mut program_runs = self.parts(pages);
        program_runs.retain(|(_, run)| run.has_program_data());
        if !program_runs.is_empty() {
            before();
        }
        for (part, mut run) in program_runs {
            run.unshare(part.clone());
            self.runs.insert(part, run);
        }
    }

    /// Makes all of the program's pages private again. Their regions then work as if they had never
    /// been shared.
    pub fn make_all_private(&mut self) {
        let mut program_runs = self.parts(&(0..u64::MAX));
        program_runs.retain(|(_, run)| run.has_program_data());
        if program_runs.is_empty() {
            return;
        }
        self.epoch += 1;
        let holders: Vec<_> = self.holders.iter().filter_map(Weak::upgrade).collect();
        quiesce(&holders, &mut || {
            for (part, mut run) in program_runs.drain(..) {
                run.unshare(part.clone());
                self.runs.insert(part, run);
            }
        });
    }
}

fn quiesce(holders: &[Arc<dyn LeaseHolder>], meanwhile: &mut dyn FnMut()) {
    match holders {
        [] => meanwhile(),
        [first, rest @ ..] => first.quiesce(&mut || quiesce(rest, meanwhile)),
    }
}
