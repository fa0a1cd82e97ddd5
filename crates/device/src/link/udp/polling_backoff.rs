//! Stops a way of polling the socket that has wasted time, for longer each time.

use std::time::{Duration, Instant};

const MIN_PENALTY: Duration = Duration::from_millis(1);
const MAX_PENALTY: Duration = Duration::from_millis(500);
/// A period of polling in which this many batches were read was worthwhile, however it ends.
const WORTHWHILE: u32 = 32;

#[derive(Debug)]
pub struct PollingBackoff {
    not_before: Instant,
    penalty: Duration,
    /// How many batches the latest period of polling has read.
    served: u32,
}

impl PollingBackoff {
    pub fn new(now: Instant) -> Self {
        Self {
            not_before: now,
            penalty: Duration::ZERO,
            served: 0,
        }
    }

    pub fn allows(&self, now: Instant) -> bool {
        now >= self.not_before
    }

    /// Notes that a period of polling begins.
    pub fn begin(&mut self) {
        self.served = 0;
    }

    /// Notes that a batch has been read.
    pub fn serve(&mut self) {
        self.served = self.served.saturating_add(1);
    }

    /// Notes that the period has ended with time wasted, and sets the pause before the next.
    pub fn penalise(&mut self, now: Instant) {
        self.penalty = match std::mem::take(&mut self.served) {
            ..WORTHWHILE => (self.penalty * 4).clamp(MIN_PENALTY, MAX_PENALTY),
            _ => Duration::ZERO,
        };
        self.not_before = now + self.penalty;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_penalty_grows_until_a_spell_pays_for_itself() {
        let now = Instant::now();
        let mut polling_backoff = PollingBackoff::new(now);
        let penalties = [0, 0, 31, 0, 0, 0, 32, 0].map(|batches| {
            (0..batches).for_each(|_| polling_backoff.serve());
            polling_backoff.penalise(now);
            (0..).find(|wait| polling_backoff.allows(now + Duration::from_millis(*wait)))
        });
        assert_eq!(penalties, [1, 4, 16, 64, 256, 500, 0, 1].map(Some));
    }
}
