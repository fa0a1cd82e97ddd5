//! The two links to a peer: shared memory on one host, and RoCEv2 over UDP.

pub mod datagram;
pub mod multicast;
pub mod shm;
pub mod udp;
pub mod xrc_target;
