//! When to send an unanswered message again, and when to give up.

use std::time::{Duration, Instant};

/// The specification's time-outs are 4.096 µs times a five-bit power of two.
pub(super) fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

/// The response timeout and retry count that a REQ states.
#[derive(Clone, Copy, Debug)]
pub struct CmTimeouts {
    /// The time that the peer may take to answer, as a power of two times 4.096 µs.
    pub timeout: u8,
    /// How many times a message is retransmitted.
    pub retries: u8,
}

impl CmTimeouts {
    /// Linux's `CMA_CM_RESPONSE_TIMEOUT` (4.3 s) and `CMA_MAX_CM_RETRIES`.
    pub const DEFAULT: Self = Self {
        timeout: 20,
        retries: 15,
    };

    /// The timeout as a duration. A peer chooses it, so it is clamped to between 1 ms and 17 s.
    pub(super) fn interval(self) -> Duration {
        timeout(self.timeout.clamp(8, 22))
    }
}

/// The retransmission schedule of one unanswered message.
#[derive(Debug)]
pub(super) struct Retry {
    timeouts: CmTimeouts,
    interval: Duration,
    used: u8,
    /// After an MRA, the time until which retries are not counted.
    grace: Option<Instant>,
}

impl Retry {
    /// The first retransmissions come before the response timeout. Duplicates are harmless, and a
    /// lost packet or a full backlog then costs half a second instead of four.
    const FIRST_INTERVAL: Duration = Duration::from_millis(500);

    pub(super) fn new(timeouts: CmTimeouts) -> Self {
        let interval = Self::FIRST_INTERVAL.min(timeouts.interval());
        Self {
            timeouts,
            interval,
            used: 0,
            grace: None,
        }
    }

    /// How long to wait for an answer to the latest attempt.
    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    /// Called when an attempt has timed out. Returns whether to retransmit.
    pub(super) fn again(&mut self, now: Instant) -> bool {
        self.interval = (self.interval * 2).min(self.timeouts.interval());
        if self.grace.is_none_or(|end| now >= end) {
            self.used += 1;
        }
        self.used <= self.timeouts.retries
    }

    /// Handles an MRA. As in Linux, its service timeout is granted once for each remaining retry.
    pub(super) fn extend(&mut self, now: Instant, service_timeout: u8) {
        let left = self.timeouts.retries.saturating_sub(self.used).max(1);
        self.grace
            .get_or_insert(now + timeout(service_timeout) * left.into());
    }
}
