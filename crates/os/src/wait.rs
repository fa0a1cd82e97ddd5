//! Spinning and back-off, for waits that no wake-up ends.

use std::time::{Duration, Instant};

/// How long a running peer may need for a small step. It is 0 in unit tests, because loom needs an
/// execution that does not depend on a clock.
const BRIEF: Duration = Duration::from_micros(if cfg!(test) { 0 } else { 10 });

/// Calls `attempt` until it succeeds, for a few microseconds at most. It spins for `pause` before each
/// call.
pub fn spin_briefly<T>(pause: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + BRIEF;
    loop {
        spin_until(Instant::now() + pause);
        let outcome = attempt();
        if outcome.is_some() || Instant::now() >= deadline {
            return outcome;
        }
    }
}

/// Exponential back-off from 20 µs to 20 ms, so that a short wait ends soon and a long one costs no
/// CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    steps: u8,
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        let pause = Duration::from_micros(20 << self.steps);
        self.steps = (self.steps + 1).min(10);
        pause
    }

    /// Whether the pauses so far add up to some milliseconds.
    pub fn has_grown(&self) -> bool {
        self.steps >= 8
    }

    pub fn sleep(&mut self) {
        let pause = self
            .next_pause()
            .try_into()
            .expect("it is a few milliseconds");
        let _ = rustix::thread::nanosleep(&pause);
    }
}

pub fn spin_until(deadline: Instant) {
    while Instant::now() < deadline {
        std::hint::spin_loop();
    }
}
