//! The InfiniBand transport packet that a RoCEv2 datagram carries.
//!
//! A [`PacketHeader`] is a plain value that can hold only the fields that its opcode has. A
//! [`Packet`] adds a borrowed payload. The ICRC depends on the IP header, so [`super::IpUdpHeader`]
//! computes it.

mod decode;
mod encode;
#[cfg(test)]
mod tests;

use softverbs_model::{
    Access, Atomic, CompletionError, ImmOrInv, Key, Port, Psn, QpType, Qpn, RemoteAddress, Status,
};

/// The length of the base transport header.
pub const BTH_LEN: usize = 12;
/// The length of the invariant CRC that ends each packet.
pub const ICRC_LEN: usize = 4;
/// The most bytes of transport headers that one packet has: BTH, XRCETH and AtomicETH.
pub const MAX_HEADER_LEN: usize = BTH_LEN + 4 + 28;

/// A parsed packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub header: PacketHeader,
    /// The payload, without its padding.
    pub payload: &'a [u8],
}

/// The base transport header and the extended headers that its opcode calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketHeader {
    pub service: TransportService,
    pub operation: PacketOp,
    pub destination: Qpn,
    pub psn: Psn,
    pub pkey: u16,
    pub solicited: bool,
    pub ack_request: bool,
}

impl PacketHeader {
    /// A header in the default partition, with no flag set.
    pub fn new(service: TransportService, operation: PacketOp, destination: Qpn, psn: Psn) -> Self {
        Self {
            service,
            operation,
            destination,
            psn,
            pkey: Port::PKEY,
            solicited: false,
            ack_request: false,
        }
    }
}

/// The transport service, with the header that it adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportService {
    Rc,
    Uc,
    Ud {
        qkey: u32,
        source: Qpn,
    },
    /// Only requests name an SRQ: in a response, `srq` is 0.
    Xrc {
        srq: u32,
    },
}

impl TransportService {
    /// The service of a QP type. The caller must fill in a UD request's DETH or an XRC request's
    /// SRQ.
    pub fn of(qp_type: QpType) -> Self {
        match qp_type {
            QpType::Rc => Self::Rc,
            QpType::Uc => Self::Uc,
            QpType::Ud => Self::Ud {
                qkey: 0,
                source: Qpn::default(),
            },
            QpType::XrcSend | QpType::XrcReceive => Self::Xrc { srq: 0 },
        }
    }

    /// Whether requests are acknowledged.
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc { .. })
    }
}

/// The position of a packet in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    pub fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (false, false) => Self::Middle,
        }
    }

    pub fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// A packet's operation, with the extended headers that belong to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketOp {
    /// Only the last packet of a message has an `imm_or_inv`.
    Send {
        first: bool,
        last: bool,
        imm_or_inv: ImmOrInv,
    },
    /// The first packet is the one with a `target`. Only the last has an `immediate`.
    Write {
        target: Option<Reth>,
        last: bool,
        immediate: Option<u32>,
    },
    Read(Reth),
    Atomic(AtomicEth),
    /// The payload is the eight bytes to store.
    AtomicWrite(Reth),
    Flush(Feth, Reth),
    /// A middle packet has no `aeth`; the others do.
    ReadResponse {
        position: Position,
        aeth: Option<Aeth>,
    },
    Ack(Aeth),
    AtomicAck {
        aeth: Aeth,
        original: u64,
    },
    /// A congestion notification packet (CNP): the QP's packets have met a congested queue. Its
    /// opcode names no transport service, so it is parsed as RC.
    Congestion,
    /// The low five bits of an opcode that the service does not define.
    Reserved(u8),
}

impl PacketOp {
    pub fn read_response(position: Position, aeth: Aeth) -> Self {
        let aeth = (position != Position::Middle).then_some(aeth);
        Self::ReadResponse { position, aeth }
    }

    /// Whether the packet can complete a receive WQE, successfully or not.
    pub fn takes_receive(&self) -> bool {
        matches!(
            self,
            Self::Send { .. }
                | Self::Write {
                    immediate: Some(_),
                    ..
                }
        )
    }

    /// Whether the packet goes from a responder to a requester.
    pub fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. } | Self::Ack(_) | Self::AtomicAck { .. } | Self::Congestion
        )
    }
}

