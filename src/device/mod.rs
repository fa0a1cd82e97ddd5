//! The adapter: its objects, its requester and responder, and its links to other processes.
//!
//! An [`Adapter`] is a configuration. Opening it gives a [`Context`], and starts the [`Device`] that
//! all contexts of the process share.

mod access;
mod adapter;
mod advice;
mod channel;
pub mod cm;
mod context;
pub mod counters;
mod cq;
mod datagram;
mod detours;
mod device_memory;
mod engine;
pub mod events;
mod fabric;
pub mod injector;
mod keys;
mod life;
#[cfg(feature = "cli")]
pub mod live;
pub mod meter;
mod multicast;
mod node;
mod pacing;
mod qp;
mod receive_queue;
mod region;
mod responder;
mod shared;
mod srq;
mod stale;
mod table;
mod waiting;
mod window;
mod wire;
mod xrc;

pub use adapter::Adapter;
pub use advice::Advice;
pub use channel::Channel;
pub use context::{AddressHandle, Context, Pd, ThreadDomain};
pub use cq::{Cq, CqOptions};
pub use device_memory::DeviceMemory;
pub use node::Device;
pub use qp::{Payload, Piece, Poster, Qp, QpOptions, QpStatus};
pub use receive_queue::ReceivePoster;
pub use region::{Mr, Range};
pub use srq::{Srq, SrqSize};
pub use window::{Window, WindowType};
pub use xrc::{Opening, Target, Xrcd};
