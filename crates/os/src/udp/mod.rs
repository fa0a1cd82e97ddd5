//! UDP sockets that move datagrams in batches, and a port that many processes share.

mod group;
mod outbox;
mod roster;
mod socket;
mod steering;
#[cfg(test)]
mod tests;

pub use group::Member;
pub use outbox::Outbox;
pub use socket::{Batch, Inbox, Socket};
pub use steering::Addressee;