/// The RDMA extended transport header: a range of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    pub key: Key,
    pub length: u32,
}

impl Reth {
    pub fn new(start: RemoteAddress, length: u32) -> Self {
        Self {
            address: start.address,
            key: start.rkey,
            length,
        }
    }

    pub fn start(self) -> RemoteAddress {
        RemoteAddress {
            address: self.address,
            rkey: self.key,
        }
    }

    /// The `length` bytes that begin `offset` bytes into this range.
    pub fn slice(self, offset: u32, length: u32) -> Self {
        Self {
            address: self.address.wrapping_add(offset.into()),
            key: self.key,
            length,
        }
    }
}

/// The atomic extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicEth {
    pub word: RemoteAddress,
    pub operation: Atomic,
}

/// The flush extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feth {
    /// The placement type as access flags: global visibility, persistence, or both.
    pub placement: Access,
    pub whole_region: bool,
}

impl Feth {
    /// The two placement bits are the flush access flags, shifted right by this much.
    const PLACEMENT_SHIFT: u32 = Access::FLUSH_GLOBAL.bits().ilog2();
    const WHOLE_REGION: u32 = 1 << 4;
}

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// How many messages the responder has completed, modulo 2²⁴.
    pub msn: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack {
        credits: u8,
    },
    /// No receive was posted. `timer` is the five-bit code of how long to wait.
    ReceiverNotReady {
        timer: u8,
    },
    /// A packet was lost: the PSN is the one that the responder expects.
    OutOfSequence,
    Fatal(Nak),
}

impl Syndrome {
    /// An acknowledgement that gives no end-to-end credit count.
    pub const ACK: Self = Self::Ack { credits: 31 };
}

/// A negative acknowledgement that ends the connection. The value is its code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

impl Nak {
    /// The NAK that reports a responder's error to the requester.
    pub fn of(error: &CompletionError) -> Self {
        match error.status() {
            Status::RemoteInvalidRequest => Self::InvalidRequest,
            Status::RemoteAccess => Self::RemoteAccess,
            _ => Self::RemoteOperation,
        }
    }

    pub fn status(self) -> Status {
        match self {
            Self::InvalidRequest => Status::RemoteInvalidRequest,
            Self::RemoteAccess => Status::RemoteAccess,
            Self::RemoteOperation => Status::RemoteOperation,
        }
    }
}

/// An opcode has three bits of transport service, followed by five bits of operation.
mod opcode {
    pub const SERVICE: u8 = 0xe0;
    pub const RC: u8 = 0x00;
    pub const UC: u8 = 0x20;
    pub const UD: u8 = 0x60;
    pub const XRC: u8 = 0xa0;
    /// A whole opcode, from the RoCEv2 annex.
    pub const CNP: u8 = 0x81;

    pub const SEND_FIRST: u8 = 0x00;
    pub const SEND_MIDDLE: u8 = 0x01;
    pub const SEND_LAST: u8 = 0x02;
    pub const SEND_LAST_IMMEDIATE: u8 = 0x03;
    pub const SEND_ONLY: u8 = 0x04;
    pub const SEND_ONLY_IMMEDIATE: u8 = 0x05;
    pub const WRITE_FIRST: u8 = 0x06;
    pub const WRITE_MIDDLE: u8 = 0x07;
    pub const WRITE_LAST: u8 = 0x08;
    pub const WRITE_LAST_IMMEDIATE: u8 = 0x09;
    pub const WRITE_ONLY: u8 = 0x0a;
    pub const WRITE_ONLY_IMMEDIATE: u8 = 0x0b;
    pub const READ: u8 = 0x0c;
    pub const RESPONSE_FIRST: u8 = 0x0d;
    pub const RESPONSE_MIDDLE: u8 = 0x0e;
    pub const RESPONSE_LAST: u8 = 0x0f;
    pub const RESPONSE_ONLY: u8 = 0x10;
    pub const ACK: u8 = 0x11;
    pub const ATOMIC_ACK: u8 = 0x12;
    pub const COMPARE_SWAP: u8 = 0x13;
    pub const FETCH_ADD: u8 = 0x14;
    pub const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub const FLUSH: u8 = 0x1c;
    pub const ATOMIC_WRITE: u8 = 0x1d;
}

/// How many bytes of padding follow a payload.
fn padding(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}
