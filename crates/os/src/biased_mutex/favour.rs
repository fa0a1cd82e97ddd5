//! Letting the one thread that keeps taking a latch do so with no atomic operation.
//!
//! The favourite marks its seat, then looks whether it is still favoured. Any other thread takes the
//! ordinary lock, ends the favour, then looks at the seat. [Fences](fence) make one see the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::fence;

/// So many threads can ever be favoured. A former favourite may still be about to mark its seat, so no
/// seat goes to a second thread.
const SEATS: usize = 4;
/// Turns in a row that earn the favour. Ending it costs about as much as it saves in so many, so each
/// end doubles them, [`DOUBLINGS`] times at most.
const STREAK: u32 = 256;
const DOUBLINGS: u32 = 8;

/// Tells the living threads apart. It is a multiple of [`SEATS`], and not 0.
#[derive(Clone, Copy)]
pub(super) struct Thread(pub u64);

impl Thread {
    /// The address of its control block: in a shared object, a thread-local would cost a call.
    #[inline(always)]
    pub fn current() -> Self {
        let pointer;
        // SAFETY: the ABI keeps the thread pointer there, and it never changes.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nomem, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
        }
        Self(pointer)
    }
}

/// What came of trying a seat.
pub(super) enum Entry<'a> {
    /// The latch is held until this is cleared.
    Seated(&'a AtomicU32),
    /// The favour has just ended, and this must be cleared for the thread that ended it.
    Late(&'a AtomicU32),
    Unfavoured,
}

/// All but the seats change only under the ordinary lock.
#[derive(Default)]
pub(super) struct Favour {
    /// The favourite plus the number of its seat, or 0.
    favourite: AtomicU64,
    /// 1 while its thread holds the latch.
    seats: [AtomicU32; SEATS],
    owners: [AtomicU64; SEATS],
    last: AtomicU64,
    streak: AtomicU32,
    doublings: AtomicU32,
}

impl Favour {
    #[inline(always)]
    pub fn enter(&self, me: Thread) -> Entry<'_> {
        let favourite = self.favourite.load(Relaxed);
        let seat = self.seats.get((favourite ^ me.0) as usize);
        // A thread that holds the latch already must not get it again.
        let Some(seat) = seat.filter(|seat| seat.load(Relaxed) == 0) else {
            return Entry::Unfavoured;
        };
        seat.store(1, Relaxed);
        fence::light();
        match self.favourite.load(Acquire) == favourite {
            true => Entry::Seated(seat),
            false => Entry::Late(seat),
        }
    }

    /// Ends any favour, and gives the seat that must be clear before the latch is the caller's.
    #[inline]
    pub fn end(&self) -> Option<&AtomicU32> {
        let favourite = Some(self.favourite.load(Relaxed)).filter(|word| *word != 0)?;
        self.favourite.store(0, Relaxed);
        self.last.store(0, Relaxed);
        let doublings = self.doublings.load(Relaxed) + 1;
        self.doublings.store(doublings.min(DOUBLINGS), Relaxed);
        fence::heavy();
        Some(&self.seats[favourite as usize % SEATS])
    }

    /// Counts a turn. If that earns the favour, the caller is in the seat that this gives.
    #[inline]
    pub fn count(&self, me: Thread) -> Option<&AtomicU32> {
        let streak = match self.last.load(Relaxed) == me.0 {
            true => self.streak.load(Relaxed).wrapping_add(1),
            false => 1,
        };
        self.last.store(me.0, Relaxed);
        self.streak.store(streak, Relaxed);
        (streak == STREAK << self.doublings.load(Relaxed)).then(|| self.grant(me))?
    }

    #[cold]
    fn grant(&self, me: Thread) -> Option<&AtomicU32> {
        let is_mine = |owner: &AtomicU64| [me.0, 0].contains(&owner.load(Relaxed));
        let number = self.owners.iter().position(is_mine)?;
        fence::is_available().then(|| {
            self.owners[number].store(me.0, Relaxed);
            self.seats[number].store(1, Relaxed);
            self.favourite.store(me.0 + number as u64, Relaxed);
            &self.seats[number]
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Release;

    use loom_std::model::{self, yield_now};

    use super::*;

    const FIRST: Thread = Thread(64);
    const SECOND: Thread = Thread(128);

    /// How many turns `thread` needs to be favoured.
    fn earn(favour: &Favour, thread: Thread) -> Option<u32> {
        favour.end();
        let leave = |seat: &AtomicU32| seat.store(0, Release);
        (1..=STREAK << DOUBLINGS).find(|_| favour.count(thread).map(leave).is_some())
    }

    #[test]
    fn each_end_makes_the_favour_harder_to_earn_and_seats_run_out() {
        let favour = Favour::default();
        let turns = [1, 2, 1, 3, 4, 5, 2].map(|thread| earn(&favour, Thread(64 * thread)));
        let streaks = turns.map(|turns| turns.map_or(0, |turns| turns / STREAK));
        assert_eq!(streaks, [1, 2, 4, 8, 16, 0, 32]);
    }

    #[test]
    fn only_the_favourite_is_seated_and_only_once() {
        let favour = Favour::default();
        earn(&favour, FIRST);
        let seated = [SECOND, FIRST, FIRST].map(|me| matches!(favour.enter(me), Entry::Seated(_)));
        assert_eq!(seated, [false, true, false]);
    }

    #[test]
    fn a_favourite_never_holds_the_latch_beside_its_successor() {
        let shared = Arc::new((Favour::default(), AtomicU32::new(0)));
        earn(&shared.0, FIRST);
        let start = Arc::as_ptr(&shared).addr();
        model::explore(start..start + size_of_val(&*shared), 3, move || {
            let add = |count: &AtomicU32| count.store(count.load(Relaxed) + 1, Relaxed);
            let theirs = Arc::clone(&shared);
            let first = model::spawn(move || {
                let turn = |_: &u32| match theirs.0.enter(FIRST) {
                    Entry::Seated(seat) => {
                        add(&theirs.1);
                        seat.store(0, Release);
                        true
                    }
                    Entry::Late(seat) => {
                        seat.store(0, Release);
                        false
                    }
                    Entry::Unfavoured => false,
                };
                (0..2).filter(turn).count() as u32
            });
            let (favour, count) = &*shared;
            let seat = favour.end().unwrap();
            while seat.load(Acquire) != 0 {
                yield_now();
            }
            let seat = favour.grant(SECOND).unwrap();
            add(count);
            let turns = first.join();
            assert_eq!((count.load(Relaxed), seat.load(Relaxed)), (turns + 1, 1));
        });
    }
}
