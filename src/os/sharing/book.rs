//! Which pages leases touch, and where those of them lie that are shared.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rangemap::RangeMap;

use super::{LIMIT, Tenant, moves};
use crate::os::arena::Arena;
use crate::os::{maps, thread};

/// A longer region is left alone: moving it would take seconds.
const LONGEST: u64 = 1 << 30;
/// Each run may cost three of the 65,530 mappings that a process usually gets.
const MOST_RUNS: usize = 8192;

pub struct Book {
    runs: RangeMap<u64, Run>,
    tenants: Vec<Weak<dyn Tenant>>,
    /// How often all of the program's pages have been given back.
    pub epoch: u32,
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Run {
    leases: u32,
    home: Option<Home>,
}

/// Where shared pages lie.
#[derive(Clone)]
struct Home {
    arena: Arc<Arena>,
    /// Whether they hold a program's own data, which must outlast the lease and reach its children.
    is_borrowed: bool,
}

impl PartialEq for Home {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.arena, &other.arena) && self.is_borrowed == other.is_borrowed
    }
}

impl Eq for Home {}

impl Run {
    fn is_in(&self, arena: &Arc<Arena>) -> bool {
        self.home
            .as_ref()
            .is_some_and(|home| Arc::ptr_eq(&home.arena, arena))
    }

    fn is_borrowed(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.is_borrowed)
    }

    fn unshare(&mut self, pages: Range<u64>) {
        match self.home.take() {
            Some(home) if home.is_borrowed => moves::restore(&home.arena, pages),
            Some(home) => moves::discard(&home.arena, &pages),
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

    pub fn enrol(&mut self, tenant: Weak<dyn Tenant>) {
        self.tenants
            .retain(|known| known.strong_count() > 0 && !known.ptr_eq(&tenant));
        self.tenants.push(tenant);
    }

    /// The runs in `pages`, cut to them.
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

    /// Fresh pages are unmapped after their lease, whatever else touches their addresses.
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

    /// Whether all of `pages` lie in `arena`. A program may have unmapped its own since they were moved.
    pub fn is_shared(&self, arena: &Arc<Arena>, pages: &Range<u64>) -> bool {
        let runs = || self.runs.overlapping(pages).map(|(_, run)| run);
        self.runs.gaps(pages).next().is_none()
            && runs().all(|run| run.is_in(arena))
            && (!runs().any(Run::is_borrowed) || moves::are_in_place(arena, pages))
    }

    /// Shares those of `pages` that no lease touches, unless the rest will stay private anyway.
    pub fn share(&mut self, arena: &Arc<Arena>, pages: &Range<u64>, is_borrowed: bool) {
        let gaps: Vec<_> = self.runs.gaps(pages).collect();
        let fits = pages.end <= LIMIT && self.runs.len() < MOST_RUNS;
        let has_one_home = self
            .runs
            .overlapping(pages)
            .all(|(_, run)| run.is_in(arena));
        if gaps.is_empty() || !(fits && has_one_home && moves::make_room(arena)) {
            return;
        }
        let enter = |gap: &Range<u64>| {
            let arena = Arc::clone(arena);
            let home = Some(Home { arena, is_borrowed });
            self.runs.insert(gap.clone(), Run { leases: 0, home });
        };
        if !is_borrowed {
            gaps.iter()
                .filter(|gap| moves::replace(arena, gap))
                .for_each(enter);
        } else if pages.end - pages.start <= LONGEST {
            thread::alone(|| {
                let mappings = maps::all().unwrap_or_default();
                if gaps.iter().all(|gap| moves::is_movable(&mappings, gap)) {
                    gaps.iter()
                        .filter(|gap| moves::move_in(arena, gap))
                        .for_each(enter);
                }
            });
        }
    }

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

    /// Makes all of the program's pages private again. Their regions go on as if they had been left alone.
    pub fn give_back(&mut self) {
        let mut borrowed = self.parts(&(0..u64::MAX));
        borrowed.retain(|(_, run)| run.is_borrowed());
        if borrowed.is_empty() {
            return;
        }
        self.epoch += 1;
        let tenants: Vec<_> = self.tenants.iter().filter_map(Weak::upgrade).collect();
        evict(&tenants, &mut || {
            for (part, mut run) in borrowed.drain(..) {
                run.unshare(part.clone());
                self.runs.insert(part, run);
            }
        });
    }
}

fn evict(tenants: &[Arc<dyn Tenant>], meanwhile: &mut dyn FnMut()) {
    match tenants {
        [] => meanwhile(),
        [first, rest @ ..] => first.evict(&mut || evict(rest, meanwhile)),
    }
}
