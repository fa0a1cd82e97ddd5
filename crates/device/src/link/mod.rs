//! The two links to a peer: shared memory on one host, and RoCEv2 over UDP.

pub mod shm;
pub mod udp;
