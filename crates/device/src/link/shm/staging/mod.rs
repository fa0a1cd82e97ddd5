//! The requester's side of [staging](crate::queues::staging).

mod sender;
mod stores;
mod timer;

pub use self::sender::Sender;
pub use self::timer::{Direction, Timer};
