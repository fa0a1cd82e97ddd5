//! What can go wrong with a packet. Each kind is counted in the arena.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::log;
use softverbs_roce::IpUdpHeader;

use crate::process::Device;

macro_rules! incidents {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Incident {
            $($(#[$doc])* $variant,)*
        }

        impl Incident {
            /// Each with its counter's name, in the order of the counters.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];
        }
    };
}

incidents! {
    Malformed = "port_rcv_malformed",
    WrongIcrc = "port_rcv_wrong_icrc",
    /// No such QP is connected, or it is of another type or in no state to respond.
    UnknownQp = "port_rcv_unknown_qp",
    WrongSource = "port_rcv_wrong_source",
    /// A P_Key or a Q_Key.
    WrongKey = "port_rcv_wrong_key",
    Duplicate = "port_rcv_duplicates",
    OutOfSequence = "port_rcv_out_of_sequence",
    NoReceive = "port_rcv_no_receive",
    /// A request that broke the protocol, or failed the responder's checks.
    Refused = "port_rcv_refused",
    /// A lock that the request needed stayed taken.
    Busy = "port_rcv_busy",
    Retransmitted = "port_xmit_retransmissions",
    SendFailed = "port_xmit_errors",
    Congestion = "port_rcv_congestion_notifications",
}

impl Device {
    pub(crate) fn count(&self, incident: Incident, times: u64) {
        if times > 0 {
            self.host().header().incidents[incident as usize].fetch_add(times, Relaxed);
        }
    }

    /// Counts a packet that is not taken. What no sound connection causes is also worth a warning.
    #[cold]
    pub(super) fn reject(&self, incident: Incident, envelope: &IpUdpHeader, why: impl Display) {
        self.count(incident, 1);
        let text = format_args!("dropped a packet from {}: {why}", envelope.source.ip());
        match incident {
            Incident::UnknownQp | Incident::Busy => self.log().debug(text),
            _ => self.log().warn(log::kind(("dropped", incident)), text),
        }
    }
}
