//! Descriptors that a forked child closes at once.
//!
//! Peers learn of a death when a socket hangs up or a name comes free. A child that kept copies
//! would hide its parent's death.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use rustix::io::Result;

use super::fork::{ForkGeneration, ForkLock, Forking, Guarded};

/// The descriptors below this are left to the program, which may use `select`.
const HIGH: RawFd = 1024;

/// The descriptors that are open. Forks wait for its lock, so none is open and not yet listed.
pub(super) struct Open(BTreeSet<RawFd>);

impl Guarded for Open {
    fn home() -> &'static ForkLock<Self> {
        thread_local!(static FORKING: Forking<Open> = const { Forking::new() });
        static OPEN: ForkLock<Open> = ForkLock::new(Open(BTreeSet::new()), &FORKING);
        &OPEN
    }

    fn in_child(&mut self) {
        for raw in std::mem::take(&mut self.0) {
            // SAFETY: it belongs to an `Fd` of the previous generation, which will not close it.
            unsafe { rustix::io::close(raw) };
        }
    }
}

/// An open descriptor.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    generation: ForkGeneration,
}

impl Fd {
    /// Adopts the `CLOEXEC` descriptor that `open` makes. It must not block: forks wait for it.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        Self::open_many(|adopt| open().map(adopt))
    }

    /// As [`Fd::open`], for a descriptor that the program will see, or that is soon closed.
    pub fn open_low(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let generation = ForkGeneration::current();
        let mut listed = Open::lock();
        let raw = open()?.into_raw_fd();
        listed.0.insert(raw);
        Ok(Self { raw, generation })
    }

    /// As [`Fd::open`], for a call that makes several. `open` must not drop an `Fd`.
    pub fn open_many<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let generation = ForkGeneration::current();
        let mut listed = Open::lock();
        open(&mut |low| {
            let raw = match rustix::io::fcntl_dupfd_cloexec(&low, HIGH) {
                Ok(high) => {
                    // SAFETY: we own it, and give it up here.
                    unsafe { rustix::io::close(low.into_raw_fd()) };
                    high.into_raw_fd()
                }
                Err(_) => low.into_raw_fd(),
            };
            listed.0.insert(raw);
            Self { raw, generation }
        })
    }

    pub fn duplicate(&self) -> Result<Self> {
        Self::open_low(|| rustix::io::fcntl_dupfd_cloexec(self, 0))
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `self` is dropped. After a fork it is not, but the C layer lets
        // no call reach an inherited object.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.generation.is_current() {
            let mut listed = Open::lock();
            listed.0.remove(&self.raw);
            // SAFETY: we own it, and no fork has closed it.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}
