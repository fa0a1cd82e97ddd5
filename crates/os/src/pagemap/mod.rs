//! The page map: where the pages of each region of this process are now.
//!
//! An adapter's driver pins pages, so a region keeps them whatever the program does to their addresses.
//! Here a region is a list of [`Extent`]s. The hooks wrap each call that would take pages away in a
//! [`MappingChange`], which moves the pages to a mapping of ours first.

mod change;
mod direct_copy;
mod extent;
mod glibc;
mod index;
pub mod pool;
mod proc_mem;
mod retained;
mod slab;
mod table;

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub use self::change::{CallOutcome, DepartedPages, MappingChange, PageEffect};
pub(crate) use self::direct_copy::copy_directly;
pub use self::extent::{DeniedAccess, Extent};
pub use self::glibc::arena_heap;
use self::index::AddressFilter;
pub use self::proc_mem::ProcMem;
use self::slab::SlabKey;
use self::table::RegionTable;
use super::pages::raw::page_size;
use super::wait::Backoff;
use super::{ForkGeneration, lock, protection_keys};

/// A device that has regions. Its methods are called under the lock of the page map.
pub trait RegionOwner: Send + Sync {
    /// Blocks new accesses to a region, and waits for those in progress.
    fn hold(&self, region: &RegionInfo);
    /// Stops peers from mapping a region that is held.
    fn unshare(&self, region: &RegionInfo);
    /// Unblocks a region. `extents` is `None` if its pages are still as they were registered.
    fn resume(&self, region: &RegionInfo, extents: Option<&[Extent]>);
}

/// What the page map knows of a region, besides its pages.
#[derive(Clone, Copy, Debug)]
pub struct RegionInfo {
    /// The key by which the owner knows the region.
    pub key: u32,
    pub is_writable: bool,
    pub has_windows: bool,
    /// Whether its pages may have been [moved to the page file](super::sharing).
    pub is_leased: bool,
}

/// A callback that tells the hooks whether the process has regions, and an upper bound on the addresses
/// of those in the `brk` heap.
pub type RegionWatcher = extern "C" fn(bool, u64);

static WATCHER: OnceLock<RegionWatcher> = OnceLock::new();

/// Whether a real adapter pins the regions' pages, so that the page map need not keep them.
static ONLY_WATCHES: AtomicBool = AtomicBool::new(false);

/// From now on the page map says which private pages leave their addresses, and does not move or copy
/// any. Shared mappings, which may be a GPU's memory, are left alone.
pub fn only_watch() {
    ONLY_WATCHES.store(true, Relaxed);
}

fn only_watches() -> bool {
    ONLY_WATCHES.load(Relaxed)
}

pub fn set_watcher(watcher: RegionWatcher) {
    WATCHER.get_or_init(|| watcher);
}

/// The page map of one process. It is not locked across a fork, because allocators call into it under
/// locks that their own fork handlers take. A forked child makes a new one instead.
struct PageMap {
    generation: ForkGeneration,
    /// A child of a direct `fork` system call runs no fork handler, so only its process id differs.
    pid: rustix::process::Pid,
    filter: &'static AddressFilter,
    /// The thread that holds the lock, or 0. A signal handler on that thread must not wait for the
    /// lock.
    holder: AtomicUsize,
    table: Mutex<RegionTable>,
    /// How many calls on registered pages have begun and not ended. It is raised only under the lock.
    changes: AtomicUsize,
}

static CURRENT: AtomicPtr<PageMap> = AtomicPtr::new(std::ptr::null_mut());

