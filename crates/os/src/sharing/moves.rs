//! Replacing this process's private pages with pages of the page file, and back.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::PageFile;
use super::{BASE, LIMIT};
use crate::maps::{self, Mapping};
use crate::pages::raw::{copy_sparsely, page_size, pointer_and_len};
use crate::{check_file_size, thread};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Extends the sparse file to its full length, which takes no memory.
pub fn extend_file(page_file: &PageFile) -> bool {
    check_file_size(BASE + LIMIT).is_ok()
        && rustix::fs::ftruncate(page_file.file(), BASE + LIMIT).is_ok()
}

/// Whether `pages` are private anonymous read-write memory, and not part of a stack that is in use.
pub fn is_movable(mappings: &[Mapping], pages: &Range<u64>) -> bool {
    let frame = &raw const pages as u64;
    let own_stack = mappings
        .iter()
        .find(|mapping| mapping.range.contains(&frame));
    let is_plain = |part: &Mapping| {
        let is_stack = part.is_main_stack
            || own_stack.is_some_and(|stack| stack.range.contains(&part.range.start));
        part.is_readable
            && part.is_writable
            && !(part.is_executable || part.is_shared || part.inode != 0 || is_stack)
            && !crate::protection_keys::has_key(part)
    };
    covers(
        maps::within(mappings, pages.clone()).filter(is_plain),
        pages,
    )
}

/// Whether all of `pages` still map their own offsets in the file.
pub fn are_in_place(page_file: &PageFile, pages: &Range<u64>) -> bool {
    let found = in_file(
        &maps::of(pages.clone()).unwrap_or_default(),
        page_file,
        pages.clone(),
    );
    covers(found.into_iter(), pages)
}

fn covers(parts: impl Iterator<Item = Mapping>, pages: &Range<u64>) -> bool {
    parts
        .map(|part| part.range.end - part.range.start)
        .sum::<u64>()
        == pages.end - pages.start
}

/// Splits `pages` into two mappings, by giving the last page other advice, so that `mremap` cannot grow
/// them. The following part of the file belongs to other addresses. `realloc` then copies instead.
fn forbid_growth(pages: &Range<u64>) {
    let (last, len) = pointer_and_len(&(pages.end - page_size()..pages.end));
    // SAFETY: this advice changes no contents.
    let _ = unsafe { mm::madvise(last, len, Advice::Random) };
}

/// The parts of `pages` that still map their own offsets in the file.
fn in_file(mappings: &[Mapping], page_file: &PageFile, pages: Range<u64>) -> Vec<Mapping> {
    let inode = rustix::fs::fstat(page_file.file()).map(|stat| stat.st_ino);
    let is_ours = |part: &Mapping| {
        part.is_shared && Ok(part.inode) == inode && part.offset == BASE + part.range.start
    };
    maps::within(mappings, pages).filter(is_ours).collect()
}

/// Shares pages without copying them. A forked child does not inherit them.
///
/// # Safety
/// The pages hold zeros, and nothing uses them yet.
pub unsafe fn replace(page_file: &PageFile, pages: &Range<u64>) -> bool {
    let (start, len) = pointer_and_len(pages);
    // SAFETY: the caller's promise. The new pages read as zeros, as the old ones did.
    unsafe {
        let is_replaced =
            OwnedMapping::of_file(page_file, pages).is_some_and(|copy| copy.replace(pages));
        let _ = mm::madvise(start, len, Advice::LinuxDontFork);
        is_replaced
    }
}

/// Shares pages with their contents.
///
/// # Safety
/// The caller runs in [`thread::alone`], the pages are [movable](is_movable), and no region covers
/// them.
pub unsafe fn move_in(page_file: &PageFile, pages: &Range<u64>) -> bool {
    // SAFETY: by the caller's promise the pages are readable and nothing writes them meanwhile. They
    // are replaced with a copy.
    let is_moved = OwnedMapping::of_file(page_file, pages)
        .is_some_and(|copy| unsafe { copy.fill(pages).replace(pages) });
    match is_moved {
        true => forbid_growth(pages),
        false => discard(page_file, pages),
    }
    is_moved
}

/// Undoes [`move_in`] for those of the pages that the program has not unmapped. The caller keeps
/// requests away from them meanwhile, or a peer's write would be lost.
pub fn restore(page_file: &PageFile, pages: Range<u64>) {
    let Some(mappings) = maps::all() else { return };
    let is_restored = |part: &Mapping| {
        // SAFETY: this runs in `thread::alone`, so no thread of this process writes the pages, and they
        // are replaced with a copy.
        let anonymous = || unsafe {
            OwnedMapping::of(page_file, part).is_some_and(|copy| copy.replace(&part.range))
        };
        thread::alone(anonymous) == Some(true) || remap_private(page_file, part)
    };
    let parts = in_file(&mappings, page_file, pages.clone());
    // A mapping that `mremap` has moved to another address, as in `realloc`, still uses these offsets.
    let offsets = BASE + pages.start..BASE + pages.end;
    let inode = rustix::fs::fstat(page_file.file()).map(|stat| stat.st_ino);
    let is_relocated = |mapping: &Mapping| {
        let len = mapping.range.end - mapping.range.start;
        Ok(mapping.inode) == inode
            && mapping.is_shared
            && mapping.offset != BASE + mapping.range.start
            && mapping.offset < offsets.end
            && offsets.start < mapping.offset + len
    };
    let mut is_free = true;
    for part in parts
        .iter()
        .chain(mappings.iter().filter(|mapping| is_relocated(mapping)))
    {
        is_free &= is_restored(part);
    }
    if is_free {
        discard(page_file, &pages);
    }
}

