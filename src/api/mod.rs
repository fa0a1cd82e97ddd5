//! The safe API, over a table of the C functions: ours, or those of the system's libraries.
//!
//! It is sound because of four rules.
//!
//! - An object is destroyed before its parents are let go of, and if that fails they are leaked
//!   (`sys/owned.rs`). Pages are a parent of their region, and posted work is one of its queue.
//! - A [`Buffer`] is registered for no remote access, so the device touches it only between a post
//!   and its completion. For that time its queue owns it (`work/ring.rs`), and no destructor has to
//!   run to keep it so.
//! - What a peer can reach is only ever seen as atomic words (`memory/shared.rs`).
//! - Waiting holds nothing: all that is in flight belongs to a queue, not to a future.

mod cm;
mod completion;
mod connection;
mod cq;
mod device;
mod domain;
mod encoding;
mod error;
mod event;
mod id;
mod memory;
mod monitor;
mod port;
mod qp;
mod srq;
mod sys;
pub mod testing;
pub mod transport;
mod watch;
mod work;

pub use cm::{ConnectRequest, Listener};
pub use completion::{Completion, Operation, Status};
pub use connection::{Connection, ConnectionOptions};
pub use cq::{CompletionQueue, CompletionQueueBuilder};
pub use device::{Backend, Device, Limits};
pub use domain::ProtectionDomain;
pub use error::{Error, PostError, Result};
pub use event::{Event, EventKind, Events, Subject};
pub use id::ObjectId;
pub use memory::{Access, Buffer, Pool, RemoteRegion, SharedRegion, SharedSlice, Window};
pub use port::{LinkLayer, Port};
pub use qp::{Destination, Endpoint, Origin, QueuePair, QueuePairBuilder, QueuePairState};
pub use srq::{SharedReceiveQueue, SharedReceiveQueueBuilder};
pub use work::{Request, Sink, Source};
