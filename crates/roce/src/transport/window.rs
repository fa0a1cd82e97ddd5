//! How many packets a requester may have in flight.
//!
//! RoCE expects a network that pauses senders. A socket buffer drops instead, so the window halves
//! at each loss or congestion notification, and grows back slowly.

/// The window grows by one packet for each this many that are acknowledged.
const GROWTH_PERIOD: u64 = 16;
const MIN_PACKETS: u64 = 4;
/// At first, no more than fits in a default socket buffer.
const INITIAL_PACKETS: u64 = 32;
const MAX_PACKETS: u64 = 256;

#[derive(Debug)]
pub struct Window {
    /// The size in packets, times [`GROWTH_PERIOD`].
    scaled: u64,
}

impl Window {
    pub fn new() -> Self {
        Self {
            scaled: INITIAL_PACKETS * GROWTH_PERIOD,
        }
    }

    pub fn packets(&self) -> u64 {
        self.scaled / GROWTH_PERIOD
    }

    /// Whether it is worth starting to send. Filling each small gap that an acknowledgement leaves would
    /// make batches small, and with them the next gaps.
    pub fn has_room_for_batch(&self, in_flight: u64) -> bool {
        in_flight <= self.packets() - self.packets() / 4
    }

    pub fn grow(&mut self, acknowledged: u64) {
        self.scaled = (self.scaled + acknowledged).min(MAX_PACKETS * GROWTH_PERIOD);
    }

    pub fn shrink(&mut self) {
        self.scaled = (self.scaled / 2).max(MIN_PACKETS * GROWTH_PERIOD);
    }
}