/// Makes shared pages private while other threads may write them. Only the kernel can do that without
/// losing a write: the file is mapped again with `MAP_PRIVATE`, and `MADV_POPULATE_WRITE` then forces
/// the copy-on-write of each page.
fn remap_private(page_file: &PageFile, part: &Mapping) -> bool {
    let (start, len) = pointer_and_len(&part.range);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the new mapping shows the same pages, and the advice changes no contents.
    let is_private = unsafe {
        mm::mmap(
            start,
            len,
            part.protection(),
            flags,
            page_file.file(),
            part.offset,
        )
        .is_ok()
            && mm::madvise(start, len, Advice::LinuxPopulateWrite).is_ok()
    };
    forbid_growth(&part.range);
    is_private
}

/// Frees the part of the file that belongs to `pages`.
pub fn discard(page_file: &PageFile, pages: &Range<u64>) {
    page_file.discard((BASE + pages.start) as usize, pointer_and_len(pages).1);
}

/// A mapping that is unmapped when this is dropped. It can be filled first, and then replace other
/// pages atomically.
#[derive(Debug)]
pub struct OwnedMapping {
    start: usize,
    len: usize,
}

impl OwnedMapping {
    /// Zeroes the part of the file that belongs to `pages`, and maps it.
    fn of_file(page_file: &PageFile, pages: &Range<u64>) -> Option<Self> {
        discard(page_file, pages);
        Self::map(page_file, BASE + pages.start, pointer_and_len(pages).1)
    }

    fn map(page_file: &PageFile, offset: u64, len: usize) -> Option<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe {
            mm::mmap(
                null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                page_file.file(),
                offset,
            )
        };
        Some(Self {
            start: start.ok()?.expose_provenance(),
            len,
        })
    }

    /// Makes an anonymous copy of `part`, which maps the file, with the same protection.
    fn of(page_file: &PageFile, part: &Mapping) -> Option<Self> {
        let len = pointer_and_len(&part.range).1;
        // The copy reads a second mapping, because the program may have made its own unreadable.
        let source = Self::map(page_file, part.offset, len)?;
        // SAFETY: the new mapping is ours alone, and `source` can be read.
        unsafe {
            let copy = Self::zeroed(len).ok()?.fill(&source.pages());
            let protection = MprotectFlags::from_bits_retain(part.protection().bits());
            mm::mprotect(pointer_and_len(&copy.pages()).0, len, protection).ok()?;
            Some(copy)
        }
    }

    pub fn zeroed(len: usize) -> rustix::io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self {
            start: start.expose_provenance(),
            len: len.next_multiple_of(page_size() as usize),
        })
    }

    pub fn pages(&self) -> Range<u64> {
        self.start as u64..(self.start + self.len) as u64
    }

    /// The contents of a mapping from [`OwnedMapping::zeroed`].
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the pages are mapped for as long as `self` lives. Outside this file, only `zeroed`
        // makes one, and that is readable and writable.
        unsafe { std::slice::from_raw_parts(pointer_and_len(&self.pages()).0.cast(), self.len / 8) }
    }

    /// Copies `pages` into this mapping.
    ///
    /// # Safety
    /// `pages` can be read, and are as long as this mapping, which holds zeros.
    unsafe fn fill(self, pages: &Range<u64>) -> Self {
        // SAFETY: the caller's promise. This mapping is writable, and nothing else uses it yet.
        unsafe { copy_sparsely(pages, &self.pages()) };
        self
    }

    /// # Safety
    /// `pages` are as long as this mapping, and their contents are the same or are not needed.
    unsafe fn replace(self, pages: &Range<u64>) -> bool {
        let (from, len) = pointer_and_len(&self.pages());
        // SAFETY: the caller's promise.
        let moved = unsafe {
            mm::mremap_fixed(
                from,
                len,
                len,
                MremapFlags::MAYMOVE,
                pointer_and_len(pages).0,
            )
        };
        moved.map(|_| std::mem::forget(self)).is_ok()
    }
}

impl Drop for OwnedMapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and every reference into it borrowed `self`.
        let _ = unsafe { mm::munmap(pointer_and_len(&self.pages()).0, self.len) };
    }
}
