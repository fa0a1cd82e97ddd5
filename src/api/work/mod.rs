//! Work: how it is asked for, handed to the device, and kept until it completes.

mod operand;
mod request;
mod ring;
mod wr_list;

use std::any::Any;
use std::sync::Arc;

pub use operand::{Memory, Sink, Source};
pub use request::{Action, Request};
pub use ring::{Reader, Ring, Writer};
pub use wr_list::{WorkRequest, WrList};

use super::Operation;

/// Something that must outlive a request.
pub type KeepAlive = Arc<dyn Any + Send + Sync>;

/// What a queue keeps of a request while the device has it.
pub struct Work {
    pub id: u64,
    pub memory: Memory,
    /// Whatever else the request points to.
    pub keep_alive: Option<KeepAlive>,
    pub len: u32,
    pub operation: Operation,
    /// Whether the program gets its completion even if it succeeds.
    pub wants_completion: bool,
}

impl Work {
    #[inline]
    pub fn receive(sink: Sink) -> Self {
        Self {
            id: sink.id,
            memory: sink.memory,
            keep_alive: None,
            len: 0,
            operation: Operation::Receive,
            wants_completion: true,
        }
    }
}

/// A `wr_id`: which queue a completion is of, and which of its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrId {
    /// The queue's seat at its CQ, and the request's sequence number.
    Qp { member: u32, sequence: u32 },
    /// The id of the SRQ, and the receive's place in it.
    Srq { srq: u64, slot: u32 },
}

impl WrId {
    /// No SRQ may have more places.
    pub const MAX_SRQ_SLOTS: u32 = 1 << 24;
    const SRQ_BIT: u64 = 1 << 63;

    #[inline]
    pub fn to_c(self) -> u64 {
        match self {
            Self::Qp { member, sequence } => u64::from(member) << 32 | u64::from(sequence),
            Self::Srq { srq, slot } => Self::SRQ_BIT | srq << 24 | u64::from(slot),
        }
    }

    #[inline]
    pub fn from_c(id: u64) -> Self {
        match id & Self::SRQ_BIT {
            0 => Self::Qp {
                member: (id >> 32) as u32,
                sequence: id as u32,
            },
            _ => Self::Srq {
                srq: (id ^ Self::SRQ_BIT) >> 24,
                slot: id as u32 % Self::MAX_SRQ_SLOTS,
            },
        }
    }
}
