//! Encodes a [`PacketHeader`] as bytes.

use arrayvec::ArrayVec;

use super::opcode::*;
use super::{
    Aeth, AtomicEth, Feth, ICRC_LEN, MAX_HEADER_LEN, Packet, PacketHeader, PacketOp, Position,
    Reth, Syndrome, TransportService, padding,
};
use softverbs_model::{Atomic, ImmOrInv};

/// The encoded headers of a packet whose payload has a known length, but is still to be copied.
pub struct EncodedHeader {
    headers: ArrayVec<u8, MAX_HEADER_LEN>,
    payload_len: usize,
}

impl PacketHeader {
    /// Encodes the headers for a payload of this length.
    pub fn encode(&self, payload_len: usize) -> EncodedHeader {
        let mut frame = EncodedHeader {
            headers: ArrayVec::new(),
            payload_len,
        };
        let flags = u8::from(self.solicited) << 7 | (padding(payload_len) as u8) << 4;
        frame.put([self.opcode(), flags]);
        frame.put(self.pkey.to_be_bytes());
        frame.tagged(0, self.destination.get());
        frame.tagged(u8::from(self.ack_request) << 7, self.psn.get());
        match self.service {
            TransportService::Ud { qkey, source } => {
                frame.put(qkey.to_be_bytes());
                frame.tagged(0, source.get());
            }
            TransportService::Xrc { srq } if !self.operation.is_response() => frame.tagged(0, srq),
            TransportService::Rc | TransportService::Uc | TransportService::Xrc { .. } => {}
        }
        frame.operation(self.operation);
        frame
    }

    fn opcode(&self) -> u8 {
        let service = match self.service {
            _ if self.operation == PacketOp::Congestion => CNP & SERVICE,
            TransportService::Rc => RC,
            TransportService::Uc => UC,
            TransportService::Ud { .. } => UD,
            TransportService::Xrc { .. } => XRC,
        };
        service | code(self.operation)
    }
}

impl Packet<'_> {
    /// The UDP payload, with an ICRC of zero. The data path uses [`PacketHeader::encode`] instead.
    pub fn to_vec(self) -> Vec<u8> {
        let frame = self.header.encode(self.payload.len());
        let mut datagram = vec![0; frame.datagram_len()];
        frame.write_to(&mut datagram).copy_from_slice(self.payload);
        datagram
    }
}

fn code(operation: PacketOp) -> u8 {
    use Position::{First, Last, Middle, Only};
    match operation {
        PacketOp::Send {
            first,
            last,
            imm_or_inv,
        } => match (Position::new(first, last), imm_or_inv) {
            (First, _) => SEND_FIRST,
            (Middle, _) => SEND_MIDDLE,
            (Last, ImmOrInv::None) => SEND_LAST,
            (Only, ImmOrInv::None) => SEND_ONLY,
            (Last, ImmOrInv::Immediate(_)) => SEND_LAST_IMMEDIATE,
            (Only, ImmOrInv::Immediate(_)) => SEND_ONLY_IMMEDIATE,
            (Last, ImmOrInv::Invalidate(_)) => SEND_LAST_INVALIDATE,
            (Only, ImmOrInv::Invalidate(_)) => SEND_ONLY_INVALIDATE,
        },
        PacketOp::Write {
            target,
            last,
            immediate,
        } => match (Position::new(target.is_some(), last), immediate) {
            (First, _) => WRITE_FIRST,
            (Middle, _) => WRITE_MIDDLE,
            (Last, None) => WRITE_LAST,
            (Only, None) => WRITE_ONLY,
            (Last, Some(_)) => WRITE_LAST_IMMEDIATE,
            (Only, Some(_)) => WRITE_ONLY_IMMEDIATE,
        },
        PacketOp::Read(_) => READ,
        PacketOp::Atomic(atomic) => match atomic.operation {
            Atomic::CompareSwap { .. } => COMPARE_SWAP,
            Atomic::FetchAdd(_) => FETCH_ADD,
        },
        PacketOp::AtomicWrite(_) => ATOMIC_WRITE,
        PacketOp::Flush(..) => FLUSH,
        PacketOp::ReadResponse { position, .. } => match position {
            First => RESPONSE_FIRST,
            Middle => RESPONSE_MIDDLE,
            Last => RESPONSE_LAST,
            Only => RESPONSE_ONLY,
        },
        PacketOp::Ack(_) => ACK,
        PacketOp::AtomicAck { .. } => ATOMIC_ACK,
        PacketOp::Congestion => CNP & !SERVICE,
        PacketOp::Reserved(code) => code,
    }
}

