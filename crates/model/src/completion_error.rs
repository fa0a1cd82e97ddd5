//! Why a posted request fails. The CQE statuses at both ends, the responder's asynchronous event
//! and the log line are all derived from one [`CompletionError`].

use super::{Access, EventKind, Gid, Key, KeyError, Mtu, Psn, QpState, QpType, Qpn, Status};

/// Why one attempt to deliver a request did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A word-sized tag makes the compiler move a `Result` in aligned words. Unaligned moves defeat
// store forwarding, and so wait for all earlier stores, including those of a CQE.
#[repr(u64)]
pub enum DeliveryError {
    /// Another thread or process holds something that the request needs. Trying again does not
    /// count as a retry.
    Busy,
    /// The responder would drop the packets, so an adapter would get no answer.
    Dropped(DropReason),
    /// No receive is posted. Holds the responder's `min_rnr_timer`.
    NoReceive(u8),
    Failed(CompletionError),
}

impl From<DropReason> for DeliveryError {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

impl From<CompletionError> for DeliveryError {
    fn from(error: CompletionError) -> Self {
        Self::Failed(error)
    }
}

/// Why a request's packets are dropped without an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DropReason {
    #[error("{0} is not an address of this host")]
    UnknownGid(Gid),
    #[error("no port has LID {0}")]
    UnknownLid(u16),
    #[error("no process has QP {0}: it never existed, or its process is gone")]
    NoProcess(Qpn),
    #[error("the process of QP {0} has not answered: it has no QP in RTR toward this one")]
    Silent(Qpn),
    #[error("the process of QP {0} {1}")]
    UnusablePeer(Qpn, &'static str),
    #[error("QP {0} does not exist")]
    NoQp(Qpn),
    #[error("QP {0} is in {1}")]
    State(Qpn, QpState),
    #[error("QP {0} is of type {1}")]
    Type(Qpn, QpType),
    #[error("QP {0} is connected to QP {1}")]
    ConnectedElsewhere(Qpn, Qpn),
    #[error(
        "the request has PSN {sent} and the responder expects {expected}: sq_psn must equal the peer's rq_psn"
    )]
    Psn { sent: Psn, expected: Psn },
    #[error("the datagram has Q_Key {sent:#x} and the receiving QP has {expected:#x}")]
    Qkey { sent: u32, expected: u32 },
    #[error("the responder was reset, or served another sender, in the middle of the message")]
    Interrupted,
    #[error(
        "QP {0} at {1} does not answer: it is not in RTR toward this one, its rq_psn is not our sq_psn, or UDP does not get through"
    )]
    NoAnswer(Qpn, Gid),
    #[error("no UDP socket leads to {0}")]
    NoSocket(Gid),
    #[error("an injected fault holds the port down at one end")]
    PortDown,
}

/// An error that completes a request with a status other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompletionError {
    #[error("local buffer: {0}")]
    LocalKey(KeyError),
    #[error("remote buffer: {0}")]
    RemoteKey(KeyError),
    #[error("receive buffer: {0}")]
    ReceiveKey(KeyError),
    #[error("the message has {len} bytes, and at most {max} can go")]
    TooLong { len: u64, max: u32 },
    #[error("an atomic operation needs 8 bytes, and the request has {0}")]
    AtomicLength(u64),
    #[error("the QP's max_rd_atomic is 0, so it cannot start a read or an atomic")]
    NoInitiatorDepth,
    #[error("a UD QP cannot write, read or do an atomic")]
    OneSidedDatagram,
    #[error(
        "{outstanding} reads or atomics are outstanding, and the responder's max_dest_rd_atomic is {allowed}"
    )]
    ReadDepth { outstanding: u8, allowed: u8 },
    #[error("the responder's qp_access_flags lack {0}")]
    QpAccess(Access),
    #[error("the atomic's address {0:#x} is not a multiple of 8")]
    Unaligned(u64),
    #[error("path_mtu is {requester} at the requester and {responder} at the responder")]
    Mtu {
        requester: Mtu,
        responder: Mtu,
        read: bool,
    },
    #[error("the message has {len} bytes{} and the receive has room for {room}", if *.grh { ", counting 40 for the GRH," } else { "" })]
    ReceiveTooSmall { len: u64, room: u64, grh: bool },
    #[error("key {0} is not that of a type 2 window bound to this QP, so it cannot be invalidated")]
    RemoteInvalidate(Key),
    #[error("{0}")]
    Window(&'static str),
    #[error("XRC SRQ {0} does not exist in the target QP's domain")]
    NoSrq(Qpn),
    #[error("the responder's completion queue has overrun")]
    CqOverrun,
    #[error("the responder's shared state is damaged, or cannot be mapped")]
    Damaged,
    #[error(
        "the responder's memory cannot be reached: process_vm_writev is refused, and it could not open /proc/self/mem"
    )]
    Unreachable,
    #[error("the responder cannot be reached: {0}")]
    RetryExceeded(DropReason),
    #[error("the responder has no receive posted")]
    RnrRetryExceeded,
    #[error("the responder refused it; if that is softverbs, its log says why")]
    Nak(Status),
    #[error("the response has the wrong opcode or length, as when the two ends' path_mtu differ")]
    BadResponse,
    #[error("the requester broke the transport's rules")]
    Protocol,
    /// Holds the status of the request.
    #[error("a fault was injected into the request")]
    Injected(Status),
    /// Holds the status of the receive.
    #[error("a fault was injected into the receive")]
    InjectedReceive(Status),
}

