//! Completions: the Rust form of a CQE, with its operation and status.

use std::fmt;

use super::work::{Memory, Work};
use super::{Buffer, Error, ObjectId, Origin, Result};
use softverbs_abi::*;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send, of any kind.
    Send,
    /// An RDMA write, with or without immediate data.
    Write,
    /// An RDMA read.
    Read,
    /// A fetch-and-add.
    FetchAdd,
    /// A compare-and-swap.
    CompareSwap,
    /// An atomic write.
    AtomicWrite,
    /// A flush of the peer's memory.
    Flush,
    /// The binding of a window.
    Bind,
    /// The invalidation of a window.
    Invalidate,
    /// A receive.
    Receive,
    /// A receive that was consumed by the peer's RDMA write with immediate data. Its buffer is
    /// empty.
    ReceiveWrite,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::FetchAdd => "fetch-and-add",
            Self::CompareSwap => "compare-and-swap",
            Self::AtomicWrite => "atomic write",
            Self::Flush => "flush",
            Self::Bind => "window bind",
            Self::Invalidate => "invalidation",
            Self::Receive => "receive",
            Self::ReceiveWrite => "receive of an RDMA write",
        })
    }
}

pub(super) const FLUSHED: u32 = 5;

macro_rules! statuses {
    ($($status:ident = $number:pat, $name:literal, $meaning:literal;)*) => {
        /// The status of a completion. After any failure, the queue pair flushes its remaining
        /// work.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = concat!("`", $name, "`: ", $meaning, ".")] $status,)*
            /// A status that this release has no name for.
            #[non_exhaustive]
            Other {
                /// The value of `enum ibv_wc_status`.
                number: u32,
            },
        }

        impl Status {
            #[inline]
            fn from_c(number: u32) -> Self {
                match number {
                    $($number => Self::$status,)*
                    _ => Self::Other { number },
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$status => f.write_str(concat!($meaning, " (", $name, ")")),)*
                    Self::Other { number } => write!(f, "status {number}"),
                }
            }
        }
    };
}

statuses! {
    Success = 0, "IBV_WC_SUCCESS", "it succeeded";
    LocalLength = 1, "IBV_WC_LOC_LEN_ERR", "the message is longer than the receive, or than the port allows";
    LocalOperation = 2, "IBV_WC_LOC_QP_OP_ERR", "the queue pair cannot do this";
    LocalProtection = 4, "IBV_WC_LOC_PROT_ERR", "the device may not use the local memory";
    Flushed = FLUSHED, "IBV_WC_WR_FLUSH_ERR", "the queue pair has failed, or was disconnected or dropped";
    WindowBind = 6, "IBV_WC_MW_BIND_ERR", "the window cannot be bound in this way";
    BadResponse = 7, "IBV_WC_BAD_RESP_ERR", "the peer's answer does not fit the request";
    LocalAccess = 8, "IBV_WC_LOC_ACCESS_ERR", "the peer's write with immediate data was not allowed";
    RemoteInvalidRequest = 9, "IBV_WC_REM_INV_REQ_ERR", "the peer found the request invalid, or too long for its receive";
    RemoteAccess = 10, "IBV_WC_REM_ACCESS_ERR", "the peer's memory does not allow this key, range or operation";
    RemoteOperation = 11, "IBV_WC_REM_OP_ERR", "the peer could not carry the request out";
    RetryExceeded = 12, "IBV_WC_RETRY_EXC_ERR", "the peer does not answer";
    RnrRetryExceeded = 13, "IBV_WC_RNR_RETRY_EXC_ERR", "the peer has posted no receive";
    RemoteAbort = 16, "IBV_WC_REM_ABORT_ERR", "the peer gave the operation up";
    Fatal = 19, "IBV_WC_FATAL_ERR", "the device has failed";
    ResponseTimeout = 20, "IBV_WC_RESP_TIMEOUT_ERR", "the response did not come in time";
    General = 21, "IBV_WC_GENERAL_ERR", "the device met an error of another kind";
}

/// The result of a request or a receive. It returns the buffers, whether the work succeeded or not.
#[must_use = "it may say that the request failed"]
pub struct Completion {
    id: u64,
    memory: Memory,
    queue_pair: ObjectId,
    status: u32,
    len: u32,
    operation: Operation,
    detail: Detail,
}

/// The fields that only some kinds of completion have.
#[derive(Clone, Copy, Debug)]
pub(super) enum Detail {
    None,
    Immediate(u32),
    Invalidated(u32),
    Previous(u64),
    Datagram(Origin, Option<u32>),
}

