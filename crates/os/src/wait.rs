//! Ways to wait for another process without a wake-up from it.

use std::time::{Duration, Instant};

/// How long a running peer may take over a small step. loom needs steps that no clock decides.
const BRIEF: Duration = Duration::from_micros(if cfg!(test) { 0 } else { 10 });

/// Spins until `attempt` succeeds, with `pause` before each, for a few microseconds at most.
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

/// Pauses that grow, so that a short wait ends soon and a long one costs no CPU.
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
