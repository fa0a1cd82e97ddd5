//! The requester's side of [staging](crate::queues::staging).

mod stores;
mod timer;
mod writer;

pub use self::timer::{Direction, StagingTimer};
pub use self::writer::RingWriter;
