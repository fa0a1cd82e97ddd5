//! Registered pages that peers map.
//!
//! A page is *shared* by putting a page of the arena's file in its place. That file has room for the
//! whole address space, and a page lies in it at its own address. So regions that overlap agree on
//! where their pages are, and a peer's [`Views`] never go out of date.
//!
//! A page moves in or out only while no other region touches it, since peers and our own thread write
//! to regions at any time.

mod fork;
mod moves;
mod views;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};

use rangemap::RangeMap;

use self::moves::Spare;
pub use self::views::Views;
use super::arena::Arena;
use super::{Doing, Generation, lock, maps, thread};
use crate::model::Result;

/// Where address 0 lies in the file, past all that an arena can hold.
const BASE: u64 = 1 << 40;
/// The end of the addresses that the file has room for.
const LIMIT: u64 = 1 << 48;
/// A longer region is left alone: moving it would take seconds.
const LONGEST: u64 = 1 << 30;
/// Each run may cost two of the 65,530 mappings that a process usually gets.
const MOST_RUNS: usize = 8192;

static BOOK: Mutex<Book> = Mutex::new(RangeMap::new());

/// The pages that leases touch.
type Book = RangeMap<u64, Run>;

#[derive(Clone, PartialEq, Eq)]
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

/// What may be done with the pages of a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// They stay where they are.
    Leave,
    /// The whole ones among them may be moved, with their contents.
    Move,
    /// They are a mapping of their own, which nothing has used yet, and nothing uses after the lease.
    Fresh,
}

/// Which of a region's bytes are shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    None,
    WholePages,
    All,
}

impl Sharing {
    #[inline]
    pub fn of(self, bytes: Range<u64>) -> Range<u64> {
        match self {
            Self::None => 0..0,
            Self::WholePages => whole_pages(&bytes),
            Self::All => bytes,
        }
    }
}

/// Says that a region touches some pages.
#[derive(Debug)]
pub struct Lease {
    pages: Range<u64>,
    sharing: Sharing,
    generation: Generation,
}

fn page() -> u64 {
    rustix::param::page_size() as u64
}

/// The pages that lie wholly in `bytes`.
fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    let (start, end) = (bytes.start.saturating_add(page() - 1), bytes.end);
    start - start % page()..end - end % page()
}

fn book() -> MutexGuard<'static, Book> {
    fork::watch();
    lock(&BOOK)
}

impl Lease {
    /// Shares the pages of `bytes` through `arena`, as far as `terms` allow and as it is safe.
    pub fn take(arena: &Arc<Arena>, bytes: Range<u64>, terms: Terms) -> Self {
        let end = bytes.end.checked_next_multiple_of(page());
        let pages = bytes.start - bytes.start % page()..end.unwrap_or(u64::MAX);
        let book = &mut *book();
        let wanted = match terms {
            Terms::Fresh => pages.clone(),
            Terms::Leave | Terms::Move => whole_pages(&bytes),
        };
        if terms != Terms::Leave
            && !wanted.is_empty()
            && wanted.end <= LIMIT
            && book.len() < MOST_RUNS
        {
            share(book, arena, &wanted, terms == Terms::Move);
        }
        let sharing = match () {
            () if is_shared(book, arena, &pages) => Sharing::All,
            () if !wanted.is_empty() && wanted != pages && is_shared(book, arena, &wanted) => {
                Sharing::WholePages
            }
            () => Sharing::None,
        };
        let unknown = Run {
            leases: 0,
            home: None,
        };
        let mut runs = parts(book, &pages);
        runs.extend(book.gaps(&pages).map(|gap| (gap, unknown.clone())));
        for (part, run) in runs {
            book.insert(
                part,
                Run {
                    leases: run.leases + 1,
                    ..run
                },
            );
        }
        Self {
            pages,
            sharing,
            generation: Generation::current(),
        }
    }

    pub fn sharing(&self) -> Sharing {
        self.sharing
    }
}

/// Zeroed memory that is shared from the start, if that can be done.
#[derive(Debug)]
pub struct Allocation {
    lease: Lease,
    pages: Spare,
}

impl Allocation {
    pub fn new(arena: &Arc<Arena>, len: usize) -> Result<Self> {
        let pages = Spare::zeroed(len).doing("map memory")?;
        Ok(Self {
            lease: Lease::take(arena, pages.pages(), Terms::Fresh),
            pages,
        })
    }

    pub fn words(&self) -> &[AtomicU64] {
        self.pages.words()
    }

    pub fn sharing(&self) -> Sharing {
        self.lease.sharing
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        let book = &mut *book();
        for (part, run) in parts(book, &self.pages) {
            if run.leases > 1 {
                book.insert(
                    part,
                    Run {
                        leases: run.leases - 1,
                        ..run
                    },
                );
                continue;
            }
            book.remove(part.clone());
            match run.home {
                Some(Home {
                    arena,
                    is_borrowed: true,
                }) => moves::restore(&arena, part),
                Some(Home { arena, .. }) => moves::discard(&arena, &part),
                None => {}
            }
        }
    }
}

/// The runs in `pages`, cut to them.
fn parts(book: &Book, pages: &Range<u64>) -> Vec<(Range<u64>, Run)> {
    let cut = |(range, run): (&Range<u64>, &Run)| {
        (
            range.start.max(pages.start)..range.end.min(pages.end),
            run.clone(),
        )
    };
    book.overlapping(pages).map(cut).collect()
}

fn is_at(run: &Run, arena: &Arc<Arena>) -> bool {
    run.home
        .as_ref()
        .is_some_and(|home| Arc::ptr_eq(&home.arena, arena))
}

/// Whether all of `pages` lie in `arena`. A program may have unmapped its own since they were moved.
fn is_shared(book: &Book, arena: &Arc<Arena>, pages: &Range<u64>) -> bool {
    let runs = || book.overlapping(pages).map(|(_, run)| run);
    let is_borrowed = |run: &Run| run.home.as_ref().is_some_and(|home| home.is_borrowed);
    let are_in_place = || {
        let found = moves::in_file(&maps::all().unwrap_or_default(), arena, pages.clone());
        found
            .iter()
            .map(|part| part.range.end - part.range.start)
            .sum::<u64>()
            == pages.end - pages.start
    };
    book.gaps(pages).next().is_none()
        && runs().all(|run| is_at(run, arena))
        && (!runs().any(is_borrowed) || are_in_place())
}

/// Shares those of `pages` that no lease touches, unless the rest will stay private anyway.
fn share(book: &mut Book, arena: &Arc<Arena>, pages: &Range<u64>, is_borrowed: bool) {
    let gaps: Vec<_> = book.gaps(pages).collect();
    if gaps.is_empty()
        || !book.overlapping(pages).all(|(_, run)| is_at(run, arena))
        || !moves::make_room(arena)
    {
        return;
    }
    let mut enter = |gap: &Range<u64>| {
        let home = Some(Home {
            arena: Arc::clone(arena),
            is_borrowed,
        });
        book.insert(gap.clone(), Run { leases: 0, home });
    };
    if !is_borrowed {
        return gaps
            .iter()
            .filter(|gap| moves::replace(arena, gap))
            .for_each(enter);
    }
    if pages.end - pages.start <= LONGEST {
        thread::alone(|| {
            let mappings = maps::all().unwrap_or_default();
            if gaps.iter().all(|gap| moves::is_movable(&mappings, gap)) {
                gaps.iter()
                    .filter(|gap| moves::move_in(arena, gap))
                    .for_each(&mut enter);
            }
        });
    }
}
