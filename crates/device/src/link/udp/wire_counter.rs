//! Counting and logging the packets that are dropped.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::log;
use softverbs_roce::IpUdpHeader;

use crate::arena::wire_counter::WireCounter;
use crate::link::Links;

impl Links {
    pub(crate) fn count(&self, wire_counter: WireCounter, times: u64) {
        if times > 0 {
            self.device.view().header().wire_counters[wire_counter as usize]
                .fetch_add(times, Relaxed);
        }
    }

    /// Counts a packet that is not taken. What no sound connection causes is also worth a warning.
    #[cold]
    pub(super) fn reject(
        &self,
        wire_counter: WireCounter,
        envelope: &IpUdpHeader,
        why: impl Display,
    ) {
        self.count(wire_counter, 1);
        let text = format_args!("dropped a packet from {}: {why}", envelope.source.ip());
        match wire_counter {
            WireCounter::UnknownQp | WireCounter::Busy => self.device.log().debug(text),
            _ => self
                .device
                .log()
                .warn(log::kind(("dropped", wire_counter)), text),
        }
    }
}
