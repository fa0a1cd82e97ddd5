//! The requester's retransmission timer.
//!
//! The QP's timeout and retry count decide when to give up. They are far too slow to recover from
//! packet loss, so the requester also retransmits early, as a probe: first after a few round trips,
//! and then with exponential back-off. Probes do not count as retries.

use std::time::{Duration, Instant};

const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(4);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Timer {
    timeout: Option<Duration>,
    /// How long to wait for an answer before probing: about four round trips.
    probe_interval: Duration,
    running: Option<Running>,
}

#[derive(Debug)]
struct Running {
    /// When the wait began. It is `None` after a retransmission, which makes the round trip
    /// ambiguous (Karn's algorithm).
    since: Option<Instant>,
    probe_at: Instant,
    timeout_at: Option<Instant>,
}

pub enum Expiry {
    Probe,
    Timeout,
}

impl Timer {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            probe_interval: MIN_PROBE_INTERVAL,
            running: None,
        }
    }

    /// Starts the timer, unless it is running.
    pub fn start(&mut self, now: Instant) {
        self.running.get_or_insert(Running {
            since: Some(now),
            probe_at: now + self.probe_interval,
            timeout_at: self.timeout.map(|timeout| now + timeout),
        });
    }

    /// Stops the timer, because the responder has answered.
    pub fn answered(&mut self, now: Instant) {
        if let Some(since) = self.running.take().and_then(|running| running.since) {
            let round_trip = now.duration_since(since);
            self.probe_interval = (self.probe_interval / 2 + round_trip * 2)
                .clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL);
        }
    }

    /// Restarts the timeout, because the responder is alive but busy. The probe interval is
    /// shortened, so that probes are sent before the new timeout.
    pub fn extend(&mut self, now: Instant) {
        if let (Some(running), Some(timeout)) = (&mut self.running, self.timeout) {
            self.probe_interval = self.probe_interval.min(MIN_PROBE_INTERVAL.max(timeout / 8));
            running.probe_at = running.probe_at.min(now + self.probe_interval);
            running.timeout_at = Some(now + timeout);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let running = self.running.as_ref()?;
        Some(
            running
                .probe_at
                .min(running.timeout_at.unwrap_or(running.probe_at)),
        )
    }

    /// Returns the expiry that is due, if any, and sets the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Expiry> {
        if self.deadline()? > now {
            return None;
        }
        let running = self.running.as_mut()?;
        self.probe_interval = (self.probe_interval * 2).min(MAX_PROBE_INTERVAL);
        running.since = None;
        running.probe_at = now + self.probe_interval;
        if running.timeout_at.is_some_and(|at| at <= now) {
            running.timeout_at = self.timeout.map(|timeout| now + timeout);
            return Some(Expiry::Timeout);
        }
        Some(Expiry::Probe)
    }
}
