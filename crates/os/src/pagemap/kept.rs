//! Mappings of our own, for registered pages that the program gives away.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::{DeniedAccess, ProcMem, page};
use crate::maps::Mapping;
use crate::random;

/// The kernel would choose a hole that the program has just made, and may mean to fill again. Heaps,
/// stacks, libraries and sanitizers all keep away from this range.
const ZONE: Range<u64> = 0x2000_0000_0000..0x4000_0000_0000;
/// What one page of a page table maps. `mremap` moves such tables whole if both sides are aligned.
const TABLE: u64 = 2 << 20;

#[derive(Debug)]
pub struct Kept {
    start: u64,
    /// The program's mapping that it was made from.
    source: Mapping,
    way: Way,
    pub denied: DeniedAccess,
    is_mapped: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// The pages themselves, which the source no longer has.
    Moved,
    /// A second mapping of shared pages.
    Duplicate,
    /// The same, where the source will not be usable again.
    Detached,
    /// Other pages.
    New,
}

fn place(pages: &Range<u64>) -> (*mut c_void, usize) {
    let start = std::ptr::with_exposed_provenance_mut(pages.start as usize);
    (start, (pages.end - pages.start) as usize)
}

/// Where to ask for a mapping that stands in for `pages`.
pub fn hint(pages: &Range<u64>) -> *mut c_void {
    static USED: AtomicU64 = AtomicU64::new(0);
    let len = pages.end - pages.start;
    let alignment = if len >= TABLE { TABLE } else { page() };
    let _ = USED.fetch_update(Relaxed, Relaxed, |used| (used == 0).then(|| random() >> 1));
    let offset = USED.fetch_add(len + 2 * alignment, Relaxed);
    let start = (ZONE.start + offset % (ZONE.end - ZONE.start)).next_multiple_of(alignment);
    std::ptr::without_provenance_mut((start + pages.start % alignment) as usize)
}

