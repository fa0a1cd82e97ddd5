//! The safe API, over a table of the C functions: ours, or those of the system's libraries.
//!
//! Five rules make it sound.
//!
//! - A C object is destroyed before its parents are dropped, and if that fails they are leaked
//!   (`sys/owned.rs`). Memory is a parent of its MR, and posted work is a parent of its queue.
//! - A [`Buffer`] is registered without remote access, so the device accesses it only between a post
//!   and its completion. For that time its queue owns it (`work/ring.rs`), and that does not depend
//!   on any destructor running.
//! - Registering the program's memory takes its owner, and gives that back only after the MR is
//!   deregistered (`sys/owner.rs`).
//! - Memory that a peer can write is accessed only through atomics (`memory/shared.rs`).
//! - Memory in flight belongs to a queue and never to a future, so any future can be dropped or
//!   forgotten.

mod cm;
mod completion;
mod connection;
mod cq;
mod device;
mod domain;
mod driver;
mod encoding;
mod error;
mod event;
#[cfg(feature = "tokio")]
mod handle;
mod id;
mod memory;
mod monitor;
mod port;
mod qp;
mod srq;
mod sys;
pub mod testing;
pub mod transport;
mod wait_list;
mod watch;
mod work;

pub use cm::{ConnectRequest, Listener};
pub use completion::{Completion, Operation, Status};
#[cfg(feature = "tokio")]
pub use connection::ConnectionStream;
pub use connection::{Connection, ConnectionOptions, ReceiveHalf, SendHalf};
pub use cq::{CompletionQueue, CompletionQueueBuilder};
pub use device::{Backend, Device, Limits};
pub use domain::ProtectionDomain;
pub use error::{Error, PostError, RegisterError, Result};
pub use event::{Event, EventKind, Events, Subject};
#[cfg(feature = "tokio")]
pub use handle::QueuePairHandle;
pub use id::ObjectId;
pub use memory::{
    Access, Buffer, FrozenBuffer, Pool, RemoteRegion, SharedRegion, SharedSlice, Window,
};
pub use port::{LinkLayer, Port};
pub use qp::{Destination, Endpoint, Origin, QueuePair, QueuePairBuilder, QueuePairState};
pub use srq::{SharedReceiveQueue, SharedReceiveQueueBuilder};
#[cfg(feature = "tokio")]
pub use work::LocalMemory;
pub use work::{Request, Sink, Source};
