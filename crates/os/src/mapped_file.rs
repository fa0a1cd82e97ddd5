//! One value at the start of a file that several processes map.

use std::ptr::{NonNull, null_mut};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::arena::Shareable;
use super::{Fd, ForkGeneration, check_file_size, no_mlock};

#[derive(Debug)]
pub struct MappedFile<T> {
    value: NonNull<T>,
    generation: ForkGeneration,
}

// SAFETY: it gives only shared references, and any thread may remove the mapping.
unsafe impl<T: Sync> Send for MappedFile<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for MappedFile<T> {}

impl<T: Shareable> MappedFile<T> {
    /// A value of zeros in a new memfd, which takes memory only where it is used.
    pub fn create(name: &str) -> Result<(Self, Fd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        check_file_size(size_of::<T>() as u64)?;
        let file = Fd::open(|| rustix::fs::memfd_create(name, flags))?;
        rustix::fs::ftruncate(&file, size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a memfd that a peer sent. Only its seal keeps us safe from `SIGBUS`.
    pub fn attach(file: &Fd) -> Result<Self> {
        match rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            true => Self::map(file),
            false => Err(Errno::BADF),
        }
    }

    /// Maps a file that nobody will shorten.
    pub(super) fn map(file: &Fd) -> Result<Self> {
        let (len, protection) = (size_of::<T>(), ProtFlags::READ | ProtFlags::WRITE);
        if (rustix::fs::fstat(file)?.st_size as u64) < len as u64 {
            return Err(Errno::BADF);
        }
        // SAFETY: a new mapping at an address of the kernel's choice. The advice changes no contents.
        let start = unsafe {
            let map = |len| mm::mmap(null_mut(), len, protection, MapFlags::SHARED, file, 0);
            let start = no_mlock::map(len, map)?;
            let _ = mm::madvise(start, len, Advice::LinuxDontFork);
            let _ = mm::madvise(start, len, Advice::LinuxDontDump);
            start
        };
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
        // SAFETY: it is mapped until `self` is dropped, and `Shareable` types are valid whatever the
        // bytes are.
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
