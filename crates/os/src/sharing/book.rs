//! The lease table: how many leases cover each page, and which page file backs the shared pages.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rangemap::RangeMap;

use super::PageFile;
use super::{LIMIT, LeaseHolder, moves};
use crate::{maps, thread};

/// A longer region is not moved, because that would take seconds.
const LONGEST: u64 = 1 << 30;
/// Each run may cost three mappings, of the 65,530 that `vm.max_map_count` allows by default.
const MOST_RUNS: usize = 8192;

pub struct Book {
    runs: RangeMap<u64, Run>,
    tenants: Vec<Weak<dyn LeaseHolder>>,
    /// How often all of the program's pages have been made private again.
    pub epoch: u32,
}

/// The state of a run of adjacent pages.
#[derive(Clone, Default, PartialEq, Eq)]
struct Run {
    leases: u32,
    home: Option<Home>,
}

/// The file that backs some shared pages.
#[derive(Clone)]
struct Home {
    page_file: Arc<PageFile>,
    /// Whether the pages hold the program's data, which must outlast the lease and be inherited by
    /// children.
    is_borrowed: bool,
}

impl PartialEq for Home {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.page_file, &other.page_file) && self.is_borrowed == other.is_borrowed
    }
}

impl Eq for Home {}

impl Run {
    fn is_in(&self, page_file: &Arc<PageFile>) -> bool {
        self.home
            .as_ref()
            .is_some_and(|home| Arc::ptr_eq(&home.page_file, page_file))
    }

    fn is_borrowed(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.is_borrowed)
    }

    fn unshare(&mut self, pages: Range<u64>) {
        match self.home.take() {
            Some(home) if home.is_borrowed => moves::restore(&home.page_file, pages),
            Some(home) => moves::discard(&home.page_file, &pages),
            None => {}
        }
    }
}

impl Book {
    pub const fn new() -> Self {
        Self {
            runs: RangeMap::new(),
            tenants: Vec::new(),
            epoch: 0,
        }
    }

    pub fn enrol(&mut self, tenant: Weak<dyn LeaseHolder>) {
        self.tenants
            .retain(|known| known.strong_count() > 0 && !known.ptr_eq(&tenant));
        self.tenants.push(tenant);
    }

    /// The runs that overlap `pages`, clipped to that range.
    fn parts(&self, pages: &Range<u64>) -> Vec<(Range<u64>, Run)> {
        let cut = |range: &Range<u64>| range.start.max(pages.start)..range.end.min(pages.end);
        let runs = self.runs.overlapping(pages);
        runs.map(|(range, run)| (cut(range), run.clone())).collect()
    }

    pub fn lease(&mut self, pages: &Range<u64>) {
        let mut parts = self.parts(pages);
        parts.extend(self.runs.gaps(pages).map(|gap| (gap, Run::default())));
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
            if run.leases == 0 || are_fresh && !run.is_borrowed() {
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
            && (!runs().any(Run::is_borrowed) || moves::are_in_place(page_file, pages))
    }

    /// Shares those of `pages` that no lease covers. Does nothing if the others are not in `page_file`,
    /// because the region could then not be mapped anyway.
    ///
    /// # Safety
    /// As for [`PageLease::take`](super::PageLease::take): with `Move` if `has_program_data`, and
    /// otherwise with `Fresh`.
    pub fn share(&mut self, page_file: &Arc<PageFile>, pages: &Range<u64>, is_borrowed: bool) {
        let gaps: Vec<_> = self.runs.gaps(pages).collect();
        let fits = pages.end <= LIMIT && self.runs.len() < MOST_RUNS;
        let has_one_home = self
            .runs
            .overlapping(pages)
            .all(|(_, run)| run.is_in(page_file));
        if gaps.is_empty() || !(fits && has_one_home && moves::make_room(page_file)) {
            return;
        }
        let enter = |gap: &Range<u64>| {
            let page_file = Arc::clone(page_file);
            let home = Some(Home {
                page_file,
                is_borrowed,
            });
            self.runs.insert(gap.clone(), Run { leases: 0, home });
        };
        if !is_borrowed {
            gaps.iter()
                .filter(|gap| moves::replace(page_file, gap))
                .for_each(enter);
        } else if pages.end - pages.start <= LONGEST {
            thread::alone(|| {
                let mappings = maps::all().unwrap_or_default();
                if gaps.iter().all(|gap| moves::is_movable(&mappings, gap)) {
                    gaps.iter()
                        .filter(|gap| moves::move_in(page_file, gap))
                        .for_each(enter);
                }
            });
        }
    }

    /// As [`super::make_private`].
    pub fn give_back_some(&mut self, pages: &Range<u64>, before: impl FnOnce()) {
        let mut borrowed = self.parts(pages);
        borrowed.retain(|(_, run)| run.is_borrowed());
        if !borrowed.is_empty() {
            before();
        }
        for (part, mut run) in borrowed {
            run.unshare(part.clone());
            self.runs.insert(part, run);
        }
    }

    /// Makes all of the program's pages private again. Their regions then work as if they had never
    /// been shared.
    pub fn give_back(&mut self) {
        let mut borrowed = self.parts(&(0..u64::MAX));
        borrowed.retain(|(_, run)| run.is_borrowed());
        if borrowed.is_empty() {
            return;
        }
        self.epoch += 1;
        let tenants: Vec<_> = self.tenants.iter().filter_map(Weak::upgrade).collect();
        quiesce(&tenants, &mut || {
            for (part, mut run) in borrowed.drain(..) {
                run.unshare(part.clone());
                self.runs.insert(part, run);
            }
        });
    }
}

fn quiesce(tenants: &[Arc<dyn LeaseHolder>], meanwhile: &mut dyn FnMut()) {
    match tenants {
        [] => meanwhile(),
        [first, rest @ ..] => first.quiesce(&mut || quiesce(rest, meanwhile)),
    }
}
