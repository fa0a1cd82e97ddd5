//! Mappings of ours that retain the registered pages which the program gives up.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::{DeniedAccess, ProcMem};
use crate::maps::Mapping;
use crate::pages::raw::{copy_sparsely, page_size, pointer_and_len};
use crate::protection_keys::AllKeysAllowed;
use crate::random;

/// The addresses at which we map retained pages. Left to itself, the kernel would choose a hole that
/// the program has just made and may mean to fill again. Heaps, stacks, libraries and sanitizers do not
/// use this range.
const ZONE: Range<u64> = 0x2000_0000_0000..0x4000_0000_0000;
/// The range that one page table covers. `mremap` moves whole tables if both addresses are aligned
/// alike.
const PAGE_TABLE_SPAN: u64 = 2 << 20;

#[derive(Debug)]
pub struct RetainedMapping {
    start: u64,
    /// The program's mapping from which this one was made.
    source: Mapping,
    origin: Origin,
    pub denied: DeniedAccess,
    is_mapped: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    /// The source's own pages, moved here.
    Moved,
    /// A second mapping of shared pages.
    Duplicate,
    /// A second mapping of shared pages, whose source will not become usable again.
    Detached,
    /// Newly allocated pages.
    New,
}

/// The address hint for a mapping that is to replace `pages`.
pub fn hint(pages: &Range<u64>) -> *mut c_void {
    static USED: AtomicU64 = AtomicU64::new(0);
    let len = pages.end - pages.start;
    let alignment = if len >= PAGE_TABLE_SPAN {
        PAGE_TABLE_SPAN
    } else {
        page_size()
    };
    let _ = USED.fetch_update(Relaxed, Relaxed, |used| (used == 0).then(|| random() >> 1));
    let offset = USED.fetch_add(len + 2 * alignment, Relaxed);
    let start = (ZONE.start + offset % (ZONE.end - ZONE.start)).next_multiple_of(alignment);
    std::ptr::without_provenance_mut((start + pages.start % alignment) as usize)
}