impl PageMap {
    fn existing() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a box that `current` has leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }.filter(|map| map.generation.is_current())
    }

    fn current() -> &'static Self {
        loop {
            let known = CURRENT.load(Acquire);
            if let Some(map) = Self::existing() {
                return map;
            }
            let filter = &*Box::leak(Box::default());
            let new = Box::leak(Box::new(Self {
                generation: ForkGeneration::current(),
                pid: rustix::process::getpid(),
                filter,
                holder: AtomicUsize::new(0),
                table: Mutex::new(RegionTable::new(filter)),
                changes: AtomicUsize::new(0),
            }));
            // If another thread was first, this one stays unused.
            let _ = CURRENT.compare_exchange(known, new, AcqRel, Acquire);
        }
    }

    /// Locks the table if a region covers any of `pages`, after waiting for other threads' calls on
    /// them. If no region does, nothing is allocated.
    fn lock_for(pages: &Range<u64>) -> Option<TableGuard> {
        let map = Self::existing().filter(|map| map.filter.may_have(pages))?;
        let mut backoff = Backoff::default();
        loop {
            let table = map.lock()?;
            let must_wait = table.must_wait(pages);
            ((must_wait || table.has(pages)) && map.pid == rustix::process::getpid())
                .then_some(())?;
            if !must_wait {
                return Some(table);
            }
            drop(table);
            backoff.sleep();
        }
    }

    fn is_held_here(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    /// Locks the table. Returns `None` in a signal handler that has interrupted the lock's holder.
    fn lock(&'static self) -> Option<TableGuard> {
        const YIELDS: usize = 100;
        let me = this_thread();
        let mut backoff = Backoff::default();
        for tries in 0.. {
            match self.holder.compare_exchange(0, me, Acquire, Relaxed) {
                Ok(_) => break,
                Err(holder) if holder == me => return None,
                Err(_) if tries < YIELDS => rustix::thread::sched_yield(),
                Err(_) => backoff.sleep(),
            }
        }
        Some(self.guard())
    }

    fn try_lock(&'static self) -> Option<TableGuard> {
        let taken = (self.holder).compare_exchange(0, this_thread(), Acquire, Relaxed);
        taken.ok().map(|_| self.guard())
    }

    /// The guard of a thread that has become the holder.
    fn guard(&'static self) -> TableGuard {
        TableGuard {
            table: lock(&self.table),
            _holder: HolderGuard(&self.holder),
        }
    }
}

fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Boxes a value with memory from the [`pool`].
pub fn boxed<T>(value: T) -> Box<T> {
    let _table = PageMap::existing().and_then(PageMap::lock);
    Box::new(value)
}

struct TableGuard {
    table: MutexGuard<'static, RegionTable>,
    _holder: HolderGuard,
}

/// Clears [`PageMap::holder`] when it is dropped, which is after the table's mutex is released.
struct HolderGuard(&'static AtomicUsize);

impl Drop for HolderGuard {
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl Deref for TableGuard {
    type Target = RegionTable;

    fn deref(&self) -> &RegionTable {
        &self.table
    }
}

impl DerefMut for TableGuard {
    fn deref_mut(&mut self) -> &mut RegionTable {
        &mut self.table
    }
}

/// Keeps a region in the page map until this is dropped. Pages that the program has given up are freed
/// with the last region that covers them.
#[derive(Debug)]
pub struct PinnedPages {
    id: SlabKey,
    generation: ForkGeneration,
}

impl PinnedPages {
    /// Returns `None` in a signal handler that has interrupted the page map.
    pub fn new(owner: Arc<dyn RegionOwner>, region: RegionInfo, bytes: Range<u64>) -> Option<Self> {
        let (map, pages) = (PageMap::current(), pages_of(bytes));
        let mut table = map.lock()?;
        let id = table.enter(owner, region, pages.clone());
        if !only_watches() {
            table.mark_keyed(id, protection_keys::keyed_parts(&pages));
        }
        Some(Self {
            id,
            generation: map.generation,
        })
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // The entry may hold the last reference to its device, so it is dropped after the lock.
            let entry = PageMap::current()
                .lock()
                .map(|mut table| table.remove(self.id));
            drop(entry);
        }
    }
}

/// The pages that `bytes` touch.
pub fn pages_of(bytes: Range<u64>) -> Range<u64> {
    bytes.start - bytes.start % page_size()..bytes.end.next_multiple_of(page_size())
}

fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The end of the last page of the `brk` heap.
fn heap_limit() -> u64 {
    // SAFETY: the kernel refuses a break of 0, changes nothing, and returns the current break.
    (unsafe { libc::syscall(libc::SYS_brk, 0usize) } as u64).next_multiple_of(page_size())
}

/// Whether the thread may be in a signal handler. A handler blocks its own signal by default, so this
/// checks whether any signal is blocked.
pub fn may_be_in_handler() -> bool {
    let mut blocked = std::mem::MaybeUninit::<libc::sigset_t>::zeroed();
    // SAFETY: the first call changes no mask and fills the set, which the others read.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), blocked.as_mut_ptr());
        (1..=libc::SIGRTMAX()).any(|signal| libc::sigismember(blocked.as_ptr(), signal) == 1)
    }
}
