//! How a requester stores long payloads: through its cache, or past it.
//!
//! Where the two cores share a cache, the first is three times as fast. Where they do not, taking each
//! line from the target's cache is slower than the way through memory. The scheduler, or a virtual
//! machine's host, can change that at any time, so both ways are timed again and again.

use std::time::{Duration, Instant};

/// Up to this length, the latency of memory outweighs what the way past the cache gains.
const SHORT: u32 = 8 << 10;

/// The bytes over which one method is timed. They go round the ring several times.
const EPOCH: u32 = 2 << 20;

/// The slower method gets one epoch in this many.
const TRIAL: u32 = 16;

#[derive(Default)]
pub struct StoreMethod {
    bypasses_cache: bool,
    bytes: u32,
    epochs: u32,
    start: Option<Instant>,
    /// How long the last epoch through the cache took, and the last one past it.
    times: [Duration; 2],
}

impl StoreMethod {
    /// Counts a payload, and returns whether it goes past the cache.
    #[inline(always)]
    pub fn bypasses_cache(&mut self, len: u32) -> bool {
        if len <= SHORT {
            return false;
        }
        self.bytes += len;
        if self.bytes >= EPOCH {
            self.end_epoch(Instant::now());
        }
        self.bypasses_cache
    }

    #[cold]
    fn end_epoch(&mut self, now: Instant) {
        if let Some(start) = self.start.replace(now) {
            self.times[usize::from(self.bypasses_cache)] = now - start;
        }
        (self.bytes, self.epochs) = (self.bytes - EPOCH, self.epochs.wrapping_add(1));
        self.bypasses_cache = (self.times[1] < self.times[0]) != self.epochs.is_multiple_of(TRIAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_gets_most_epochs_also_after_a_change() {
        let (mut stores, mut now) = (StoreMethod::default(), Instant::now());
        let mut epochs_past_cache = |microseconds: [u64; 2]| {
            let epoch = |_: &u32| {
                now += Duration::from_micros(microseconds[usize::from(stores.bypasses_cache)]);
                stores.bytes = EPOCH;
                stores.end_epoch(now);
                stores.bypasses_cache
            };
            (0..10 * TRIAL).filter(epoch).count() as u32
        };
        assert!(epochs_past_cache([50, 150]) < TRIAL);
        assert!(epochs_past_cache([250, 150]) > 9 * TRIAL);
        assert!(epochs_past_cache([50, 150]) < 2 * TRIAL);
    }
}
