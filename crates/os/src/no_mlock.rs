//! Mappings that `mlockall(MCL_FUTURE)` leaves alone.
//!
//! The library's mappings are large and sparse. If one were locked, all of it would become resident,
//! and would count against `RLIMIT_MEMLOCK`, which is usually smaller.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, MsyncFlags, ProtFlags};

use crate::Fd;

/// Makes a mapping of `len` bytes that is not locked. If new mappings are locked, it maps one page,
/// unlocks that, and grows it with `mremap`.
///
/// # Safety
/// `map` makes a new mapping of the length that it is given, and keeps no pointer to it. A shared
/// mapping must be of a file, because an anonymous one cannot grow.
unsafe fn map(len: usize, map: impl Fn(usize) -> Result<*mut c_void>) -> Result<*mut c_void> {
    let page = rustix::param::page_size();
    let first = map(page)?;
    // SAFETY: `map` has just made this page, and nothing else refers to it.
    unsafe {
        // `msync(2)` gives `EBUSY` only for a locked page.
        if mm::msync(first, page, MsyncFlags::INVALIDATE) != Err(Errno::BUSY) {
            mm::munmap(first, page)?;
            return map(len);
        }
        // A mapping that is unlocked stays so when it grows.
        mm::munlock(first, page)
            .and_then(|()| mm::mremap(first, page, len, MremapFlags::MAYMOVE))
            .inspect_err(|_| _ = mm::munmap(first, page))
    }
}

/// Maps a part of `file` as shared memory that is not locked, and that neither a forked child nor a core
/// dump gets.
pub fn map_shared(file: &Fd, offset: u64, len: usize) -> Result<*mut c_void> {
    let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
    // SAFETY: the mapping is new, is of a file, and replaces nothing. The advice changes no contents.
    unsafe {
        let start = map(len, |len| {
            mm::mmap(null_mut(), len, protection, flags, file, offset)
        })?;
        let _ = mm::madvise(start, len, Advice::LinuxDontFork);
        let _ = mm::madvise(start, len, Advice::LinuxDontDump);
        Ok(start)
    }
}

/// Fails unless `len` bytes of address space are free.
pub fn check_room(len: usize) -> Result<()> {
    // The pages are readable because valgrind would report `msync` on inaccessible ones.
    let (read, private) = (ProtFlags::READ, MapFlags::PRIVATE);
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let start = map(len, |len| {
            mm::mmap_anonymous(null_mut(), len, read, private)
        })?;
        mm::munmap(start, len)
    }
}
