//! What can go wrong with a packet. Each kind has a counter in the arena.

macro_rules! wire_counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum WireCounter {
            $($(#[$doc])* $variant,)*
        }

        impl WireCounter {
            /// Each with its counter's name, in the order of the counters.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];
        }
    };
}

wire_counters! {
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