impl EncodedHeader {
    /// The length of the UDP payload: headers, payload, padding and ICRC.
    pub fn datagram_len(&self) -> usize {
        self.headers.len() + self.payload_len + padding(self.payload_len) + ICRC_LEN
    }

    /// Writes the headers and padding into `datagram`, which is [`Self::datagram_len`] long, and
    /// returns the slice that the caller must copy the payload into.
    pub fn write_to<'a>(&self, datagram: &'a mut [u8]) -> &'a mut [u8] {
        let (headers, rest) = datagram.split_at_mut(self.headers.len());
        headers.copy_from_slice(&self.headers);
        let (payload, trailer) = rest.split_at_mut(self.payload_len);
        trailer.fill(0);
        payload
    }

    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.headers
            .try_extend_from_slice(&bytes)
            .expect("no opcode has longer headers");
    }

    /// Writes a byte and a 24-bit number.
    fn tagged(&mut self, tag: u8, number: u32) {
        self.put((u32::from(tag) << 24 | number & 0xff_ffff).to_be_bytes());
    }

    fn operation(&mut self, operation: PacketOp) {
        match operation {
            PacketOp::Send { imm_or_inv, .. } => match imm_or_inv {
                ImmOrInv::Immediate(data) => self.put(data.to_ne_bytes()),
                ImmOrInv::Invalidate(key) => self.put(key.0.to_be_bytes()),
                ImmOrInv::None => {}
            },
            PacketOp::Write {
                target, immediate, ..
            } => {
                if let Some(target) = target {
                    self.reth(target);
                }
                if let Some(data) = immediate {
                    self.put(data.to_ne_bytes());
                }
            }
            PacketOp::Read(range) | PacketOp::AtomicWrite(range) => self.reth(range),
            PacketOp::Atomic(atomic) => self.atomic(atomic),
            PacketOp::Flush(feth, range) => {
                let selectivity = if feth.whole_region {
                    Feth::WHOLE_REGION
                } else {
                    0
                };
                self.put(
                    (selectivity | feth.placement.bits() >> Feth::PLACEMENT_SHIFT).to_be_bytes(),
                );
                self.reth(range);
            }
            PacketOp::ReadResponse {
                aeth: Some(aeth), ..
            }
            | PacketOp::Ack(aeth) => self.aeth(aeth),
            PacketOp::AtomicAck { aeth, original } => {
                self.aeth(aeth);
                self.put(original.to_be_bytes());
            }
            PacketOp::ReadResponse { aeth: None, .. }
            | PacketOp::Congestion
            | PacketOp::Reserved(_) => {}
        }
    }

    fn reth(&mut self, reth: Reth) {
        self.put(reth.address.to_be_bytes());
        self.put(reth.key.0.to_be_bytes());
        self.put(reth.length.to_be_bytes());
    }

    fn atomic(&mut self, atomic: AtomicEth) {
        let (swap, compare) = match atomic.operation {
            Atomic::CompareSwap { compare, swap } => (swap, compare),
            Atomic::FetchAdd(addend) => (addend, 0),
        };
        self.put(atomic.word.address.to_be_bytes());
        self.put(atomic.word.rkey.0.to_be_bytes());
        self.put(swap.to_be_bytes());
        self.put(compare.to_be_bytes());
    }

    fn aeth(&mut self, aeth: Aeth) {
        let syndrome = match aeth.syndrome {
            Syndrome::Ack { credits } => credits & 0x1f,
            Syndrome::ReceiverNotReady { timer } => 0x20 | timer & 0x1f,
            Syndrome::OutOfSequence => 0x60,
            Syndrome::Fatal(nak) => 0x60 | nak as u8,
        };
        self.tagged(syndrome, aeth.msn);
    }
}
