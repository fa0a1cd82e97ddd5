//! When a requester that hears nothing sends again.
//!
//! The QP's timeout and retry count say when to give up. They are far too slow for a network that
//! loses packets, so before each timeout the requester also probes, after a few round trips and then
//! ever more rarely. Probes use up no retries.

use std::time::{Duration, Instant};

const MIN_PATIENCE: Duration = Duration::from_millis(4);
const MAX_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Timer {
    timeout: Option<Duration>,
    /// How long a silence lasts before a probe: about four round trips.
    patience: Duration,
    running: Option<Running>,
}

#[derive(Debug)]
struct Running {
    /// When the wait began, unless a probe has made it unclear what an answer answers.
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
            patience: MIN_PATIENCE,
            running: None,
        }
    }

    /// Starts the timer, unless it is running.
    pub fn start(&mut self, now: Instant) {
        self.running.get_or_insert(Running {
            since: Some(now),
            probe_at: now + self.patience,
            timeout_at: self.timeout.map(|timeout| now + timeout),
        });
    }

    /// Stops the timer, because the responder has answered.
    pub fn answered(&mut self, now: Instant) {
        if let Some(since) = self.running.take().and_then(|running| running.since) {
            let round_trip = now.duration_since(since);
            self.patience = (self.patience / 2 + round_trip * 2).clamp(MIN_PATIENCE, MAX_PATIENCE);
        }
    }

    /// Puts the timeout off, because the responder is there but busy. Probes must ask again before it.
    pub fn extend(&mut self, now: Instant) {
        if let (Some(running), Some(timeout)) = (&mut self.running, self.timeout) {
            self.patience = self.patience.min(MIN_PATIENCE.max(timeout / 8));
            running.probe_at = running.probe_at.min(now + self.patience);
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

    /// Says what has come due, if anything, and goes on to the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Expiry> {
        if self.deadline()? > now {
            return None;
        }
        let running = self.running.as_mut()?;
        self.patience = (self.patience * 2).min(MAX_PATIENCE);
        running.since = None;
        running.probe_at = now + self.patience;
        if running.timeout_at.is_some_and(|at| at <= now) {
            running.timeout_at = self.timeout.map(|timeout| now + timeout);
            return Some(Expiry::Timeout);
        }
        Some(Expiry::Probe)
    }
}
