//! A value that all of a user's processes in one network namespace share, even if they are not
//! connected.
//!
//! It lies in a file with a fixed name, which the last process to close it removes.

use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags, flock, fstat};
use rustix::io::{Errno, Result};

use super::arena::Shareable;
use super::mapped_file::MappedFile;
use super::socket::user;
use super::wait::Backoff;
use super::{Fd, ForkGeneration, check_file_size, namespace};

/// How often to try while another process is removing the file.
const TRIES: usize = 8;

#[derive(Debug)]
pub struct HostFile<T> {
    pub value: MappedFile<T>,
    /// Every user of the file holds a shared `flock` on it, so the last one can get an exclusive one.
    file: Fd,
    path: String,
    generation: ForkGeneration,
}

impl<T: Shareable> HostFile<T> {
    pub fn open(name: &str) -> Result<Self> {
        let name = format!("softverbs-{name}-{}-{}", user(), namespace("net"));
        Self::open_at(format!("/dev/shm/{name}")).or_else(|_| Self::open_at(format!("/tmp/{name}")))
    }

    fn open_at(path: String) -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let (len, mut backoff) = (size_of::<T>() as u64, Backoff::default());
        check_file_size(len)?;
        for _ in 0..TRIES {
            let file = Fd::open(|| rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR))?;
            let is_locked = flock(&file, FlockOperation::NonBlockingLockShared).is_ok();
            let found = fstat(&file)?;
            if found.st_uid != user() || found.st_mode & 0o077 != 0 {
                return Err(Errno::ACCESS);
            }
            if is_locked && found.st_nlink > 0 {
                // Allocating the blocks now means that a full disk cannot raise `SIGBUS` later.
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len)?;
                let (value, generation) = (MappedFile::map(&file)?, ForkGeneration::current());
                return Ok(Self {
                    value,
                    file,
                    path,
                    generation,
                });
            }
            backoff.sleep();
        }
        Err(Errno::AGAIN)
    }
}

impl<T> Drop for HostFile<T> {
    fn drop(&mut self) {
        if self.generation.is_current()
            && flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
            && fstat(&self.file).is_ok_and(|found| found.st_nlink > 0)
        {
            let _ = rustix::fs::unlink(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn openers_share_the_value_and_the_file_stays_while_one_is_left() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("value");
        let open = || HostFile::<AtomicU64>::open_at(path.to_str().unwrap().into()).unwrap();
        let (first, _second) = (open(), open());
        first.value.store(7, Relaxed);
        drop(first);
        assert_eq!(open().value.load(Relaxed), 7);
    }
}
