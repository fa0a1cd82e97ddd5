//! Paces UC and UD packets.
//!
//! Their sender is never told of a loss. It therefore assumes that the receiver's socket buffer is
//! as large as its own, and sends slowly enough not to fill that buffer while the receiver is
//! briefly descheduled.

use std::time::{Duration, Instant};

/// How long the receiver may go without reading before its buffer is full.
const RECEIVER_STALL: Duration = Duration::from_millis(2);
/// How far a sender may run ahead of the rate. It then waits, and continues in bursts of half that.
const LEAD: Duration = Duration::from_micros(500);
/// How long a congestion notification holds packets back.
const PAUSE: Duration = Duration::from_micros(500);
/// The bytes that the kernel charges to a socket buffer for each datagram, besides its payload.
const OVERHEAD: u64 = 1024;

#[derive(Debug)]
pub struct Pacer {
    buffer_len: u64,
    /// When the packets admitted so far would all have left, at the paced rate.
    clear_at: Instant,
}

impl Pacer {
    pub fn new(now: Instant, buffer_len: usize) -> Self {
        Self {
            buffer_len: buffer_len.max(1) as u64,
            clear_at: now,
        }
    }

    /// Stops sending briefly, after a CNP. CNPs keep coming for as long as the congestion lasts.
    pub fn pause(&mut self, now: Instant) {
        self.clear_at = self.clear_at.max(now + LEAD + PAUSE);
    }

    /// Accounts for a packet with `len` bytes of payload, or returns the time to try again.
    pub fn admit(&mut self, now: Instant, len: u32) -> Result<(), Instant> {
        if self.clear_at > now + LEAD {
            return Err(self.clear_at - LEAD / 2);
        }
        let time = RECEIVER_STALL.as_nanos() as u64 * (u64::from(len) + OVERHEAD) / self.buffer_len;
        self.clear_at = self.clear_at.max(now) + Duration::from_nanos(time);
        Ok(())
    }
}
