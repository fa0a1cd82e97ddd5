//! Port counters that outlive the processes that add to them. They are kept in a small file, which each
//! process maps and updates atomically.

use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags};

use super::{Fd, check_file_size, namespace, read_file, socket, stable_hash};

/// How many counters a file holds.
pub const COUNTER_COUNT: usize = 17;

pub type CounterValues = [AtomicU64; COUNTER_COUNT];

const LEN: usize = size_of::<CounterValues>();

/// Identifies this thread's network namespace among all that may have left a counter file, in this boot
/// or an earlier one. Before Linux 5.14 there is no `SO_NETNS_COOKIE`, and the inode number has to
/// serve, although the kernel reuses it.
pub fn network_id() -> u64 {
    let network = network_cookie().unwrap_or_else(|| namespace("net"));
    let boot = read_file("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    stable_hash([&boot[..], &network.to_le_bytes()].concat())
}

fn network_cookie() -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = Fd::open_low(socket::datagram).ok()?;
    socket::get_option(socket, SO_NETNS_COOKIE).ok()
}

#[derive(Debug)]
pub struct CounterFile(Fd);

impl CounterFile {
    /// Opens the file in order to add to it. Fails with `ENOENT` unless a reader has created it.
    pub fn find(path: &Path) -> Result<Self> {
        let file = Self::open(path, OFlags::empty())?;
        let is_ready = rustix::fs::fstat(&file.0)?.st_size >= LEN as i64;
        is_ready.then_some(file).ok_or(Errno::NOENT)
    }

    /// Opens or creates the file, and updates its timestamps to mark it as in use.
    pub fn create(path: &Path) -> Result<Self> {
        check_file_size(LEN as u64)?;
        let file = Self::open(path, OFlags::CREATE)?;
        // Allocating the blocks now means that a full disk cannot raise `SIGBUS` later.
        match rustix::fs::fallocate(&file.0, FallocateFlags::empty(), 0, LEN as u64) {
            Err(Errno::OPNOTSUPP) => rustix::fs::ftruncate(&file.0, LEN as u64)?,
            other => other?,
        }
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        rustix::fs::futimens(
            &file.0,
            &Timestamps {
                last_access: now,
                last_modification: now,
            },
        )?;
        Ok(file)
    }

    fn open(path: &Path, flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        Fd::open_low(|| rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)).map(Self)
    }

    /// Excludes other readers until this is dropped. Processes that only add to the counters never
    /// wait.
    pub fn lock_readers(&self) -> Result<()> {
        retry_on_intr(|| rustix::fs::flock(&self.0, FlockOperation::LockExclusive))
    }

    pub fn with_values<T>(&self, use_values: impl FnOnce(&CounterValues) -> T) -> Result<T> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this is a new mapping of a file that is long enough, and that only this user can
        // reach. Any bytes are valid counters, and the reference ends before the mapping does.
        unsafe {
            let values =
                rustix::mm::mmap(null_mut(), LEN, protection, MapFlags::SHARED, &self.0, 0)?;
            let result = use_values(&*values.cast());
            rustix::mm::munmap(values, LEN)?;
            Ok(result)
        }
    }
}

impl Drop for CounterFile {
    /// Unlocks explicitly. A child that was forked during [`CounterFile::with_values`] has a mapping of
    /// the file, which would keep the lock held after the descriptor is closed.
    fn drop(&mut self) {
        let _ = rustix::fs::flock(&self.0, FlockOperation::Unlock);
    }
}