impl Kept {
    /// Zeros, as many as `source` has bytes.
    pub fn fresh(source: &Mapping) -> Option<Self> {
        Self::map(source, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map(source: &Mapping, protection: ProtFlags) -> Option<Self> {
        let (pages, flags) = (&source.range, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: without MAP_FIXED this replaces nothing.
        let start = unsafe { mm::mmap_anonymous(hint(pages), place(pages).1, protection, flags) };
        Some(Self {
            start: start.ok()?.expose_provenance() as u64,
            source: source.clone(),
            way: Way::New,
            denied: DeniedAccess::empty(),
            is_mapped: AtomicBool::new(true),
        })
    }

    /// Takes private pages, and leaves their addresses mapped and empty (Linux 5.7).
    ///
    /// # Safety
    /// The program is giving their contents up.
    pub unsafe fn moved(source: &Mapping) -> Option<Self> {
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        // SAFETY: the caller's promise.
        unsafe { Self::remap(source, place(&source.range).1, flags, Way::Moved) }
    }

    /// Maps shared pages a second time. If `may_return`, the source can come to serve again.
    pub fn duplicate(source: &Mapping, may_return: bool) -> Option<Self> {
        let way = match may_return {
            true => Way::Duplicate,
            false => Way::Detached,
        };
        // SAFETY: with an old size of 0 the source stays as it is.
        unsafe { Self::remap(source, 0, MremapFlags::MAYMOVE, way) }
    }

    /// # Safety
    /// Nothing needs the contents of the first `old_len` bytes of the source.
    unsafe fn remap(
        source: &Mapping,
        old_len: usize,
        flags: MremapFlags,
        way: Way,
    ) -> Option<Self> {
        let mut kept = Self::map(source, ProtFlags::empty())?;
        let ((from, len), to) = (place(&source.range), place(&kept.pages()).0);
        // SAFETY: the caller's promise, and the mapping that is replaced and changed is our own.
        unsafe {
            mm::mremap_fixed(from, old_len, len, flags, to).ok()?;
            let protect = |flags| mm::mprotect(to, len, flags).is_ok();
            // A file that was opened for reading backs no writable region.
            let is_writable = protect(MprotectFlags::READ | MprotectFlags::WRITE);
            kept.denied =
                DeniedAccess::new(is_writable || protect(MprotectFlags::READ), is_writable);
        }
        kept.way = way;
        Some(kept)
    }

    /// Other pages with the same bytes. Zeros are skipped, so unused pages still take no memory.
    ///
    /// # Safety
    /// The source stays mapped as it says.
    pub unsafe fn copy(source: &Mapping) -> Option<Self> {
        let kept = Self::fresh(source)?;
        let ((from, len), to) = (place(&source.range), place(&kept.pages()).0);
        // A file may have shrunk under its mapping, which only the kernel's copy survives.
        if !source.is_readable || source.inode != 0 {
            // SAFETY: the new mapping is ours alone.
            let bytes = unsafe { std::slice::from_raw_parts_mut(to.cast(), len) };
            if ProcMem::read_once(source.range.start, bytes) || !source.is_readable {
                return Some(kept);
            }
        }
        for at in 0..len / 8 {
            // SAFETY: the source can be read, and the new mapping is as long and ours alone.
            unsafe {
                // Not `memcpy`: a sanitizer's would object to the red zones in a page of the heap.
                let word = from.cast::<u64>().add(at).read_volatile();
                if word != 0 {
                    to.cast::<u64>().add(at).write(word);
                }
            }
        }
        Some(kept)
    }

    fn pages(&self) -> Range<u64> {
        self.start..self.address_of(self.source.range.end)
    }

    /// Our address for one of the source's.
    pub fn address_of(&self, address: u64) -> u64 {
        self.start + (address - self.source.range.start)
    }

    pub fn is_duplicate(&self) -> bool {
        self.way == Way::Duplicate
    }

    /// Whether `mapping` has at `theirs` the page that this has at `ours`.
    pub fn is_same_page(&self, ours: u64, mapping: &Mapping, theirs: u64) -> bool {
        let offset = self.source.offset + (ours - self.start);
        mapping.is_shared
            && mapping.inode == self.source.inode
            && mapping.offset + (theirs - mapping.range.start) == offset
    }

    /// Frees the private pages that came along from between the `wanted` ones, which are in order.
    pub fn trim(&self, wanted: &[Range<u64>]) {
        for pair in wanted.windows(2).filter(|_| !self.source.is_shared) {
            let gap = self.address_of(pair[0].end)..self.address_of(pair[1].start);
            let (start, len) = place(&gap);
            // SAFETY: no region has these pages of our own mapping.
            let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontNeed) };
        }
    }

    /// Gives the source its pages back, if it lost them.
    ///
    /// # Safety
    /// The source's addresses have not been given up after all, and nothing uses ours again.
    pub unsafe fn put_back(&self) {
        if self.way != Way::Moved {
            return;
        }
        let ((from, len), to) = (place(&self.pages()), place(&self.source.range).0);
        let mut protection = MprotectFlags::empty();
        protection.set(MprotectFlags::READ, self.source.is_readable);
        protection.set(MprotectFlags::WRITE, self.source.is_writable);
        protection.set(MprotectFlags::EXEC, self.source.is_executable);
        // SAFETY: the caller's promise.
        unsafe {
            let _ = mm::mprotect(from, len, protection);
            let is_back = mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to).is_ok();
            self.is_mapped.store(!is_back, Relaxed);
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.is_mapped.load(Relaxed) {
            let (start, len) = place(&self.pages());
            // SAFETY: it is our own mapping, and no extent lies in it any more.
            let _ = unsafe { mm::munmap(start, len) };
        }
    }
}

/// Lets the kernel reclaim pages when it likes, as `MADV_FREE` does.
///
/// # Safety
/// The program has asked for that.
pub unsafe fn free_lazily(pages: &Range<u64>) {
    let (start, len) = place(pages);
    // SAFETY: the caller's promise.
    let _ = unsafe { mm::madvise(start, len, Advice::LinuxFree) };
}
