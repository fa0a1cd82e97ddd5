//! Putting pages of the page file in the place of this process's own, and back.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::PageFile;
use super::{BASE, LIMIT, page};
use crate::maps::{self, Mapping};
use crate::{check_file_size, thread};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn place(pages: &Range<u64>) -> (*mut c_void, usize) {
    let start = std::ptr::with_exposed_provenance_mut(pages.start as usize);
    (start, (pages.end - pages.start) as usize)
}

/// Extends the file, which costs nothing until pages are used.
pub fn make_room(page_file: &PageFile) -> bool {
    check_file_size(BASE + LIMIT).is_ok()
        && rustix::fs::ftruncate(page_file.file(), BASE + LIMIT).is_ok()
}

/// Whether `pages` are plain private memory, and no stack that is in use.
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
    };
    covers(
        maps::within(mappings, pages.clone()).filter(is_plain),
        pages,
    )
}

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

/// Makes `pages` two mappings, so that `mremap` cannot grow them. What follows in the file belongs to
/// other addresses. `realloc` then copies.
fn forbid_growth(pages: &Range<u64>) {
    let (last, len) = place(&(pages.end - page()..pages.end));
    // SAFETY: this advice changes no contents.
    let _ = unsafe { mm::madvise(last, len, Advice::Random) };
}

/// The parts of `pages` that still map their place in the file.
fn in_file(mappings: &[Mapping], page_file: &PageFile, pages: Range<u64>) -> Vec<Mapping> {
    let inode = rustix::fs::fstat(page_file.file()).map(|stat| stat.st_ino);
    let is_ours = |part: &Mapping| {
        part.is_shared && Ok(part.inode) == inode && part.offset == BASE + part.range.start
    };
    maps::within(mappings, pages).filter(is_ours).collect()
}

/// Shares pages whose contents do not matter. Children do not get them.
pub fn replace(page_file: &PageFile, pages: &Range<u64>) -> bool {
    let (start, len) = place(pages);
    // SAFETY: the lease's terms say that nothing uses these pages yet. They read as zeros, as before.
    unsafe {
        let is_replaced =
            Spare::of_file(page_file, pages).is_some_and(|copy| copy.take_place_of(pages));
        let _ = mm::madvise(start, len, Advice::LinuxDontFork);
        is_replaced
    }
}

/// Shares pages with their contents. The caller is [`thread::alone`], and has found them movable.
pub fn move_in(page_file: &PageFile, pages: &Range<u64>) -> bool {
    // SAFETY: the pages can be read, nothing writes them meanwhile, and what replaces them is the same.
    let is_moved = Spare::of_file(page_file, pages)
        .is_some_and(|copy| unsafe { copy.fill(pages).take_place_of(pages) });
    match is_moved {
        true => forbid_growth(pages),
        false => discard(page_file, pages),
    }
    is_moved
}

/// Undoes [`move_in`], for those of the pages that the program has not unmapped.
pub fn restore(page_file: &PageFile, pages: Range<u64>) {
    let Some(mappings) = maps::all() else { return };
    let is_restored = |part: &Mapping| {
        // SAFETY: nothing writes the pages meanwhile, and what replaces them is the same.
        let anonymous = || unsafe {
            Spare::of(page_file, part).is_some_and(|copy| copy.take_place_of(&part.range))
        };
        thread::alone(anonymous) == Some(true) || make_private(page_file, part)
    };
    let parts = in_file(&mappings, page_file, pages.clone());
    // A mapping that has been moved elsewhere, by `realloc` say, still lives on these pages.
    let offsets = BASE + pages.start..BASE + pages.end;
    let inode = rustix::fs::fstat(page_file.file()).map(|stat| stat.st_ino);
    let is_astray = |mapping: &Mapping| {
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
        .chain(mappings.iter().filter(|mapping| is_astray(mapping)))
    {
        is_free &= is_restored(part);
    }
    if is_free {
        discard(page_file, &pages);
    }
}

/// With other threads about, only the kernel can copy a page and lose no write: the file is mapped
/// again as private, and each page is then copied as if it had been written to.
fn make_private(page_file: &PageFile, part: &Mapping) -> bool {
    let (start, len) = place(&part.range);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the new mapping shows the same pages, and the advice changes no contents.
    let is_private = unsafe {
        mm::mmap(
            start,
            len,
            protection(part),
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

fn protection(part: &Mapping) -> ProtFlags {
    let mut flags = ProtFlags::empty();
    flags.set(ProtFlags::READ, part.is_readable);
    flags.set(ProtFlags::WRITE, part.is_writable);
    flags.set(ProtFlags::EXEC, part.is_executable);
    flags
}

pub fn discard(page_file: &PageFile, pages: &Range<u64>) {
    page_file.discard((BASE + pages.start) as usize, place(pages).1);
}

/// A mapping of our own that is made ready, and then takes the place of others in one step.
#[derive(Debug)]
pub struct Spare {
    start: usize,
    len: usize,
}

impl Spare {
    /// The place of `pages` in the file, emptied.
    fn of_file(page_file: &PageFile, pages: &Range<u64>) -> Option<Self> {
        discard(page_file, pages);
        Self::map(page_file, BASE + pages.start, place(pages).1)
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

    /// Private memory with the contents and the protection of `part`, which maps the file.
    fn of(page_file: &PageFile, part: &Mapping) -> Option<Self> {
        let len = place(&part.range).1;
        // The program may have protected its own mapping.
        let source = Self::map(page_file, part.offset, len)?;
        // SAFETY: the new mapping is ours alone, and `source` can be read.
        unsafe {
            let copy = Self::zeroed(len).ok()?.fill(&source.pages());
            let protection = MprotectFlags::from_bits_retain(protection(part).bits());
            mm::mprotect(place(&copy.pages()).0, len, protection).ok()?;
            Some(copy)
        }
    }

    pub fn zeroed(len: usize) -> rustix::io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self {
            start: start.expose_provenance(),
            len: len.next_multiple_of(page() as usize),
        })
    }

    pub fn pages(&self) -> Range<u64> {
        self.start as u64..(self.start + self.len) as u64
    }

    /// Of one that [`Spare::zeroed`] made.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: it is mapped for as long as `self` lives, and atomics may change under a reference.
        unsafe { std::slice::from_raw_parts(place(&self.pages()).0.cast(), self.len / 8) }
    }

    /// Zeros are skipped, so pages that were never used still take no memory.
    ///
    /// # Safety
    /// `pages` can be read, and are as long as this mapping, which holds zeros.
    unsafe fn fill(self, pages: &Range<u64>) -> Self {
        let (from, to) = (
            place(pages).0.cast::<u64>(),
            place(&self.pages()).0.cast::<u64>(),
        );
        for at in 0..self.len / 8 {
            // SAFETY: the caller's promise.
            unsafe {
                // Not `memcpy`: a sanitizer's would object to the red zones in a page of the heap.
                let word = from.add(at).read_volatile();
                if word != 0 {
                    to.add(at).write(word);
                }
            }
        }
        self
    }

    /// # Safety
    /// `pages` are as long as this mapping, and whatever uses them is content with its bytes.
    unsafe fn take_place_of(self, pages: &Range<u64>) -> bool {
        let (from, len) = place(&self.pages());
        // SAFETY: the caller's promise.
        let moved =
            unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, place(pages).0) };
        moved.map(|_| std::mem::forget(self)).is_ok()
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and nothing refers to it.
        let _ = unsafe { mm::munmap(place(&self.pages()).0, self.len) };
    }
}
