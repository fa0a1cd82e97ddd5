//! When to send an unanswered message again, and when to give up.

use std::time::{Duration, Instant};

/// The specification's time-outs are 4.096 µs times a five-bit power of two.
pub(super) fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// How patient to be with a peer, as a REQ states it.
#[derive(Clone, Copy, Debug)]
pub struct CmTimeouts {
    /// The time that the peer may take to answer, as a power of two times 4.096 µs.
    pub timeout: u8,
    /// How often a message is sent again.
    pub retries: u8,
}

impl CmTimeouts {
    /// What Linux asks for: 4.3 s, and 15 retries.
    pub const DEFAULT: Self = Self {
        timeout: 20,
        retries: 15,
    };

    /// A peer chooses the time-out, so keep it between 1 ms and 17 s.
    pub(super) fn interval(self) -> Duration {
        timeout(self.timeout.clamp(8, 22))
    }
}

/// The schedule of one unanswered message.
#[derive(Debug)]
pub(super) struct Retry {
    patience: CmTimeouts,
    interval: Duration,
    used: u8,
    /// After an MRA, the time until which retries are not counted.
    grace: Option<Instant>,
}

impl Retry {
    /// The first retries come before the peer's time is up. Duplicates are harmless, and one lost
    /// packet or a full backlog then costs half a second instead of four.
    const FIRST_INTERVAL: Duration = Duration::from_millis(500);

    pub(super) fn new(patience: CmTimeouts) -> Self {
        let interval = Self::FIRST_INTERVAL.min(patience.interval());
        Self {
            patience,
            interval,
            used: 0,
            grace: None,
        }
    }

    /// How long to wait for an answer to the latest attempt.
    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    /// The wait is over. Returns whether to try again.
    pub(super) fn again(&mut self, now: Instant) -> bool {
        self.interval = (self.interval * 2).min(self.patience.interval());
        if self.grace.is_none_or(|end| now >= end) {
            self.used += 1;
        }
        self.used <= self.patience.retries
    }

    /// The peer asked for more time. Like Linux, grant it once for each retry that is left.
    pub(super) fn extend(&mut self, now: Instant, service_timeout: u8) {
        let left = self.patience.retries.saturating_sub(self.used).max(1);
        self.grace
            .get_or_insert(now + timeout(service_timeout) * left.into());
    }
}