impl RetainedMapping {
    /// A zeroed mapping of the same length as `source`.
    pub fn fresh(source: &Mapping) -> Option<Self> {
        Self::map(source, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map(source: &Mapping, protection: ProtFlags) -> Option<Self> {
        let (pages, flags) = (&source.range, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: without MAP_FIXED this replaces nothing.
        let start =
            unsafe { mm::mmap_anonymous(hint(pages), pointer_and_len(pages).1, protection, flags) };
        Some(Self {
            start: start.ok()?.expose_provenance() as u64,
            source: source.clone(),
            origin: Origin::New,
            denied: DeniedAccess::empty(),
            is_mapped: AtomicBool::new(true),
        })
    }

    /// Moves private pages here, and leaves their old addresses mapped but empty. This needs
    /// `MREMAP_DONTUNMAP`, which came with Linux 5.7.
    ///
    /// # Safety
    /// The program is giving their contents up.
    pub unsafe fn moved(source: &Mapping) -> Option<Self> {
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        // SAFETY: the caller's promise.
        unsafe {
            Self::remap(
                source,
                pointer_and_len(&source.range).1,
                flags,
                Origin::Moved,
            )
        }
    }

    /// Maps shared pages a second time. `may_return` says whether regions may go back to using the
    /// source's addresses later.
    pub fn duplicate(source: &Mapping, may_return: bool) -> Option<Self> {
        let origin = match may_return {
            true => Origin::Duplicate,
            false => Origin::Detached,
        };
        // SAFETY: with an old size of 0 the source stays as it is.
        unsafe { Self::remap(source, 0, MremapFlags::MAYMOVE, origin) }
    }

    /// # Safety
    /// Nothing needs the contents of the first `old_len` bytes of the source.
    unsafe fn remap(
        source: &Mapping,
        old_len: usize,
        flags: MremapFlags,
        origin: Origin,
    ) -> Option<Self> {
        let mut retained = Self::map(source, ProtFlags::empty())?;
        let ((from, len), to) = (
            pointer_and_len(&source.range),
            pointer_and_len(&retained.pages()).0,
        );
        // SAFETY: the caller's promise, and the mapping that is replaced and changed is our own.
        unsafe {
            mm::mremap_fixed(from, old_len, len, flags, to).ok()?;
            let protect = |flags| mm::mprotect(to, len, flags).is_ok();
            // This fails for a file that was opened read-only, but no writable region lies in such a
            // file.
            let is_writable = protect(MprotectFlags::READ | MprotectFlags::WRITE);
            retained.denied =
                DeniedAccess::new(is_writable || protect(MprotectFlags::READ), is_writable);
        }
        retained.origin = origin;
        Some(retained)
    }

    /// Copies the source to new pages.
    ///
    /// # Safety
    /// The source stays mapped, with the protection that `source` states.
    pub unsafe fn copy(source: &Mapping) -> Option<Self> {
        let retained = Self::fresh(source)?;
        let (to, len) = pointer_and_len(&retained.pages());
        // A file may have shrunk under its mapping. A copy by the kernel then fails, where ours would
        // raise `SIGBUS`.
        if !source.is_readable || source.inode != 0 {
            // SAFETY: the new mapping is ours alone.
            let bytes = unsafe { std::slice::from_raw_parts_mut(to.cast(), len) };
            if ProcMem::read_once(source.range.start, bytes) || !source.is_readable {
                return Some(retained);
            }
        }
        let _rights = AllKeysAllowed::begin();
        // SAFETY: the source is readable, and the new mapping is as long, zeroed and ours alone. A failed
        // read above has stored only bytes of the source.
        unsafe { copy_sparsely(&source.range, &retained.pages()) };
        Some(retained)
    }

    fn pages(&self) -> Range<u64> {
        self.start..self.address_of(self.source.range.end)
    }

    /// Translates an address in the source to the address in this mapping.
    pub fn address_of(&self, address: u64) -> u64 {
        self.start + (address - self.source.range.start)
    }

    pub fn is_duplicate(&self) -> bool {
        self.origin == Origin::Duplicate
    }

    /// Whether address `theirs` in `mapping` and address `ours` in this mapping are the same page of a
    /// file.
    pub fn is_same_page(&self, ours: u64, mapping: &Mapping, theirs: u64) -> bool {
        let offset = self.source.offset + (ours - self.start);
        mapping.is_shared
            && mapping.inode == self.source.inode
            && mapping.offset + (theirs - mapping.range.start) == offset
    }

    /// Frees the private pages that lie between the `wanted` ranges, and were moved only because they
    /// share a mapping with those. The ranges are in order.
    pub fn trim(&self, wanted: &[Range<u64>]) {
        for pair in wanted.windows(2).filter(|_| !self.source.is_shared) {
            let gap = self.address_of(pair[0].end)..self.address_of(pair[1].start);
            let (start, len) = pointer_and_len(&gap);
            // SAFETY: the pages lie in our own mapping, to which no Rust reference points.
            let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontNeed) };
        }
    }

    /// Moves the pages back to the source, if they were moved from there.
    ///
    /// # Safety
    /// The program still has the source's addresses because its call failed, and nothing uses ours
    /// again.
    pub unsafe fn put_back(&self) {
        if self.origin != Origin::Moved {
            return;
        }
        let ((from, len), to) = (
            pointer_and_len(&self.pages()),
            pointer_and_len(&self.source.range).0,
        );
        let protection = MprotectFlags::from_bits_retain(self.source.protection().bits());
        // SAFETY: the caller's promise.
        unsafe {
            let _ = mm::mprotect(from, len, protection);
            let is_back = mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to).is_ok();
            self.is_mapped.store(!is_back, Relaxed);
        }
    }
}

impl Drop for RetainedMapping {
    fn drop(&mut self) {
        if self.is_mapped.load(Relaxed) {
            let (start, len) = pointer_and_len(&self.pages());
            // SAFETY: `self` owns the mapping. Each extent in it holds a reference to `self`, so none
            // is left.
            let _ = unsafe { mm::munmap(start, len) };
        }
    }
}

/// Lets the kernel reclaim pages when it likes, as `MADV_FREE` does.
///
/// # Safety
/// The program has asked for that.
pub unsafe fn free_lazily(pages: &Range<u64>) {
    let (start, len) = pointer_and_len(pages);
    // SAFETY: the caller's promise.
    let _ = unsafe { mm::madvise(start, len, Advice::LinuxFree) };
}
