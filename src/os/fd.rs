//! Descriptors that a forked child closes at once.
//!
//! Peers learn of a death when a socket hangs up or a name comes free. A child that kept copies
//! would hide its parent's death.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};

use rustix::io::Result;

use super::lock;

/// The descriptors below this are left to the program, which may use `select`.
const HIGH: RawFd = 1024;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The generation, plus the number of [`Vigil`]s. So no object has it while there is one.
static UNWATCHED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Holds `OPEN` across a fork, so that no descriptor is open and not yet listed.
    /// It has no destructor, since glibc aborts if it cannot allocate the record of one.
    static FORKING: ManuallyDrop<Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

/// Tells a process from the ancestors whose memory it inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// That of no process.
    pub const NONE: Self = Self(u32::MAX);

    pub fn current() -> Self {
        // Not a `Once`: a child that was forked while another thread was in that would wait for ever.
        // So the handlers may be registered twice, which does no harm.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.load(Acquire) {
            // SAFETY: the handlers are functions of this library, which is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            IS_WATCHING.store(true, Release);
        }
        Self(GENERATION.load(Relaxed))
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Whether it is current, and there is no [`Vigil`].
    #[inline]
    pub fn is_unwatched(self) -> bool {
        self.0 == UNWATCHED.load(Relaxed)
    }
}

/// While there is one, the test that an object is not inherited fails, so that calls on the data path
/// take a second look.
#[derive(Debug)]
pub struct Vigil(Generation);

impl Vigil {
    pub fn begin() -> Self {
        let generation = Generation::current();
        UNWATCHED.fetch_add(1, Relaxed);
        Self(generation)
    }

    pub fn is_kept() -> bool {
        !Generation(GENERATION.load(Relaxed)).is_unwatched()
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        UNWATCHED.fetch_sub(self.0.is_current().into(), Relaxed);
    }
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.set(held.take().or_else(|| Some(lock(&OPEN)))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(|held| held.take());
}

extern "C" fn in_child() {
    UNWATCHED.store(GENERATION.fetch_add(1, Relaxed) + 1, Relaxed);
    if let Ok(Some(mut open)) = FORKING.try_with(|held| held.take()) {
        for raw in std::mem::take(&mut *open) {
            // SAFETY: it belongs to an `Fd` of the previous generation, which will not close it.
            unsafe { rustix::io::close(raw) };
        }
    }
}

/// An open descriptor.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    generation: Generation,
}

impl Fd {
    /// Adopts the `CLOEXEC` descriptor that `open` makes. It must not block: forks wait for it.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        Self::open_many(|adopt| open().map(adopt))
    }

    /// As [`Fd::open`], for a descriptor that the program will see, or that is soon closed.
    pub fn open_low(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let generation = Generation::current();
        let mut listed = lock(&OPEN);
        let raw = open()?.into_raw_fd();
        listed.insert(raw);
        Ok(Self { raw, generation })
    }

    /// As [`Fd::open`], for a call that makes several. `open` must not drop an `Fd`.
    pub fn open_many<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let generation = Generation::current();
        let mut listed = lock(&OPEN);
        open(&mut |low| {
            let raw = match rustix::io::fcntl_dupfd_cloexec(&low, HIGH) {
                Ok(high) => {
                    // SAFETY: we own it, and give it up here.
                    unsafe { rustix::io::close(low.into_raw_fd()) };
                    high.into_raw_fd()
                }
                Err(_) => low.into_raw_fd(),
            };
            listed.insert(raw);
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
            let mut listed = lock(&OPEN);
            listed.remove(&self.raw);
            // SAFETY: we own it, and no fork has closed it.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}
