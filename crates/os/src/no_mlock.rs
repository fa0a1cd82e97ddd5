//! Mappings that `mlockall(MCL_FUTURE)` leaves alone.
//!
//! Ours are large and sparse. Locked, each would be made resident whole, and would count against the
//! program's limit on locked memory, which is usually smaller than one of them.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::io::{Errno, Result};
use rustix::mm::{self, MremapFlags, MsyncFlags};

/// A mapping of `len` bytes, at an address of the kernel's choice.
///
/// # Safety
/// `map` makes a new mapping of the length that it is given, and keeps no pointer to it. If that is
/// shared, it is of a file.
pub unsafe fn map(len: usize, map: impl Fn(usize) -> Result<*mut c_void>) -> Result<*mut c_void> {
    let page = rustix::param::page_size();
    let first = map(page)?;
    // SAFETY: the page is ours alone.
    unsafe {
        // Only a locked page gives this error.
        if mm::msync(first, page, MsyncFlags::INVALIDATE) != Err(Errno::BUSY) {
            mm::munmap(first, page)?;
            return map(len);
        }
        // A mapping that grows keeps its flags.
        mm::munlock(first, page)
            .and_then(|()| mm::mremap(first, page, len, MremapFlags::MAYMOVE))
            .inspect_err(|_| _ = mm::munmap(first, page))
    }
}

/// Fails unless there are `len` bytes of address space.
pub fn check_room(len: usize) -> Result<()> {
    // valgrind would report a look at pages that cannot be read.
    let (read, private) = (mm::ProtFlags::READ, mm::MapFlags::PRIVATE);
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let start = map(len, |len| {
            mm::mmap_anonymous(null_mut(), len, read, private)
        })?;
        mm::munmap(start, len)
    }
}
