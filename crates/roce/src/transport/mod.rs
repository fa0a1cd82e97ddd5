//! The requester and the responder of a QP's transport, as state machines.
//!
//! The [`Requester`] turns the WQEs of a [`RequesterBackend`] into packets, and responses into
//! completions. The [`Responder`] checks the order of request packets, and passes each one exactly
//! once to a [`ResponderBackend`]. Neither reads a clock or allocates memory per packet.

mod pace;
mod request;
mod requester;
mod responder;
#[cfg(any(test, fuzzing))]
pub mod sim;
#[cfg(test)]
mod tests;
mod timer;
mod window;

pub use pace::Pacer;
pub use request::{ReadCount, RequesterWqe, WqeOp};
pub use requester::{Requester, RequesterBackend, RequesterConfig, RequesterError};
pub use responder::{
    Disposition, ExecuteError, MAX_RESOURCES, PacketPayload, PartialMessage, ProtocolViolation,
    Responder, ResponderBackend, ResponderCheckpoint, ResponderConfig,
};

use softverbs_model::Psn;

/// The longest message that the protocol allows.
const MAX_MESSAGE_LEN: u32 = 1 << 31;

/// A PSN extended to 64 bits. It never wraps, so it can be compared and subtracted directly.
type Sequence = u64;

const PSN_SPACE: u64 = 1 << 24;

/// The sequence number of a first PSN. It leaves room below for the PSNs of earlier packets.
fn first_sequence(psn: Psn) -> Sequence {
    PSN_SPACE + u64::from(psn.get())
}

fn psn_of(sequence: Sequence) -> Psn {
    Psn::new((sequence % PSN_SPACE) as u32)
}

/// The sequence number with this PSN that is nearest to `near`.
fn sequence_of(psn: Psn, near: Sequence) -> Sequence {
    let lowest = near - PSN_SPACE / 2;
    lowest + u64::from(psn.get()).wrapping_sub(lowest) % PSN_SPACE
}

/// How many packets carry `length` bytes. An empty message takes one.
fn packet_count(length: u32, mtu: u32) -> u64 {
    length.div_ceil(mtu).max(1).into()
}

/// The byte range of a message that `count` packets carry, starting with packet number `index`.
fn byte_range(length: u32, mtu: u32, index: u64, count: u64) -> std::ops::Range<u32> {
    let boundary = |index: u64| (index * u64::from(mtu)).min(length.into()) as u32;
    boundary(index)..boundary(index + count)
}