impl Completion {
    /// Builds the completion of a send queue's request.
    #[inline]
    pub(super) fn of_request(
        mut work: Work,
        queue_pair: ObjectId,
        status: u32,
        detail: Detail,
    ) -> Self {
        let len = if status == 0 { work.len } else { 0 };
        if work.operation == Operation::Read {
            work.memory.set_filled(len as usize);
        }
        Self {
            id: work.id,
            memory: work.memory,
            queue_pair,
            status,
            len,
            operation: work.operation,
            detail,
        }
    }

    /// Builds the completion of a receive. `header` is the GRH of a datagram.
    #[inline(always)]
    pub(super) fn of_receive(
        mut work: Work,
        queue_pair: ObjectId,
        wc: &ibv_wc,
        header: Option<[u8; 40]>,
    ) -> Self {
        let (mut operation, mut len, mut detail) = (Operation::Receive, 0, Detail::None);
        if wc.status == 0 {
            let immediate = (wc.wc_flags & IBV_WC_WITH_IMM != 0).then(|| u32::from_be(wc.imm_data));
            len = wc.byte_len;
            if let Some(header) = header {
                len = len.saturating_sub(header.len() as u32);
                detail = Detail::Datagram(Origin::new(wc, header), immediate);
            } else if let Some(immediate) = immediate {
                detail = Detail::Immediate(immediate);
            } else if wc.wc_flags & IBV_WC_WITH_INV != 0 {
                detail = Detail::Invalidated(wc.imm_data);
            }
            if wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
                operation = Operation::ReceiveWrite;
            }
        }
        let filled = if operation == Operation::Receive {
            len
        } else {
            0
        };
        work.memory.set_filled(filled as usize);
        Self {
            id: work.id,
            memory: work.memory,
            queue_pair,
            status: wc.status,
            len,
            operation,
            detail,
        }
    }

    pub(super) fn set_id(&mut self, id: u64) {
        self.id = id;
    }

    pub(super) fn into_memory(self) -> Memory {
        self.memory
    }

    /// Returns the completion if it succeeded. Otherwise it drops the buffers, and returns
    /// [`Error::Failed`].
    #[inline(always)]
    pub fn into_result(self) -> Result<Self> {
        match self.status {
            0 => Ok(self),
            status => Err(Error::Failed {
                operation: self.operation,
                status: Status::from_c(status),
            }),
        }
    }

    /// Whether the work succeeded, and if not, why.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_c(self.status)
    }

    /// The kind of work. Unlike the opcode of a C completion, it is valid for a failure too.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The id that was set with [`Request::id`](crate::Request::id) or
    /// [`Sink::id`](crate::Sink::id), or 0.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The [id](crate::QueuePair::id) of the queue pair that the work was posted to.
    #[inline]
    pub fn queue_pair(&self) -> ObjectId {
        self.queue_pair
    }

    /// The number of bytes that were transferred, or 0 for a failure. A datagram's GRH does not
    /// count.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len as usize
    }

    /// The immediate data that came with a message, in this machine's byte order.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        match self.detail {
            Detail::Immediate(immediate) => Some(immediate),
            Detail::Datagram(_, immediate) => immediate,
            _ => None,
        }
    }

    /// The rkey of the window that the received message invalidated.
    pub fn invalidated_key(&self) -> Option<u32> {
        match self.detail {
            Detail::Invalidated(key) => Some(key),
            _ => None,
        }
    }

    /// What the peer's word held before a fetch-and-add or a compare-and-swap.
    #[inline]
    pub fn previous_value(&self) -> Option<u64> {
        match self.detail {
            Detail::Previous(value) => Some(value),
            _ => None,
        }
    }

    /// The sender of a received datagram.
    #[inline]
    pub fn origin(&self) -> Option<Origin> {
        match self.detail {
            Detail::Datagram(origin, _) => Some(origin),
            _ => None,
        }
    }

    /// The bytes of the first buffer. They are empty if the work had no buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.memory.buffers().first().map_or(&[], |buffer| buffer)
    }

    /// Returns the buffer, if the work was posted with one. Of several, it returns the first.
    #[inline]
    #[must_use]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self.memory {
            Memory::One(buffer) => Some(buffer),
            other => other.into_buffers().into_iter().next(),
        }
    }

    /// Returns all the buffers. If they were posted in a `Vec`, this is that `Vec`.
    #[must_use]
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.memory.into_buffers()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("operation", &self.operation)
            .field("status", &self.status())
            .field("id", &self.id)
            .field("queue_pair", &self.queue_pair)
            .field("byte_len", &self.len)
            .field("detail", &self.detail)
            .finish_non_exhaustive()
    }
}
