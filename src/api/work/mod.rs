//! Work: how it is asked for, handed to the device, and kept until it completes.

mod chain;
mod operand;
mod request;
mod ring;

use std::any::Any;
use std::sync::Arc;

pub use chain::{Chain, Linked};
pub use operand::{Memory, Sink, Source};
pub use request::{Action, Request};
pub use ring::{Reader, Ring, Writer};

use super::Operation;

/// Something that must outlive a request.
pub type Held = Arc<dyn Any + Send + Sync>;

/// What a queue keeps of a request while the device has it.
pub struct Work {
    pub id: u64,
    pub memory: Memory,
    /// Whatever else the request points to.
    pub held: Option<Held>,
    pub len: u32,
    pub operation: Operation,
    /// Whether the program gets its completion even if it succeeds.
    pub is_awaited: bool,
}

impl Work {
    #[inline]
    pub fn receive(sink: Sink) -> Self {
        Self {
            id: sink.id,
            memory: sink.memory,
            held: None,
            len: 0,
            operation: Operation::Receive,
            is_awaited: true,
        }
    }
}

/// A `wr_id`: which queue a completion is of, and which of its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    /// The queue's seat at its CQ, and the request's sequence number.
    Own { seat: u32, sequence: u32 },
    /// The id of the SRQ, and the receive's place in it.
    Shared { srq: u64, place: u32 },
}

impl Ticket {
    /// No SRQ may have more places.
    pub const PLACES: u32 = 1 << 24;
    const SHARED: u64 = 1 << 63;

    #[inline]
    pub fn to_c(self) -> u64 {
        match self {
            Self::Own { seat, sequence } => u64::from(seat) << 32 | u64::from(sequence),
            Self::Shared { srq, place } => Self::SHARED | srq << 24 | u64::from(place),
        }
    }

    #[inline]
    pub fn from_c(id: u64) -> Self {
        match id & Self::SHARED {
            0 => Self::Own {
                seat: (id >> 32) as u32,
                sequence: id as u32,
            },
            _ => Self::Shared {
                srq: (id ^ Self::SHARED) >> 24,
                place: id as u32 % Self::PLACES,
            },
        }
    }
}
