//! The adapter: its objects, its requester and responder, and its links to other processes.
//!
//! An [`Adapter`] is a configuration. Opening it gives a [`Context`], and starts the [`Device`] that
//! all contexts of the process share.

// In the unit tests, loom can take over the atomics.
#[cfg(test)]
extern crate loom_std as std;

mod adapter;
mod arena;
pub mod cm;
mod driver;
pub mod fault;
mod link;
pub mod live;
mod memory;
#[cfg(test)]
mod models;
mod process;
mod qp;
mod queues;
mod runtime;
mod xrc;

pub use adapter::Adapter;
pub use arena::counters;
pub use memory::advice::Advice;
pub use memory::device_memory::DeviceMemory;
pub use memory::region::{Mr, Range};
pub use memory::window::{Window, WindowType};
pub use process::context::{AddressHandle, Context, Pd, ThreadDomain};
pub use process::{Device, meter};
pub use qp::{Payload, Piece, Poster, Qp, QpOptions, QpStatus};
pub use queues::channel::Channel;
pub use queues::cq::{Cq, CqOptions};
pub use queues::receive_queue::ReceivePoster;
pub use queues::srq::{Srq, SrqSize};
pub use runtime::events;
pub use xrc::{Opening, Target, Xrcd};
