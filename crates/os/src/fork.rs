//! Fork handling. A child can tell inherited objects from its own, and inherits no lock of ours that
//! another thread held during the fork.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};
use std::thread::LocalKey;

use super::lock;

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The generation plus the number of [`FaultsArmed`] guards. While a guard exists, this matches no
/// object's generation.
static GENERATION_IF_UNARMED: AtomicU32 = AtomicU32::new(0);

type Handler = Option<unsafe extern "C" fn()>;

/// Registers fork handlers unless `is_done`. This is not a `Once`, because a child that was forked
/// while another thread ran the `Once` would wait for ever. So handlers may be registered twice, and
/// must tolerate that.
fn register(is_done: &AtomicBool, [before, in_parent, in_child]: [Handler; 3]) {
    if !is_done.load(Acquire) {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(before, in_parent, in_child) };
        is_done.store(true, Release);
    }
}

/// Counts the forks that led to this process. An object that has another generation was inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    /// A generation that no process has.
    pub const NONE: Self = Self(u32::MAX);

    pub fn current() -> Self {
        extern "C" fn begin() {
            GENERATION_IF_UNARMED.store(GENERATION.fetch_add(1, Relaxed) + 1, Relaxed);
        }
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        register(&IS_REGISTERED, [None, None, Some(begin)]);
        Self(GENERATION.load(Relaxed))
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Whether this is the current generation and no [`FaultsArmed`] exists, in one comparison.
    #[inline]
    pub fn is_current_and_unarmed(self) -> bool {
        self.0 == GENERATION_IF_UNARMED.load(Relaxed)
    }
}

/// Marks that call faults are armed. While one exists, [`ForkGeneration::is_current_and_unarmed`] is
/// false, which sends calls on the data path to their slow path at no extra cost to the fast one.
#[derive(Debug)]
pub struct FaultsArmed(ForkGeneration);

impl FaultsArmed {
    pub fn begin() -> Self {
        let generation = ForkGeneration::current();
        GENERATION_IF_UNARMED.fetch_add(1, Relaxed);
        Self(generation)
    }

    pub fn is_any() -> bool {
        !ForkGeneration(GENERATION.load(Relaxed)).is_current_and_unarmed()
    }
}

impl Drop for FaultsArmed {
    fn drop(&mut self) {
        GENERATION_IF_UNARMED.fetch_sub(self.0.is_current().into(), Relaxed);
    }
}

/// Process-wide state whose lock is held across every fork.
pub(super) trait ForkLocked: Sized + 'static {
    fn fork_lock() -> &'static ForkLock<Self>;

    /// Runs under the lock before each fork, twice if the handlers were registered twice.
    fn before_fork(&mut self) {}

    /// Runs under the lock in the child.
    fn in_child(&mut self);

    /// Registers the fork handlers. `fork` takes the locks in the reverse order of their registration.
    fn register_handlers() {
        let handlers: [Handler; 3] = [
            Some(before_fork::<Self>),
            Some(in_parent::<Self>),
            Some(in_child::<Self>),
        ];
        register(&Self::fork_lock().is_registered, handlers);
    }

    /// Whether this thread holds the lock for a fork, which means that the caller runs in a fork
    /// handler.
    fn is_forking() -> bool {
        let state = held::<Self>();
        let is_forking = state.is_some();
        Self::fork_lock()
            .forking
            .with(|forking| forking.0.set(state));
        is_forking
    }

    fn lock() -> MutexGuard<'static, Self> {
        Self::register_handlers();
        lock(&Self::fork_lock().state)
    }
}

pub(super) struct ForkLock<T: 'static> {
    state: Mutex<T>,
    is_registered: AtomicBool,
    forking: &'static LocalKey<ForkLockSlot<T>>,
}

impl<T> ForkLock<T> {
    pub const fn new(state: T, forking: &'static LocalKey<ForkLockSlot<T>>) -> Self {
        Self {
            state: Mutex::new(state),
            is_registered: AtomicBool::new(false),
            forking,
        }
    }
}

/// Where a thread keeps the lock's guard while it forks. It has no destructor, because glibc aborts if
/// it cannot allocate the record of a thread-local destructor.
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
