//! RoCEv2 packets, and the state machines of the transport and the connection manager. Nothing here
//! does I/O: packets and the time are passed in as arguments.

#![forbid(unsafe_code)]

pub mod cm;
mod ip_udp;
pub mod packet;
pub mod pcap;
pub mod transport;

pub use ip_udp::IpUdpHeader;

/// Makes a property test try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
