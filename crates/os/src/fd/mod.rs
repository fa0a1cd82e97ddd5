//! The descriptors that the library holds.
//!
//! An adapter needs none but those that the API shows. So ours are *hidden* from the program, which
//! may close or replace every descriptor that it does not know:
//!
//! - The libc [hooks] keep a hidden descriptor open, and move it out of the way of a `dup2`.
//! - No hook sees a bare system call. So an [`Fd`] checks that its number still names its file before
//!   it uses or closes it. If not, it is *lost*, and every call on it fails with `EBADF`.
//!
//! A forked child closes all of them at once. Peers learn of a death when a socket hangs up or a name
//! comes free, so a child that kept copies would hide its parent's death.

mod gate;
pub mod hooks;
mod table;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};
use softverbs_model::settings::{LOG, LogLevel};

pub(crate) use self::table::is_of_this_process;

use self::table::Visibility::{Hidden, Visible};
use self::table::{FileMark, Serial, Visibility};
use super::fork::{ForkLock, ForkLockSlot, ForkLocked};
use super::log::{self, Log};

/// The number of a lost descriptor. No process can have it open.
const LOST: RawFd = RawFd::MAX;

/// A descriptor with at least this number is not checked on every use by the data path.
const FAR: RawFd = 512;

/// The lock that makes `fork` wait while a descriptor is open and not yet in the table.
pub(super) struct FdLock;

impl ForkLocked for FdLock {
    fn fork_lock() -> &'static ForkLock<Self> {
        thread_local!(static HELD: ForkLockSlot<FdLock> = const { ForkLockSlot::new() });
        static LOCK: ForkLock<FdLock> = ForkLock::new(FdLock, &HELD);
        &LOCK
    }

    fn in_child(&mut self) {
        gate::reset();
        for (number, entry) in table::entries(0..=RawFd::MAX) {
            entry.forget_users();
            if entry.clear() && entry.names_its_file(number) {
                // SAFETY: the descriptor is ours, and its `Fd` is lost now that the entry is clear.
                unsafe { rustix::io::close(number) };
            }
        }
    }
}

/// Runs `body` while no thread can fork. `body` must not open or drop an [`Fd`].
pub(super) fn without_fork<T>(body: impl FnOnce() -> T) -> T {
    let _no_fork = FdLock::lock();
    body()
}

/// A descriptor of the library's, which is closed when this is dropped.
#[derive(Debug)]
pub struct Fd {
    /// The number at which it was last found in the table, or [`LOST`].
    number: AtomicI32,
    serial: Serial,
    /// The [`coarse_time`] at which the data path last checked it.
    checked_at: AtomicU64,
    /// Whether closing it takes the [`FdLock`].
    is_fork_locked: bool,
}

