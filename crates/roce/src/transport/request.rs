//! A send WQE as the transport sees it, and its segmentation into packets.

use std::ops::Range;

use super::{byte_range, packet_count};
use crate::packet::{AtomicEth, Feth, PacketHeader, PacketOp, Reth, TransportService};
use softverbs_model::{self as model, ImmOrInv, Key, Psn, Qpn};

/// The most response packets that one read request packet asks for. A responder sends as fast as it
/// can, so a longer read is split into chunks that are requested as the window allows. The chunks
/// have fixed boundaries, because a retransmitted request must lie within one that the responder
/// has seen.
const READ_CHUNK: u64 = 32;

/// A send WQE, without its local buffers.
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
pub struct RequestPacket {
    pub header: PacketHeader,
    /// The packet's payload, as a byte range of the WQE's local buffers.
    pub payload: Range<u32>,
    /// How many PSNs the packet consumes. Only a read consumes more than one.
    pub psns: u64,
}

impl WqeOp {
    /// Converts a verbs operation whose local buffers have `length` bytes.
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

    /// Whether the operation needs a response of its own, rather than just an ACK. Such operations
    /// count against `max_rd_atomic`.
    pub(super) fn needs_response(&self) -> bool {
        match self {
            Self::Read(_) | Self::Atomic(_) | Self::AtomicWrite(_) | Self::Flush(..) => true,
            Self::Send { .. } | Self::Write { .. } | Self::Local => false,
        }
    }

    /// How many PSNs the operation consumes.
    pub(super) fn psns(&self, mtu: u32) -> u64 {
        match *self {
            Self::Send { length, .. } => packet_count(length, mtu),
            Self::Write { target, .. } | Self::Read(target) => packet_count(target.length, mtu),
            Self::Atomic(_) | Self::AtomicWrite(_) | Self::Flush(..) => 1,
            Self::Local => 0,
        }
    }

    /// Whether response number `index` is the last one that its request packet asked for.
    pub(super) fn ends_chunk(&self, mtu: u32, index: u64) -> bool {
        (index + 1).is_multiple_of(READ_CHUNK) || index + 1 == self.psns(mtu)
    }
}

impl RequesterWqe {
    /// All the packets of the WQE, starting at PSN `first`.
    pub fn pieces(&self, mtu: u32, first: Psn) -> impl Iterator<Item = RequestPacket> {
        let mut index = 0;
        std::iter::from_fn(move || {
            let psn = first.after(index as u32);
            let piece = (index < self.work.psns(mtu)).then(|| self.piece(mtu, index, psn))??;
            index += piece.psns;
            Some(piece)
        })
    }

    /// The packet at the WQE's `index`th PSN, which is `psn`. A local operation has no packets.
    pub(super) fn piece(&self, mtu: u32, index: u64, psn: Psn) -> Option<RequestPacket> {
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
                psns = (READ_CHUNK - index % READ_CHUNK).min(total - index);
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
        Some(RequestPacket {
            header,
            payload,
            psns,
        })
    }
}

/// Counts the reads and atomics of one batch of request packets, for a responder. All of a batch have
/// arrived before any is answered, so the requester has them in flight together.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadCount {
    count: u8,
    /// The key and the address with which the last read would go on, if it may have been one piece of a
    /// longer one. The pieces of a read count once, since an adapter sends one request for them all.
    next_piece: Option<(Key, u64)>,
}

impl ReadCount {
    /// Returns how many are in flight with this read.
    pub fn count_read(&mut self, source: Reth, mtu: u32) -> u8 {
        let is_new = self.next_piece != Some((source.key, source.address));
        let length = u64::from(source.length);
        self.next_piece = (length == READ_CHUNK * u64::from(mtu))
            .then(|| (source.key, source.address.wrapping_add(length)));
        self.count = self.count.saturating_add(is_new.into());
        self.count
    }

    /// Returns how many are in flight with this atomic.
    pub fn count_atomic(&mut self) -> u8 {
        (self.count, self.next_piece) = (self.count.saturating_add(1), None);
        self.count
    }
}
