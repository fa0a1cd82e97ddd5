//! When the requester of a reliable QP sends a request again, and when it gives up. Both links use this.

use std::time::Duration;

use super::QpAttributes;
use super::timers::{RNR_RETRY_FOR_EVER, retry_timeout, rnr_delay};

/// A QP's `timeout`, `retry_cnt` and `rnr_retry`, decoded.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// How long to wait for an acknowledgement. `None` waits for ever.
    pub timeout: Option<Duration>,
    pub retries: u8,
    /// `None` retries for ever.
    pub rnr_retries: Option<u8>,
}

impl RetryPolicy {
    pub fn of(attributes: &QpAttributes) -> Self {
        Self {
            timeout: retry_timeout(attributes.timeout),
            retries: attributes.retry_count,
            rnr_retries: Some(attributes.rnr_retry).filter(|count| *count != RNR_RETRY_FOR_EVER),
        }
    }
}

/// The retries that a requester has used since it last made progress.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retries {
    timeouts: u8,
    rnr_naks: u8,
}

impl Retries {
    /// Counts an ACK timeout, and says whether the request may be sent again.
    #[must_use]
    pub fn count_timeout(&mut self, policy: &RetryPolicy) -> bool {
        let may_retry = self.timeouts < policy.retries;
        self.timeouts += u8::from(may_retry);
        may_retry
    }

    /// Counts an RNR NAK that carries `timer`, the responder's `min_rnr_timer`. Returns how long to
    /// wait before the request is sent again, or `None` if the RNR retries are used up.
    pub fn count_rnr_nak(&mut self, policy: &RetryPolicy, timer: u8) -> Option<Duration> {
        if policy.rnr_retries == Some(self.rnr_naks) {
            return None;
        }
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        self.clear_timeouts();
        Some(match policy.rnr_retries {
            Some(_) => rnr_delay(timer),
            // Endless retries on a short timer must not keep a core busy, so they slow down to 2.55 ms.
            None => rnr_delay(timer).max(rnr_delay(1) * u32::from(self.rnr_naks)),
        })
    }

    /// Gives the request all its ACK timeouts again, because the responder has shown that it is there.
    pub fn clear_timeouts(&mut self) {
        self.timeouts = 0;
    }

    pub fn has_had_rnr_nak(&self) -> bool {
        self.rnr_naks > 0
    }
}
