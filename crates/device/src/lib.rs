//! The adapter in software: its objects, its requester and responder, and its links to peers.
//!
//! A [`Driver`] opens an [`Adapter`], which gives a [`Session`] in which objects are created. Each folder
//! uses only those before it in this list, and reaches a later one only through a trait of its own:
//! `arena`, `runtime`, `adapter`, `fault`, `process`, `memory`, `queues`, `link`, `qp`, `xrc`, `cm`,
//! `driver`, `live`.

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
pub use driver::{Driver, Session};
pub use memory::advice::Advice;
pub use memory::device_memory::DeviceMemory;
pub use memory::domain::{AddressHandle, Pd, ThreadDomain};
pub use memory::region::{Mr, Range};
pub use memory::window::{Window, WindowType};
pub use process::context::Context;
pub use process::{Device, meter};
pub use qp::{Poster, Qp, QpOptions, QpStatus};
pub use queues::channel::Channel;
pub use queues::cq::{Cq, CqOptions};
pub use queues::qp_core::QpCore;
pub use queues::receive_queue::ReceivePoster;
pub use queues::send::wqe::{Payload, Piece};
pub use queues::srq::{Srq, SrqSize};
pub use runtime::events;
pub use xrc::{Opening, Target, Xrcd};
