//! A mutex for the fast path, between the threads of one process.
//!
//! It is released by a plain store, where the standard one exchanges. That saves an atomic operation,
//! and above all the wait for earlier stores to lines that another core is polling.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::thread::futex::{self, Flags, Timespec};

/// Looks at a taken latch before its waiter sleeps.
const SPINS: u32 = 100;
/// A release may read `sleepers` before its own store is visible, and so miss one that has just come.
/// That is all but impossible, since falling asleep takes far longer, and it costs no more than this.
const LONGEST_SLEEP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// As [`super::lock`], it knows no poisoning.
#[derive(Default)]
pub struct Latch<T> {
    gate: Gate,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct Gate {
    is_taken: AtomicU32,
    sleepers: AtomicU32,
}

// SAFETY: only the one guard reaches the value.
unsafe impl<T: Send> Sync for Latch<T> {}

pub struct Guard<'a, T> {
    latch: &'a Latch<T>,
    value: PhantomData<&'a mut T>,
}

impl<T> Latch<T> {
    pub fn new(value: T) -> Self {
        Self {
            gate: Gate::default(),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.gate.take() {
            self.gate.wait();
        }
        Guard {
            latch: self,
            value: PhantomData,
        }
    }
}

impl Gate {
    #[inline(always)]
    fn take(&self) -> bool {
        self.is_taken.swap(1, Acquire) == 0
    }

    #[cold]
    fn wait(&self) {
        for _ in 0..SPINS {
            std::hint::spin_loop();
            if self.is_taken.load(Relaxed) == 0 && self.take() {
                return;
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        while !self.take() {
            let _ = futex::wait(&self.is_taken, Flags::PRIVATE, 1, Some(&LONGEST_SLEEP));
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn wake(&self) {
        let _ = futex::wake(&self.is_taken, Flags::PRIVATE, 1);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let gate = &self.latch.gate;
        gate.is_taken.store(0, Release);
        if gate.sleepers.load(Relaxed) != 0 {
            gate.wake();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the latch.
        unsafe { &*self.latch.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the latch.
        unsafe { &mut *self.latch.value.get() }
    }
}

impl<T> fmt::Debug for Latch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latch").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns() {
        let count = Latch::new(0);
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
}
