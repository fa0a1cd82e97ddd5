//! Registered pages that peers map.
//!
//! A page is *shared* by putting a page of the [`PageFile`] in its place. That file has room for the
//! whole address space, and a page lies in it at its own address. So regions that overlap agree on
//! where their pages are, and a peer's views never go out of date.
//!
//! A page moves in or out only while no other region touches it, since peers and our own thread write
//! to regions at any time.

mod book;
mod file;
mod moves;
mod views;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use self::book::Book;
pub use self::file::{DMA_SLOTS, DmaDescriptor, PageFile};
use self::moves::Spare;
use super::fd::FdLock;
use super::fork::{ForkLock, ForkLockSlot, ForkLocked};
use super::thread::without_signals;
use super::{Doing, ForkGeneration};
use softverbs_model::Result;

/// Where address 0 lies in the file, past its DMA descriptors.
const BASE: u64 = 1 << 40;
/// The end of the addresses that the file has room for.
const LIMIT: u64 = 1 << 48;

/// A device that has regions.
pub trait LeaseHolder: Send + Sync {
    /// Takes back what it has told its peers of [`Sharing`], and runs `meanwhile` while nobody touches
    /// any of its regions.
    fn quiesce(&self, meanwhile: &mut dyn FnMut());
}

/// What may be done with the pages of a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseKind {
    /// They stay where they are.
    InPlace,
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
pub struct PageLease {
    pages: Range<u64>,
    terms: LeaseKind,
    sharing: Sharing,
    /// That of the book, for which `sharing` holds.
    epoch: u32,
    generation: ForkGeneration,
}

fn page() -> u64 {
    rustix::param::page_size() as u64
}

/// The pages that lie wholly in `bytes`.
fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    let (start, end) = (bytes.start.saturating_add(page() - 1), bytes.end);
    start - start % page()..end - end % page()
}

/// Registers the fork handlers that lock the leases, unless that has been done.
///
/// Handlers that are registered afterwards run while the leases are not locked: before these in the
/// parent, and after them on both sides of the fork.
pub fn register_fork_handlers() {
    // Making pages private may open a file, so the leases must be locked before the descriptors are.
    ForkGeneration::current();
    FdLock::watch();
    Book::watch();
}

/// Locks the leases with signals blocked, because a signal handler may call a hook that needs them.
fn with_book<T>(body: impl FnOnce(&mut Book) -> T) -> T {
    register_fork_handlers();
    without_signals(|| body(&mut Book::lock()))
}

/// Keeps `fork` private, by giving the program's pages back before it.
///
/// A copy for the child would not do: the pages may hold part of the heap, which other handlers, libc
/// and other threads write until the fork itself, and in the child before our handler runs.
impl ForkLocked for Book {
    fn fork_lock() -> &'static ForkLock<Self> {
        thread_local!(static FORKING: ForkLockSlot<Book> = const { ForkLockSlot::new() });
        static BOOK: ForkLock<Book> = ForkLock::new(Book::new(), &FORKING);
        &BOOK
    }

    fn before_fork(&mut self) {
        self.give_back();
    }

    fn in_child(&mut self) {
        std::mem::forget(std::mem::replace(self, Book::new()));
    }
}

/// Makes those of the program's `pages` private again that are shared, after `before` has told peers.
/// Nobody touches them through a region meanwhile.
pub fn give_back(pages: &Range<u64>, before: impl FnOnce()) {
    // A fork has given all of them back.
    if !Book::is_forking() {
        with_book(|book| book.give_back_some(pages, before));
    }
}

impl PageLease {
    /// Shares the pages of `bytes` through `page_file`, as far as `terms` allow and as it is safe.
    pub fn take(
        tenant: Weak<dyn LeaseHolder>,
        page_file: &Arc<PageFile>,
        bytes: Range<u64>,
        terms: LeaseKind,
    ) -> Self {
        let end = bytes.end.checked_next_multiple_of(page());
        let pages = bytes.start - bytes.start % page()..end.unwrap_or(u64::MAX);
        let wanted = match terms {
            LeaseKind::Fresh => pages.clone(),
            LeaseKind::InPlace | LeaseKind::Move => whole_pages(&bytes),
        };
        let (sharing, epoch) = with_book(|book| {
            book.enrol(tenant);
            if terms != LeaseKind::InPlace && !wanted.is_empty() {
                book.share(page_file, &wanted, terms == LeaseKind::Move);
            }
            let sharing = if book.is_shared(page_file, &pages) {
                Sharing::All
            } else if !wanted.is_empty() && wanted != pages && book.is_shared(page_file, &wanted) {
                Sharing::WholePages
            } else {
                Sharing::None
            };
            book.lease(&pages);
            (sharing, book.epoch)
        });
        Self {
            pages,
            terms,
            sharing,
            epoch,
            generation: ForkGeneration::current(),
        }
    }

    /// Lets `publish` tell peers what they may map. No eviction comes between the two.
    pub fn announce(&self, publish: impl FnOnce(Sharing)) {
        with_book(|book| {
            if book.epoch == self.epoch {
                publish(self.sharing);
            }
        });
    }
}

/// Zeroed memory that is shared from the start, if that can be done.
#[derive(Debug)]
pub struct SharedAllocation {
    pub lease: PageLease,
    pages: Spare,
}

impl SharedAllocation {
    pub fn new(
        tenant: Weak<dyn LeaseHolder>,
        page_file: &Arc<PageFile>,
        len: usize,
    ) -> Result<Self> {
        let pages = Spare::zeroed(len).doing("map memory")?;
        Ok(Self {
            lease: PageLease::take(tenant, page_file, pages.pages(), LeaseKind::Fresh),
            pages,
        })
    }

    pub fn words(&self) -> &[AtomicU64] {
        self.pages.words()
    }
}

impl Drop for PageLease {
    fn drop(&mut self) {
        if self.generation.is_current() {
            with_book(|book| book.release(&self.pages, self.terms == LeaseKind::Fresh));
        }
    }
}
