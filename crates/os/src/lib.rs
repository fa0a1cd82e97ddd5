//! What the device needs from Linux, behind safe interfaces.
//!
//! System calls go to the kernel through `rustix` or libc's `syscall`, so they are not cancellation
//! points and the memory hooks do not see them. In this crate, "the program" is the application that
//! has loaded the library, and "the hooks" are the libc wrappers in `crates/libraries/c/hooks`.

// In the unit tests, loom can take over the atomics.
#[cfg(test)]
extern crate loom_std as std;

pub mod arena;
pub mod biased_mutex;
pub mod capability_probe;
pub mod counter_file;
pub mod credentials;
pub mod dont_fork;
pub mod emergency_heap;
pub mod event_socket;
pub mod exit;
mod fd;
pub mod fence;
mod fork;
pub mod heap;
pub mod host_file;
pub mod identity;
pub mod inspect;
pub mod liveness;
pub mod log;
pub mod mapped_file;
mod maps;
pub mod memory;
pub mod netdev;
mod no_mlock;
pub mod pagemap;
pub mod pages;
pub mod poller;
pub mod procfs;
pub mod program;
pub mod protection_keys;
pub mod race_tools;
pub mod readiness;
pub mod robust_lock;
pub mod rseq;
pub mod runtime_dir;
pub mod sharing;
pub mod socket;
pub mod span;
pub mod stack;
pub mod supervise;
pub mod symbols;
pub mod thread;
pub mod thread_state;
pub mod trace;
pub mod udp;
pub mod valgrind;
pub mod wait;

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use fd::{Fd, hooks as fd_hooks};
pub use fork::{FaultsArmed, ForkGeneration};

use softverbs_model::{Error, Result};

/// Turns an errno into an [`Error`] that says what the failed system call was for.
pub trait Doing<T> {
    fn doing(self, doing: &'static str) -> Result<T>;
}

impl<T> Doing<T> for rustix::io::Result<T> {
    fn doing(self, doing: &'static str) -> Result<T> {
        self.map_err(|errno| Error::Os {
            doing,
            errno: errno.raw_os_error(),
        })
    }
}

/// Locks `mutex` and ignores poisoning. A panic has already failed its own call, and need not fail
/// every later one.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// [`OnceLock::get_or_init`] with `init` outside the cell's lock, so it may run more than once. A child
/// that is forked during `init` does not wait for it, and `init` may come back to the same cell.
#[inline]
pub fn get_or_init_unlocked<T>(cell: &OnceLock<T>, init: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = init();
        cell.get_or_init(|| value)
    })
}

/// An unpredictable number.
pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    let mut bytes = [0; 8];
    match rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK) {
        Ok(8) => u64::from_ne_bytes(bytes),
        _ => RandomState::new().hash_one((rustix::process::getpid(), clock())),
    }
}

/// `CLOCK_MONOTONIC` in nanoseconds, which can be compared between processes.
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The inode number of this thread's namespace of this `kind`, such as "net". Without `/proc` it is 0.
pub fn namespace(kind: &str) -> u64 {
    rustix::fs::stat(format!("/proc/thread-self/ns/{kind}")).map_or(0, |found| found.st_ino)
}

/// The 64-bit FNV-1a hash, which unlike the standard hasher is the same in every build.
pub fn stable_hash(bytes: impl AsRef<[u8]>) -> u64 {
    let add = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.as_ref().iter().fold(0xcbf2_9ce4_8422_2325, add)
}

/// Fails if making a file `len` bytes long would raise `SIGXFSZ`, which kills the program.
pub fn check_file_size(len: u64) -> rustix::io::Result<()> {
    match rustix::process::getrlimit(rustix::process::Resource::Fsize).current {
        Some(most) if most < len => Err(rustix::io::Errno::FBIG),
        _ => Ok(()),
    }
}

/// Reads a small file, such as those under `/proc`. The memory hooks call this, so it takes no lock.
fn read_file(path: &str) -> rustix::io::Result<Vec<u8>> {
    use rustix::fs::{Mode, OFlags};
    let file = Fd::open_without_lock(|| rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()))?;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(16 << 10);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))? == 0 {
            return Ok(bytes);
        }
    }
}

/// The errno of the libc call that just failed.
pub fn last_errno() -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&std::io::Error::last_os_error())
        .unwrap_or(rustix::io::Errno::IO)
}
