//! A work request as the transport sees it, and how it is cut into packets.

use std::ops::Range;

use super::{byte_range, packet_count};
use crate::packet::{AtomicEth, Feth, PacketHeader, PacketOp, Reth, TransportService};
use softverbs_model::{self as model, ImmOrInv, Psn, Qpn};

/// The most response packets that one read request asks for. A responder sends as fast as it can,
/// so a longer read is asked for piece by piece, as the window allows. The pieces have fixed bounds,
/// because a repeated request must lie within one that the responder has seen.
const READ_PIECE: u64 = 32;

/// An entry of the send queue.
#[derive(Clone, Copy, Debug)]
pub struct RequesterWqe {
    pub service: TransportService,
    pub destination: Qpn,
    pub work: WqeOp,
    pub solicited: bool,
    pub fence: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum WqeOp {
    Send {
        length: u32,
        imm_or_inv: ImmOrInv,
    },
    Write {
        target: Reth,
        immediate: Option<u32>,
    },
    Read(Reth),
    Atomic(AtomicEth),
    AtomicWrite(Reth),
    Flush(Feth, Reth),
    /// A bind or a local invalidation, which sends nothing.
    Local,
}

/// One request packet.
pub struct Piece {
    pub header: PacketHeader,
    /// Its payload, as a range of the request's local buffers.
    pub payload: Range<u32>,
    /// The PSNs that it takes: more than one only for a read.
    pub psns: u64,
}

impl WqeOp {
    /// What a verbs operation does with local buffers of `length` bytes.
    pub fn new(operation: model::Operation, length: u32) -> Self {
        use model::Operation::*;
        match operation {
            Send(imm_or_inv) => Self::Send { length, imm_or_inv },
            Write { to, immediate } => Self::Write {
                target: Reth::new(to, length),
                immediate,
            },
            Read { from } => Self::Read(Reth::new(from, length)),
            Atomic { at, atomic } => Self::Atomic(AtomicEth {
                word: at,
                operation: atomic,
            }),
            AtomicWrite { to, .. } => Self::AtomicWrite(Reth::new(to, 8)),
            Flush { at, len, placement } => {
                let whole_region = len.is_none();
                Self::Flush(
                    Feth {
                        placement,
                        whole_region,
                    },
                    Reth::new(at, len.unwrap_or(0)),
                )
            }
            Bind(_) | LocalInvalidate(_) => Self::Local,
        }
    }

    /// Whether a mere acknowledgement cannot complete this. Such work counts against
    /// `max_rd_atomic`.
    pub(super) fn needs_response(&self) -> bool {
        match self {
            Self::Read(_) | Self::Atomic(_) | Self::AtomicWrite(_) | Self::Flush(..) => true,
            Self::Send { .. } | Self::Write { .. } | Self::Local => false,
        }
    }

    /// How many PSNs this takes.
    pub(super) fn psns(&self, mtu: u32) -> u64 {
        match *self {
            Self::Send { length, .. } => packet_count(length, mtu),
            Self::Write { target, .. } | Self::Read(target) => packet_count(target.length, mtu),
            Self::Atomic(_) | Self::AtomicWrite(_) | Self::Flush(..) => 1,
            Self::Local => 0,
        }
    }

    /// Whether the response with this number is the last that its request packet asked for.
    pub(super) fn ends_piece(&self, mtu: u32, index: u64) -> bool {
        (index + 1).is_multiple_of(READ_PIECE) || index + 1 == self.psns(mtu)
    }
}

impl RequesterWqe {
    /// All its packets, when its first PSN is `first`.
    pub fn pieces(&self, mtu: u32, first: Psn) -> impl Iterator<Item = Piece> {
        let mut index = 0;
        std::iter::from_fn(move || {
            let psn = first.after(index as u32);
            let piece = (index < self.work.psns(mtu)).then(|| self.piece(mtu, index, psn))??;
            index += piece.psns;
            Some(piece)
        })
    }

    /// The packet that takes this request's PSN number `index`, which is `psn`. Local work has none.
    pub(super) fn piece(&self, mtu: u32, index: u64, psn: Psn) -> Option<Piece> {
        let total = self.work.psns(mtu);
        let (first, last) = (index == 0, index + 1 == total);
        let mut psns = 1;
        let (operation, payload, consumes_receive) = match self.work {
            WqeOp::Send { length, imm_or_inv } => {
                let imm_or_inv = if last { imm_or_inv } else { ImmOrInv::None };
                let payload = byte_range(length, mtu, index, 1);
                (
                    PacketOp::Send {
                        first,
                        last,
                        imm_or_inv,
                    },
                    payload,
                    last,
                )
            }
            WqeOp::Write { target, immediate } => {
                let immediate = immediate.filter(|_| last);
                let operation = PacketOp::Write {
                    target: first.then_some(target),
                    last,
                    immediate,
                };
                let payload = byte_range(target.length, mtu, index, 1);
                (operation, payload, immediate.is_some())
            }
            WqeOp::Read(source) => {
                psns = (READ_PIECE - index % READ_PIECE).min(total - index);
                let bytes = byte_range(source.length, mtu, index, psns);
                let source = source.slice(bytes.start, bytes.end - bytes.start);
                (PacketOp::Read(source), 0..0, false)
            }
            WqeOp::Atomic(atomic) => (PacketOp::Atomic(atomic), 0..0, false),
            WqeOp::AtomicWrite(target) => (PacketOp::AtomicWrite(target), 0..8, false),
            WqeOp::Flush(feth, range) => (PacketOp::Flush(feth, range), 0..0, false),
            WqeOp::Local => return None,
        };
        let header = PacketHeader {
            solicited: self.solicited && consumes_receive,
            ack_request: self.service.is_reliable() && (last || self.work.needs_response()),
            ..PacketHeader::new(self.service, operation, self.destination, psn)
        };
        Some(Piece {
            header,
            payload,
            psns,
        })
    }
}
