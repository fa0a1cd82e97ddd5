//! How fast UC and UD packets may leave.
//!
//! Nothing tells their sender of a loss. So it takes the receiver's socket buffer to be like its own,
//! and keeps to a rate at which that lasts while the receiver is late.

use std::time::{Duration, Instant};

/// How long the receiver may be away before its buffer is full.
const ABSENCE: Duration = Duration::from_millis(2);
/// How far a sender may run ahead of the rate. It stops there, and goes on in bursts of half that.
const LEAD: Duration = Duration::from_micros(500);
/// How long a congestion notification holds packets back.
const PAUSE: Duration = Duration::from_micros(500);
/// What the kernel charges for a datagram, beside its payload.
const OVERHEAD: u64 = 1024;

#[derive(Debug)]
pub struct Pacer {
    buffer_len: u64,
    /// When all that was admitted would have left, at the rate.
    clear_at: Instant,
}

impl Pacer {
    pub fn new(now: Instant, buffer_len: usize) -> Self {
        Self {
            buffer_len: buffer_len.max(1) as u64,
            clear_at: now,
        }
    }

    /// Admits nothing for a moment. Notifications go on while the congestion does, and so do pauses.
    pub fn pause(&mut self, now: Instant) {
        self.clear_at = self.clear_at.max(now + LEAD + PAUSE);
    }

    /// Counts a packet with `len` bytes of payload, or says when to ask again.
    pub fn admit(&mut self, now: Instant, len: u32) -> Result<(), Instant> {
        if self.clear_at > now + LEAD {
            return Err(self.clear_at - LEAD / 2);
        }
        let time = ABSENCE.as_nanos() as u64 * (u64::from(len) + OVERHEAD) / self.buffer_len;
        self.clear_at = self.clear_at.max(now) + Duration::from_nanos(time);
        Ok(())
    }
}