impl CompletionError {
    /// Checks that a responder whose `max_dest_rd_atomic` is `allowed` can have `outstanding` reads and
    /// atomics in flight.
    #[inline]
    pub fn check_read_depth(outstanding: u8, allowed: u8) -> Result<(), Self> {
        match outstanding > allowed {
            true => Err(Self::ReadDepth {
                outstanding,
                allowed,
            }),
            false => Ok(()),
        }
    }

    /// A key that is equal for errors with the same cause, whatever their numbers. It limits
    /// repeats in the log and in the checker's findings.
    pub fn dedup_key(&self) -> impl std::hash::Hash + use<> {
        use std::mem::discriminant;
        let key = match self {
            Self::LocalKey(key) | Self::RemoteKey(key) | Self::ReceiveKey(key) => {
                Some(discriminant(&key.problem))
            }
            _ => None,
        };
        let reason = match self {
            Self::RetryExceeded(reason) => Some(discriminant(reason)),
            _ => None,
        };
        (discriminant(self), key, reason)
    }

    /// The status of the requester's completion.
    pub fn status(&self) -> Status {
        match self {
            Self::LocalKey(_) => Status::LocalProtection,
            Self::TooLong { .. } | Self::AtomicLength(_) => Status::LocalLength,
            Self::NoInitiatorDepth | Self::OneSidedDatagram => Status::LocalQpOperation,
            Self::Window(_) => Status::WindowBind,
            Self::Nak(status) | Self::Injected(status) => *status,
            Self::InjectedReceive(Status::LocalLength) => Status::RemoteInvalidRequest,
            Self::InjectedReceive(Status::LocalAccess) => Status::RemoteAccess,
            Self::InjectedReceive(_) => Status::RemoteOperation,
            Self::Mtu { read: true, .. } | Self::BadResponse => Status::BadResponse,
            Self::RemoteKey(_) | Self::RemoteInvalidate(_) => Status::RemoteAccess,
            Self::ReadDepth { .. }
            | Self::QpAccess(_)
            | Self::Unaligned(_)
            | Self::Mtu { read: false, .. }
            | Self::ReceiveTooSmall { .. }
            | Self::NoSrq(_)
            | Self::Protocol => Status::RemoteInvalidRequest,
            Self::ReceiveKey(_) | Self::CqOverrun | Self::Damaged | Self::Unreachable => {
                Status::RemoteOperation
            }
            Self::RetryExceeded(_) => Status::RetryExceeded,
            Self::RnrRetryExceeded => Status::RnrRetryExceeded,
        }
    }

    /// Whether the responder detects this error. A UC or UD requester is never told of such errors.
    pub fn is_remote(&self) -> bool {
        matches!(
            self.status(),
            Status::RemoteAccess | Status::RemoteInvalidRequest | Status::RemoteOperation
        )
    }

    /// The status of the responder's receive CQE, if this error fails a receive.
    pub fn receive_status(&self) -> Option<Status> {
        match self {
            Self::ReceiveKey(_) => Some(Status::LocalProtection),
            Self::ReceiveTooSmall { .. } => Some(Status::LocalLength),
            Self::RemoteInvalidate(_) => Some(Status::LocalAccess),
            Self::InjectedReceive(status) => Some(*status),
            _ => None,
        }
    }

    /// The asynchronous event that a reliable responder gets, if no receive CQE reports the error.
    pub fn event(&self) -> Option<EventKind> {
        match self {
            Self::RemoteKey(_) | Self::Unaligned(_) | Self::ReadDepth { .. } => {
                Some(EventKind::QpAccessError)
            }
            Self::QpAccess(_) | Self::Mtu { read: false, .. } | Self::NoSrq(_) | Self::Protocol => {
                Some(EventKind::QpRequestError)
            }
            Self::Damaged | Self::Unreachable => Some(EventKind::QpFatal),
            Self::Injected(Status::RemoteAccess) => Some(EventKind::QpAccessError),
            Self::Injected(Status::RemoteInvalidRequest) => Some(EventKind::QpRequestError),
            Self::Injected(Status::RemoteOperation) => Some(EventKind::QpFatal),
            _ => None,
        }
    }
}
