//! What holds on every device.

mod connections;
mod datagrams;
mod ending;
#[cfg(feature = "tokio")]
mod futures;
mod lifetimes;
mod memory;
mod own_memory;
mod posting;
mod refusals;
mod shared_receives;
#[cfg(feature = "tokio")]
mod streams;
#[cfg(feature = "tokio")]
mod tasks;
mod transfer;
mod waiting;
