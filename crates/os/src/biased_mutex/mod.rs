//! A mutex for the fast path, between the threads of one process.
//!
//! It is released by a plain store, where the standard mutex uses an atomic exchange. That saves the
//! exchange, and above all the wait for earlier stores to cache lines that another core is polling. A
//! thread that is the only user gets the [bias], and then also locks with a plain store.
//!
//! The mutex is unfair until a waiter starves. Then each release yields the CPU until that waiter has
//! it.

mod favour;

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

use self::favour::{Entry, Favour, Thread};

/// The address of this thread's control block.
#[inline(always)]
pub(super) fn thread_pointer() -> u64 {
    Thread::current().0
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
const PATIENCE: Duration = Duration::from_micros(500);

/// A mutex without poisoning, like [`super::lock`].
#[derive(Default)]
pub struct BiasedMutex<T> {
    gate: Gate,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct Gate {
    favour: Favour,
    /// The ordinary lock, which threads without the bias take.
    is_taken: AtomicU32,
    sleepers: AtomicU32,
    /// How many of the sleepers have waited for longer than [`STARVATION`].
    starving: AtomicU32,
}

// SAFETY: the value is reached only through a guard, and at most one guard exists at a time.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

pub struct BiasedGuard<'a, T> {
    latch: &'a BiasedMutex<T>,
    /// The word that is cleared to release the mutex: the ordinary lock, or the thread's flag.
    held: &'a AtomicU32,
    /// A flag belongs to one thread, so the guard is not `Send`.
    value: PhantomData<*mut T>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        Self {
            gate: Gate::default(),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let held = match self.gate.favour.enter(Thread::current()) {
            Entry::Seated(seat) => seat,
            Entry::Late(seat) => self.gate.give_up(seat),
            Entry::Unfavoured => self.gate.take_in_turn(),
        };
        BiasedGuard {
            latch: self,
            held,
            value: PhantomData,
        }
    }
}

impl Gate {
    #[cold]
    fn give_up(&self, seat: &AtomicU32) -> &AtomicU32 {
        self.release(seat);
        self.take_in_turn()
    }

    #[inline(never)]
    fn take_in_turn(&self) -> &AtomicU32 {
        let take = || self.is_taken.swap(1, Acquire) == 0;
        if !take() {
            self.wait(&self.is_taken, &take);
        }
        if let Some(seat) = self.favour.end() {
            self.wait(seat, &|| seat.load(Acquire) == 0);
        }
        match self.favour.count(Thread::current()) {
            Some(seat) => {
                self.release(&self.is_taken);
                seat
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
            if !is_starving && start.elapsed() > PATIENCE {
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
            && start.elapsed() < PATIENCE
        {
            rustix::thread::sched_yield();
        }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.latch.gate.release(self.held);
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the mutex.
        unsafe { &*self.latch.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the mutex.
        unsafe { &mut *self.latch.value.get() }
    }
}

impl<T> fmt::Debug for BiasedMutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latch").finish_non_exhaustive()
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
    fn a_favourite_takes_turns_with_a_visitor() {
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
