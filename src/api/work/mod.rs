//! Work requests: how the program describes them, how they become C WRs, and what a queue keeps
//! until they complete.

mod operand;
mod request;
mod ring;
mod wr_list;

use std::any::Any;
use std::sync::Arc;

#[cfg(feature = "tokio")]
pub use operand::LocalMemory;
pub use operand::{Memory, Sink, Source};
pub use request::{Action, Request};
pub use ring::{Reader, Ring, Writer};
pub use wr_list::{WorkRequest, WrList};

use super::Operation;

/// An object, such as an address handle or a window, that must outlive a request.
pub type KeepAlive = Arc<dyn Any + Send + Sync>;

/// What a queue keeps for each WQE until it completes.
pub struct Work {
    pub id: u64,
    pub memory: Memory,
    /// The object that the WR points to, apart from its memory.
    pub keep_alive: Option<KeepAlive>,
    pub len: u32,
    pub operation: Operation,
    /// Whether the program gets a completion even if the work succeeds.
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

/// The contents of a `wr_id`, which lead from a CQE to its queue and its [`Work`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrId {
    /// Work of a QP's own queue: the queue's index in the CQ's member table, and the WQE's sequence
    /// number.
    Qp { member: u32, sequence: u32 },
    /// A receive of an SRQ: the SRQ's id, and the receive's slot.
    Srq { srq: u64, slot: u32 },
}

impl WrId {
    /// The most slots that the encoding allows an SRQ.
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
