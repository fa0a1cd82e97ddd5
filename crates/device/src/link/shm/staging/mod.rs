//! The requester's side of [staging](crate::queues::staging).

mod sender;
mod stores;
mod timer;

pub use self::sender::RingWriter;
pub use self::timer::{Direction, StagingTimer};
