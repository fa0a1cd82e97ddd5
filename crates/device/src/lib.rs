//! The adapter: its objects, its requester and responder, and its links to other processes.
//!
//! An [`Adapter`] is a configuration. Opening it gives a [`Context`], and starts the [`Device`] that
//! all contexts of the process share.

// In the unit tests, loom can take over the atomics.
#[cfg(test)]
extern crate loom_std as std;

mod adapter;
mod arena;
mod channel;
pub mod cm;
mod context;
pub mod counters;
mod datagram;
mod detours;
mod engine;
pub mod events;
pub mod fault;
mod life;
mod link;
pub mod live;
mod memory;
pub mod meter;
mod multicast;
mod node;
mod pacing;
mod queues;
mod repair;
mod table;
mod waiting;
mod xrc;

pub use adapter::Adapter;
pub use channel::Channel;
pub use context::{AddressHandle, Context, Pd, ThreadDomain};
pub use memory::advice::Advice;
pub use memory::device_memory::DeviceMemory;
pub use memory::region::{Mr, Range};
pub use memory::window::{Window, WindowType};
pub use node::Device;
pub use queues::cq::{Cq, CqOptions};
pub use queues::qp::{Payload, Piece, Poster, Qp, QpOptions, QpStatus};
pub use queues::receive_queue::ReceivePoster;
pub use queues::srq::{Srq, SrqSize};
pub use xrc::{Opening, Target, Xrcd};
