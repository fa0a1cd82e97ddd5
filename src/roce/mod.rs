//! Packets and protocol state machines. Time and packets are arguments: nothing here does I/O.

#![forbid(unsafe_code)]

pub mod cm;
