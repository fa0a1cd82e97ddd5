//! A mutex for the fast path, between the threads of one process.
//!
//! It is released by a plain store, where the standard mutex uses an atomic exchange. That saves the
//! exchange, and above all the wait for earlier stores to cache lines that another core is polling. A
//! thread that is the only user gets the [bias], and then also locks with a plain store.
//!
//! The mutex is unfair until a waiter starves. Then each release yields the CPU until that waiter has
//! it.

mod bias;

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

use self::bias::{Bias, BiasAttempt, ThreadPointer};

/// The address of this thread's control block.
#[inline(always)]
pub(super) fn thread_pointer() -> u64 {
    ThreadPointer::current().0
}

/// How often a waiter checks a locked mutex before it sleeps.
const SPINS: u32 = 100;
/// The timeout of each futex wait. A release may read `sleepers` before its own store is visible, and
/// so miss a thread that is just going to sleep. That is very rare, and delays the sleeper by at most
/// this.
const LONGEST_SLEEP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// A waiter counts as starving after this long, and a release yields to it for no longer than this.
const STARVATION: Duration = Duration::from_micros(500);

/// A mutex without poisoning, like [`super::lock`].
#[derive(Default)]
pub struct BiasedMutex<T> {
    raw: RawMutex,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct RawMutex {
    bias: Bias,
    /// The ordinary lock, which threads without the bias take.
    is_taken: AtomicU32,
    sleepers: AtomicU32,
    /// How many of the sleepers have waited for longer than [`STARVATION`].
    starving: AtomicU32,
}

// SAFETY: the value is reached only through a guard, and at most one guard exists at a time.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

pub struct BiasedGuard<'a, T> {
    mutex: &'a BiasedMutex<T>,
    /// The word that is cleared to release the mutex: the ordinary lock, or the thread's flag.
    held: &'a AtomicU32,
    /// A flag belongs to one thread, so the guard is not `Send`.
    value: PhantomData<*mut T>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        Self {
            raw: RawMutex::default(),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let held = match self.raw.bias.try_lock(ThreadPointer::current()) {
            BiasAttempt::Locked(flag) => flag,
            BiasAttempt::Revoked(flag) => self.raw.lock_after_revocation(flag),
            BiasAttempt::NotBiased => self.raw.lock_unbiased(),
        };
        BiasedGuard {
            mutex: self,
            held,
            value: PhantomData,
        }
    }
}

impl RawMutex {
    #[cold]
    fn lock_after_revocation(&self, flag: &AtomicU32) -> &AtomicU32 {
        self.release(flag);
        self.lock_unbiased()
    }

    #[inline(never)]
    fn lock_unbiased(&self) -> &AtomicU32 {
        let take = || self.is_taken.swap(1, Acquire) == 0;
        if !take() {
            self.wait(&self.is_taken, &take);
        }
        if let Some(flag) = self.bias.revoke() {
            self.wait(flag, &|| flag.load(Acquire) == 0);
        }
        match self.bias.count(ThreadPointer::current()) {
            Some(flag) => {
                self.release(&self.is_taken);
                flag
            }
            None => &self.is_taken,
        }
    }

    /// Tries `attempt` whenever `word` has been cleared, until it succeeds.
    #[cold]
    fn wait(&self, word: &AtomicU32, attempt: &dyn Fn() -> bool) {
        for _ in 0..SPINS {
            if word.load(Relaxed) == 0 && attempt() {
                return;
            }
            std::hint::spin_loop();
        }
        self.sleepers.fetch_add(1, SeqCst);
        let (start, mut is_starving) = (Instant::now(), false);
        while !attempt() {
            if !is_starving && start.elapsed() > STARVATION {
                is_starving = true;
                self.starving.fetch_add(1, Relaxed);
            }
            let _ = futex::wait(word, Flags::PRIVATE, 1, Some(&LONGEST_SLEEP));
        }
        self.starving.fetch_sub(is_starving.into(), Relaxed);
        self.sleepers.fetch_sub(1, Relaxed);
    }

    #[inline(always)]
    fn release(&self, word: &AtomicU32) {
        word.store(0, Release);
        if self.sleepers.load(Relaxed) != 0 {
            self.wake(word);
        }
    }

    #[cold]
    fn wake(&self, word: &AtomicU32) {
        let _ = futex::wake(word, Flags::PRIVATE, 1);
        let start = Instant::now();
        while self.starving.load(Relaxed) != 0
            && self.is_taken.load(Relaxed) == 0
            && start.elapsed() < STARVATION
        {
            rustix::thread::sched_yield();
        }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mutex.raw.release(self.held);
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the mutex.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the mutex.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T> fmt::Debug for BiasedMutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BiasedMutex").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns() {
        let count = BiasedMutex::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..200 {
                        let mut count = count.lock();
                        let before = *count;
                        std::thread::yield_now();
                        *count = before + 1;
                    }
                });
            }
        });
        assert_eq!(*count.lock(), 800);
    }

    #[test]
    fn a_biased_thread_takes_turns_with_another() {
        let count = BiasedMutex::new(0);
        let add = || {
            let mut count = count.lock();
            *count = std::hint::black_box(*count) + 1;
        };
        std::thread::scope(|scope| {
            scope.spawn(|| (0..200_000).for_each(|_| add()));
            for _ in 0..100 {
                std::thread::yield_now();
                add();
            }
        });
        assert_eq!(*count.lock(), 200_100);
    }
}
