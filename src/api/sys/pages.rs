//! The memory of regions. All of it comes from here.

use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::Context;
use crate::api::{Error, Result};

/// Whole pages that begin as zeros, and that nothing else lives in.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns the mapping, and gives no access to it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Context {
    /// Memory of at least `len` bytes, of the kind that suits this device.
    pub fn allocate(&self, len: usize) -> Result<Pages> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE) }
            .map_err(|errno| Error::io("mmap", errno))?;
        let pages = Pages {
            start: NonNull::new(start.cast()).expect("the kernel does not choose address 0"),
            len,
        };
        // Before Linux 5.12, a fork would leave the adapter with the child's copy of a page.
        // SAFETY: it is our own mapping, and its contents stay.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }
            .map_err(|errno| Error::io("madvise", errno))?;
        Ok(pages)
    }
}

impl Pages {
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and whatever points into it holds `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