impl Fd {
    /// Adopts the `CLOEXEC` descriptor that `open` makes, and moves it above the numbers that the
    /// program is likely to use. `open` must not block, because `fork` and `close` wait for it.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        Self::open_many(|adopt| open().map(adopt))?.into_result()
    }

    /// As [`Fd::open`], for a call that makes several descriptors. `open` must not drop an `Fd`.
    pub fn open_many<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        opening(|| open(&mut |new| Self::adopt(move_up(new), FileMark::tag, Hidden)))
    }

    /// As [`Fd::open`], for a descriptor that is soon closed, and so may keep its low number.
    pub fn open_low(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        opening(|| Self::adopt(open()?, FileMark::tag, Hidden).into_result())
    }

    /// As [`Fd::open_low`], for a descriptor that the API shows. The hooks let the program close it.
    pub fn open_visible(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        opening(|| Self::adopt(open()?, FileMark::inode, Visible).into_result())
    }

    /// As [`Fd::open_low`], but `fork` does not wait, so a child may inherit the descriptor. This is for
    /// the memory hooks, which may run under an allocator's lock: `fork` takes that after ours.
    pub(super) fn open_without_lock(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let mut fd =
            gate::exclude_hooks(|| open().map(|new| Self::adopt(new, FileMark::tag, Hidden)))?;
        fd.is_fork_locked = false;
        fd.into_result()
    }

    /// A hidden duplicate of one of the program's descriptors.
    pub fn duplicate_of(file: BorrowedFd<'_>) -> Result<Self> {
        let new = || fcntl_dupfd_cloexec(file, 0).map(move_up);
        opening(|| Self::adopt(new()?, FileMark::inode, Hidden).into_result())
    }

    pub fn duplicate(&self) -> Result<Self> {
        Self::open_low(|| fcntl_dupfd_cloexec(self, 0))
    }

    /// Enters `new` in the table. If the table cannot grow, `new` is closed and the result is lost.
    fn adopt(new: OwnedFd, mark: fn(BorrowedFd<'_>) -> FileMark, visibility: Visibility) -> Self {
        let serial = Serial::unique();
        let number = match table::make_entry(new.as_raw_fd()) {
            Some(entry) => {
                // An `Fd` that has lost this number must not take the new file's mark for its own.
                entry.clear();
                entry.set(serial, mark(new.as_fd()), visibility);
                new.into_raw_fd()
            }
            None => {
                close(new);
                LOST
            }
        };
        Self {
            number: number.into(),
            serial,
            checked_at: AtomicU64::new(0),
            is_fork_locked: true,
        }
    }

    fn into_result(self) -> Result<Self> {
        (self.number.load(Relaxed) != LOST)
            .then_some(self)
            .ok_or(Errno::NOMEM)
    }

    /// As [`AsFd::as_fd`], but a stream of calls checks the descriptor only every 20 µs or so, because
    /// the check is a system call.
    ///
    /// Linux gives out the lowest free number. So after a bare `close`, the program must open hundreds
    /// of files to get a number as high as ours, and that takes longer.
    #[inline]
    pub(super) fn for_data_path(&self) -> BorrowedFd<'_> {
        let (number, now) = (self.number.load(Relaxed), coarse_time());
        if number >= FAR && self.checked_at.load(Relaxed) == now && self.entry_at(number).is_some()
        {
            // SAFETY: the table has the number as ours, so no hook has let it be closed.
            return unsafe { BorrowedFd::borrow_raw(number) };
        }
        self.checked_at.store(now, Relaxed);
        self.as_fd()
    }

    /// Runs `call`, which makes a system call that moves the program's data. A hook that moves the
    /// descriptor waits for `call` before it lets the program have the old number.
    #[inline]
    pub(super) fn with_number<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        loop {
            let fd = self.for_data_path();
            let Some(entry) = table::entry(fd.as_raw_fd()) else {
                return call(fd);
            };
            if let Some(_user) = entry.begin_use(self.serial) {
                return call(fd);
            }
        }
    }

    /// Whether an earlier use has found that the descriptor was taken away.
    pub(super) fn is_lost(&self) -> bool {
        self.number.load(Relaxed) == LOST
    }

    /// Names a thread that sleeps in `poll` on this number, and must be woken if the number changes.
    pub(super) fn set_sleeper(&self, thread: u32) {
        self.find().inspect(|(_, entry)| entry.set_sleeper(thread));
    }

    #[inline]
    fn entry_at(&self, number: RawFd) -> Option<&'static table::FdEntry> {
        table::entry(number).filter(|entry| entry.serial() == Some(self.serial))
    }

    /// Its number and its entry, wherever a hook has moved it.
    fn find(&self) -> Option<(RawFd, &'static table::FdEntry)> {
        let number = Some(self.number.load(Relaxed)).filter(|number| *number != LOST)?;
        if let Some(entry) = self.entry_at(number) {
            return Some((number, entry));
        }
        let moved = table::entries(0..=RawFd::MAX).find(|(_, it)| it.serial() == Some(self.serial));
        (self.number).store(moved.map_or(LOST, |(number, _)| number), Relaxed);
        moved
    }

    /// Its number, if that still names its file.
    fn checked_number(&self) -> Option<RawFd> {
        loop {
            let (number, entry) = self.find()?;
            let is_intact = entry.names_its_file(number);
            // A hook may have moved it during the check. Then the check has to be made again.
            if is_intact && entry.serial() == Some(self.serial) {
                return Some(number);
            }
            if !is_intact && entry.clear_if(self.serial) && entry.is_hidden() {
                report_loss(number);
            }
        }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number names our file, or is `LOST` and names none. It can only change hands
        // while borrowed if the program replaces it, and `hooks::move_away` delays that.
        unsafe { BorrowedFd::borrow_raw(self.checked_number().unwrap_or(LOST)) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.find().is_none() {
            return;
        }
        let _no_fork = self.is_fork_locked.then(FdLock::lock);
        gate::exclude_hooks(|| {
            if let Some((number, entry)) = self.find()
                && entry.clear_if(self.serial)
                && entry.names_its_file(number)
            {
                // SAFETY: the descriptor is ours, and nothing borrows it any more.
                unsafe { rustix::io::close(number) };
            }
        });
    }
}

/// Runs `open` while no thread forks, and no hook closes or replaces a descriptor.
fn opening<T>(open: impl FnOnce() -> T) -> T {
    table::claim_for_this_process();
    without_fork(|| gate::exclude_hooks(open))
}

/// Closes a descriptor without libc, whose `close` is hooked and is a cancellation point.
fn close(fd: OwnedFd) {
    // SAFETY: we own the descriptor, and give it up here.
    unsafe { rustix::io::close(fd.into_raw_fd()) };
}

fn descriptor_limit() -> RawFd {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(RawFd::MAX, |it| it.try_into().unwrap_or(RawFd::MAX))
}

/// Moves a descriptor above those that `select` can take, or else to the upper half of the limit.
fn move_up(low: OwnedFd) -> OwnedFd {
    let high = fcntl_dupfd_cloexec(&low, libc::FD_SETSIZE as RawFd)
        .or_else(|_| fcntl_dupfd_cloexec(&low, descriptor_limit() / 2));
    match high {
        Ok(high) => {
            close(low);
            high
        }
        Err(_) => low,
    }
}

/// A clock that ticks about every 20 µs, and is read in a few nanoseconds.
#[inline]
fn coarse_time() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: reading the time stamp counter has no effect on memory.
    return unsafe { std::arch::x86_64::_rdtsc() } >> 16;
    #[cfg(not(target_arch = "x86_64"))]
    return super::clock() >> 14;
}

#[cold]
fn report_loss(number: RawFd) {
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    if !IS_REPORTED.swap(true, Relaxed) {
        let level: Option<LogLevel> = std::env::var(LOG).ok().and_then(|it| it.parse().ok());
        Log::new(level.unwrap_or_default()).warn(
            log::kind("lost descriptor"),
            format_args!(
                "the program has closed or replaced the device's descriptor {number} in a way that \
                 no hook sees, such as a bare system call: requests that need it will fail"
            ),
        );
    }
}
