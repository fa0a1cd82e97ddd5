//! The anonymous mappings behind the regions that this crate allocates.

use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::api::{Error, Result};

/// A private mapping of whole pages, which start as zeros.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: `Pages` only owns the mapping, and never accesses it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps at least `len` bytes.
    pub fn map(len: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE) }
            .map_err(|errno| Error::io("mmap", errno))?;
        let pages = Self {
            start: NonNull::new(start.cast()).expect("the kernel does not choose address 0"),
            len,
        };
        // Before Linux 5.12, a fork would leave the adapter with the child's copy of a page.
        // SAFETY: the range is the new mapping, and this advice does not change its contents.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }
            .map_err(|errno| Error::io("madvise", errno))?;
        Ok(pages)
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and everything that points into it holds `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
