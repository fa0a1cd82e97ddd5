//! What a forked child inherits from us: objects that it can tell from its own, and locks that no
//! other thread held at that moment.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};
use std::thread::LocalKey;

use super::lock;

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The generation, plus the number of [`FaultsArmed`]s. So no object has it while there is one.
static UNWATCHED: AtomicU32 = AtomicU32::new(0);

type Handler = Option<unsafe extern "C" fn()>;

/// Not a `Once`: a child that was forked while another thread was in that would wait for ever. So the
/// handlers may be registered twice, which must do no harm.
fn register(is_done: &AtomicBool, [before, in_parent, in_child]: [Handler; 3]) {
    if !is_done.load(Acquire) {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(before, in_parent, in_child) };
        is_done.store(true, Release);
    }
}

/// Tells a process from the ancestors whose memory it inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    /// That of no process.
    pub const NONE: Self = Self(u32::MAX);

    pub fn current() -> Self {
        extern "C" fn begin() {
            UNWATCHED.store(GENERATION.fetch_add(1, Relaxed) + 1, Relaxed);
        }
        static IS_WATCHED: AtomicBool = AtomicBool::new(false);
        register(&IS_WATCHED, [None, None, Some(begin)]);
        Self(GENERATION.load(Relaxed))
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Whether it is current, and there is no [`FaultsArmed`].
    #[inline]
    pub fn is_current_and_unarmed(self) -> bool {
        self.0 == UNWATCHED.load(Relaxed)
    }
}

/// While there is one, the test that an object is not inherited fails, so that calls on the data path
/// take a second look.
#[derive(Debug)]
pub struct FaultsArmed(ForkGeneration);

impl FaultsArmed {
    pub fn begin() -> Self {
        let generation = ForkGeneration::current();
        UNWATCHED.fetch_add(1, Relaxed);
        Self(generation)
    }

    pub fn is_any() -> bool {
        !ForkGeneration(GENERATION.load(Relaxed)).is_current_and_unarmed()
    }
}

impl Drop for FaultsArmed {
    fn drop(&mut self) {
        UNWATCHED.fetch_sub(self.0.is_current().into(), Relaxed);
    }
}

/// State of the whole process, which is locked across a fork.
pub(super) trait ForkLocked: Sized + 'static {
    fn fork_lock() -> &'static ForkLock<Self>;

    /// Runs under the lock, perhaps twice.
    fn before_fork(&mut self) {}

    fn in_child(&mut self);

    /// Registers the fork handlers. Those of a later call lock first.
    fn watch() {
        let handlers: [Handler; 3] = [
            Some(before_fork::<Self>),
            Some(in_parent::<Self>),
            Some(in_child::<Self>),
        ];
        register(&Self::fork_lock().is_watched, handlers);
    }

    /// Whether this thread has the lock for a fork, and so is in another library's fork handler.
    fn is_forking() -> bool {
        let state = held::<Self>();
        let is_forking = state.is_some();
        Self::fork_lock()
            .forking
            .with(|forking| forking.0.set(state));
        is_forking
    }

    fn lock() -> MutexGuard<'static, Self> {
        Self::watch();
        lock(&Self::fork_lock().state)
    }
}

pub(super) struct ForkLock<T: 'static> {
    state: Mutex<T>,
    is_watched: AtomicBool,
    forking: &'static LocalKey<ForkLockSlot<T>>,
}

impl<T> ForkLock<T> {
    pub const fn new(state: T, forking: &'static LocalKey<ForkLockSlot<T>>) -> Self {
        Self {
            state: Mutex::new(state),
            is_watched: AtomicBool::new(false),
            forking,
        }
    }
}

/// Where a thread keeps the lock while it forks. It has no destructor, since glibc aborts if it cannot
/// allocate the record of one.
pub(super) struct ForkLockSlot<T: 'static>(ManuallyDrop<Cell<Option<MutexGuard<'static, T>>>>);

impl<T> ForkLockSlot<T> {
    pub const fn new() -> Self {
        Self(ManuallyDrop::new(Cell::new(None)))
    }
}

fn held<T: ForkLocked>() -> Option<MutexGuard<'static, T>> {
    T::fork_lock().forking.with(|forking| forking.0.take())
}

extern "C" fn before_fork<T: ForkLocked>() {
    let mut state = held().unwrap_or_else(|| lock(&T::fork_lock().state));
    state.before_fork();
    T::fork_lock()
        .forking
        .with(|forking| forking.0.set(Some(state)));
}

extern "C" fn in_parent<T: ForkLocked>() {
    drop(held::<T>());
}

extern "C" fn in_child<T: ForkLocked>() {
    if let Some(mut state) = held::<T>() {
        state.in_child();
    }
}
