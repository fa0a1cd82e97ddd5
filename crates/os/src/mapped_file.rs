//! One value at the start of a file that several processes map. As with an [arena](crate::arena), a
//! forked child does not inherit the mapping.

use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm;

use super::arena::Shareable;
use super::{Fd, ForkGeneration, check_file_size, no_mlock};

#[derive(Debug)]
pub struct MappedFile<T> {
    value: NonNull<T>,
    generation: ForkGeneration,
}

// SAFETY: a `MappedFile` gives only `&T`, never drops the value, and can be unmapped by any thread.
unsafe impl<T: Sync> Send for MappedFile<T> {}
// SAFETY: a shared `MappedFile` gives only `&T`.
unsafe impl<T: Sync> Sync for MappedFile<T> {}

impl<T: Shareable> MappedFile<T> {
    /// Creates a zeroed value in a new memfd, which takes memory only for the pages that are touched.
    pub fn create(name: &str) -> Result<(Self, Fd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        check_file_size(size_of::<T>() as u64)?;
        let file = Fd::open(|| rustix::fs::memfd_create(name, flags))?;
        rustix::fs::ftruncate(&file, size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a memfd that a peer sent. It must be sealed against shrinking, or the peer could make our
    /// accesses raise `SIGBUS`.
    pub fn attach(file: &Fd) -> Result<Self> {
        match rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            true => Self::map(file),
            false => Err(Errno::BADF),
        }
    }

    /// Maps a file that nobody will shorten.
    pub(super) fn map(file: &Fd) -> Result<Self> {
        let len = size_of::<T>();
        if (rustix::fs::fstat(file)?.st_size as u64) < len as u64 {
            return Err(Errno::BADF);
        }
        let start = no_mlock::map_shared(file, 0, len)?;
        Ok(Self {
            value: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            generation: ForkGeneration::current(),
        })
    }
}

impl<T> std::ops::Deref for MappedFile<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value is mapped until `self` is dropped. Every constructor requires `Shareable`,
        // so any bytes are a valid `T`.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Drop for MappedFile<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: `map` made this mapping, and every reference into it borrowed `self`.
            let _ = unsafe { mm::munmap(self.value.as_ptr().cast(), size_of::<T>()) };
        }
    }
}
