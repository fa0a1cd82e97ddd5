//! Holds back a way of reading the socket that has not paid for itself, for longer each time.

use std::time::{Duration, Instant};

const MIN_PENALTY: Duration = Duration::from_millis(1);
const MAX_PENALTY: Duration = Duration::from_millis(500);
/// A spell in which this many batches were read has paid for itself, however it ends.
const WORTHWHILE: u32 = 32;

#[derive(Debug)]
pub struct Restraint {
    not_before: Instant,
    penalty: Duration,
    /// The batches that the latest spell has read.
    served: u32,
}

impl Restraint {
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

    /// A spell begins.
    pub fn begin(&mut self) {
        self.served = 0;
    }

    /// It has read a batch.
    pub fn serve(&mut self) {
        self.served = self.served.saturating_add(1);
    }

    /// It has ended in a loss of time.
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
        let mut restraint = Restraint::new(now);
        let penalties = [0, 0, 31, 0, 0, 0, 32, 0].map(|batches| {
            (0..batches).for_each(|_| restraint.serve());
            restraint.penalise(now);
            (0..).find(|wait| restraint.allows(now + Duration::from_millis(*wait)))
        });
        assert_eq!(penalties, [1, 4, 16, 64, 256, 500, 0, 1].map(Some));
    }
}
