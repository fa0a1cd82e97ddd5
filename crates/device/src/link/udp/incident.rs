//! Counting and logging the packets that are dropped.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::log;
use softverbs_roce::IpUdpHeader;

use crate::arena::incident::Incident;
use crate::link::Links;

impl Links {
    pub(crate) fn count(&self, incident: Incident, times: u64) {
        if times > 0 {
            self.device.host().header().incidents[incident as usize].fetch_add(times, Relaxed);
        }
    }

    /// Counts a packet that is not taken. What no sound connection causes is also worth a warning.
    #[cold]
    pub(super) fn reject(&self, incident: Incident, envelope: &IpUdpHeader, why: impl Display) {
        self.count(incident, 1);
        let text = format_args!("dropped a packet from {}: {why}", envelope.source.ip());
        match incident {
            Incident::UnknownQp | Incident::Busy => self.device.log().debug(text),
            _ => self
                .device
                .log()
                .warn(log::kind(("dropped", incident)), text),
        }
    }
}
