//! Biased locking: a thread that keeps taking a mutex may do so without atomic read-modify-writes.
//!
//! The thread that has the bias sets its flag, and then checks that it still has the bias. Any other
//! thread takes the ordinary lock, revokes the bias, and then waits for that flag to clear. This is
//! Dekker's protocol with [asymmetric fences](fence), so at least one of the two sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::fence;

/// How many different threads can get the bias in a mutex's lifetime. A thread that has lost it may
/// still be about to set its flag, so no flag is ever given to a second thread.
const FLAGS: usize = 4;
/// How many consecutive acquisitions earn a thread the bias. A revocation costs about what the bias
/// saves in that many, so each revocation doubles the number, at most [`DOUBLINGS`] times.
const STREAK: u32 = 256;
const DOUBLINGS: u32 = 8;

/// Identifies a live thread. The value is a multiple of [`FLAGS`], and is not 0.
#[derive(Clone, Copy)]
pub(super) struct ThreadPointer(pub u64);

impl ThreadPointer {
    /// Reads the address of the thread's control block. In a shared object, a thread-local variable
    /// would cost a function call.
    #[inline(always)]
    pub fn current() -> Self {
        let pointer;
        // SAFETY: the ELF TLS ABI keeps the thread pointer there, and it is constant for a thread.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nomem, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
        }
        Self(pointer)
    }
}

/// The result of trying to lock through the bias.
pub(super) enum BiasAttempt<'a> {
    /// The caller holds the mutex until it clears this flag.
    Locked(&'a AtomicU32),
    /// The bias has just been revoked. The caller must clear this flag, for which the revoker may wait.
    Revoked(&'a AtomicU32),
    NotBiased,
}

/// Every field but `flags` changes only under the ordinary lock.
#[derive(Default)]
pub(super) struct Bias {
    /// The pointer of the thread that has the bias plus the index of its flag, or 0.
    biased_to: AtomicU64,
    /// Each flag is 1 while its thread holds the mutex.
    flags: [AtomicU32; FLAGS],
    /// The thread to which each flag belongs, or 0.
    owners: [AtomicU64; FLAGS],
    /// The last thread to take the ordinary lock, which has taken it `streak` times in a row.
    last: AtomicU64,
    streak: AtomicU32,
    doublings: AtomicU32,
}

impl Bias {
    #[inline(always)]
    pub fn try_lock(&self, me: ThreadPointer) -> BiasAttempt<'_> {
        let biased_to = self.biased_to.load(Relaxed);
        let flag = self.flags.get((biased_to ^ me.0) as usize);
        // The XOR gives a valid index only for the thread that has the bias. If its flag is set, it
        // holds the mutex already and must not get it again.
        let Some(flag) = flag.filter(|flag| flag.load(Relaxed) == 0) else {
            return BiasAttempt::NotBiased;
        };
        flag.store(1, Relaxed);
        fence::light();
        match self.biased_to.load(Acquire) == biased_to {
            true => BiasAttempt::Locked(flag),
            false => BiasAttempt::Revoked(flag),
        }
    }

    /// Revokes the bias, if a thread has it, and returns that thread's flag. The caller holds the mutex
    /// only once the flag is clear.
    #[inline]
    pub fn revoke(&self) -> Option<&AtomicU32> {
        let biased_to = Some(self.biased_to.load(Relaxed)).filter(|word| *word != 0)?;
        self.biased_to.store(0, Relaxed);
        self.last.store(0, Relaxed);
        let doublings = self.doublings.load(Relaxed) + 1;
        self.doublings.store(doublings.min(DOUBLINGS), Relaxed);
        fence::heavy();
        Some(&self.flags[biased_to as usize % FLAGS])
    }

    /// Counts an acquisition of the ordinary lock. If that earns the bias, the caller also holds the
    /// mutex through the flag that is returned.
    #[inline]
    pub fn count(&self, me: ThreadPointer) -> Option<&AtomicU32> {
        let streak = match self.last.load(Relaxed) == me.0 {
            true => self.streak.load(Relaxed).wrapping_add(1),
            false => 1,
        };
        self.last.store(me.0, Relaxed);
        self.streak.store(streak, Relaxed);
        (streak == STREAK << self.doublings.load(Relaxed)).then(|| self.grant(me))?
    }

    #[cold]
    fn grant(&self, me: ThreadPointer) -> Option<&AtomicU32> {
        let is_mine = |owner: &AtomicU64| [me.0, 0].contains(&owner.load(Relaxed));
        let number = self.owners.iter().position(is_mine)?;
        fence::is_available().then(|| {
            self.owners[number].store(me.0, Relaxed);
            self.flags[number].store(1, Relaxed);
            self.biased_to.store(me.0 + number as u64, Relaxed);
            &self.flags[number]
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Release;

    use loom_std::model::{self, yield_now};

    use super::*;

    const FIRST: ThreadPointer = ThreadPointer(64);
    const SECOND: ThreadPointer = ThreadPointer(128);

    /// How many acquisitions `thread` needs to get the bias.
    fn earn(bias: &Bias, thread: ThreadPointer) -> Option<u32> {
        bias.revoke();
        let leave = |flag: &AtomicU32| flag.store(0, Release);
        (1..=STREAK << DOUBLINGS).find(|_| bias.count(thread).map(leave).is_some())
    }

    #[test]
    fn each_revocation_makes_the_bias_harder_to_earn_and_flags_run_out() {
        let bias = Bias::default();
        let acquisitions =
            [1, 2, 1, 3, 4, 5, 2].map(|thread| earn(&bias, ThreadPointer(64 * thread)));
        let streaks = acquisitions
            .map(|acquisitions| acquisitions.map_or(0, |acquisitions| acquisitions / STREAK));
        assert_eq!(streaks, [1, 2, 4, 8, 16, 0, 32]);
    }

    #[test]
    fn only_the_biased_thread_locks_with_a_flag_and_only_once() {
        let bias = Bias::default();
        earn(&bias, FIRST);
        let locked =
            [SECOND, FIRST, FIRST].map(|me| matches!(bias.try_lock(me), BiasAttempt::Locked(_)));
        assert_eq!(locked, [false, true, false]);
    }

    #[test]
    fn a_biased_thread_never_holds_the_mutex_beside_its_successor() {
        let shared = Arc::new((Bias::default(), AtomicU32::new(0)));
        earn(&shared.0, FIRST);
        let start = Arc::as_ptr(&shared).addr();
        model::explore(start..start + size_of_val(&*shared), 3, move || {
            let add = |count: &AtomicU32| count.store(count.load(Relaxed) + 1, Relaxed);
            let theirs = Arc::clone(&shared);
            let first = model::spawn(move || {
                let acquire = |_: &u32| match theirs.0.try_lock(FIRST) {
                    BiasAttempt::Locked(flag) => {
                        add(&theirs.1);
                        flag.store(0, Release);
                        true
                    }
                    BiasAttempt::Revoked(flag) => {
                        flag.store(0, Release);
                        false
                    }
                    BiasAttempt::NotBiased => false,
                };
                (0..2).filter(acquire).count() as u32
            });
            let (bias, count) = &*shared;
            let flag = bias.revoke().unwrap();
            while flag.load(Acquire) != 0 {
                yield_now();
            }
            let flag = bias.grant(SECOND).unwrap();
            add(count);
            let acquisitions = first.join();
            assert_eq!(
                (count.load(Relaxed), flag.load(Relaxed)),
                (acquisitions + 1, 1)
            );
        });
    }
}
