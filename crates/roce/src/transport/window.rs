//! The congestion window: how many packets a requester may have in flight.
//!
//! RoCE expects a lossless network that pauses senders, but a socket buffer drops packets instead.
//! The window therefore halves at each loss or CNP, and grows back slowly.

/// The window grows by one packet each time that this many are acknowledged.
const GROWTH_PERIOD: u64 = 16;
const MIN_PACKETS: u64 = 4;
/// The initial window fits in a socket buffer of the default size.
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

    /// Whether at least a quarter of the window is free. Filling each small gap that an ACK leaves
    /// would make the batches small, and then the next gaps too.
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
