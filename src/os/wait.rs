//! Ways to wait for another process without a wake-up from it.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a running peer may take over a small step.
const BRIEF: Duration = Duration::from_micros(10);

/// Spins until `attempt` succeeds, for a few microseconds at most.
pub fn briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + BRIEF;
    loop {
        for _ in 0..4 {
            std::hint::spin_loop();
        }
        let outcome = attempt();
        if outcome.is_some() || Instant::now() >= deadline {
            return outcome;
        }
    }
}

/// Pauses that grow, so that a short wait ends soon and a long one costs no CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    steps: u8,
}

impl Backoff {
    pub fn next(&mut self) -> Duration {
        let pause = Duration::from_micros(20 << self.steps);
        self.steps = (self.steps + 1).min(10);
        pause
    }

    pub fn sleep(&mut self) {
        let pause = self.next().try_into().expect("it is a few milliseconds");
        let _ = rustix::thread::nanosleep(&pause);
    }
}

/// Empty polls before a thread that has its core to itself offers it to others.
const PATIENT: u32 = 2048;
/// The same for a thread whose last offer was taken up.
const CROWDED: u32 = 64;
/// A yield that takes longer than this has let another thread run.
const SWITCH: Duration = Duration::from_micros(2);

thread_local! {
    /// This thread's empty polls in a row, and how many it may make before it yields.
    static POLLS: Cell<(u32, u32)> = const { Cell::new((0, PATIENT)) };
}

/// Notes the outcome of a poll. A thread that finds nothing for long gives up the CPU, since what
/// it waits for may need that CPU.
#[inline]
pub fn polled(found: bool) {
    POLLS.with(|polls| {
        let (empty, limit) = polls.get();
        polls.set(match found {
            true => (0, limit),
            false if empty < limit => (empty + 1, limit),
            false => (0, give_way(limit)),
        });
    });
}

#[cold]
fn give_way(limit: u32) -> u32 {
    let start = Instant::now();
    rustix::thread::sched_yield();
    if start.elapsed() > SWITCH {
        CROWDED
    } else {
        (limit * 2).min(PATIENT)
    }
}
