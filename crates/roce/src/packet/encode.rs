//! From a [`Header`] to bytes.

use arrayvec::ArrayVec;

use super::opcode::*;
use super::{
    Aeth, AtomicEth, Feth, Header, ICRC_LEN, MAX_HEADER_LEN, Operation, Packet, Position, Reth,
    Service, Syndrome, padding,
};
use softverbs_model::{Atomic, Notice};

/// The encoded headers of a packet whose payload has a known length, but is still to be copied.
pub struct Frame {
    headers: ArrayVec<u8, MAX_HEADER_LEN>,
    payload_len: usize,
}

impl Header {
    /// Encodes the headers for a payload of this length.
    pub fn frame(&self, payload_len: usize) -> Frame {
        let mut frame = Frame {
            headers: ArrayVec::new(),
            payload_len,
        };
        let flags = u8::from(self.solicited) << 7 | (padding(payload_len) as u8) << 4;
        frame.put([self.opcode(), flags]);
        frame.put(self.pkey.to_be_bytes());
        frame.tagged(0, self.destination.get());
        frame.tagged(u8::from(self.ack_request) << 7, self.psn.get());
        match self.service {
            Service::Ud { qkey, source } => {
                frame.put(qkey.to_be_bytes());
                frame.tagged(0, source.get());
            }
            Service::Xrc { srq } if !self.operation.is_response() => frame.tagged(0, srq),
            Service::Rc | Service::Uc | Service::Xrc { .. } => {}
        }
        frame.operation(self.operation);
        frame
    }

    fn opcode(&self) -> u8 {
        let service = match self.service {
            _ if self.operation == Operation::Congestion => CNP & SERVICE,
            Service::Rc => RC,
            Service::Uc => UC,
            Service::Ud { .. } => UD,
            Service::Xrc { .. } => XRC,
        };
        service | code(self.operation)
    }
}

impl Packet<'_> {
    /// The UDP payload, with an ICRC of zero. The data path uses [`Header::frame`] instead.
    pub fn to_vec(self) -> Vec<u8> {
        let frame = self.header.frame(self.payload.len());
        let mut datagram = vec![0; frame.datagram_len()];
        frame.lay_out(&mut datagram).copy_from_slice(self.payload);
        datagram
    }
}

fn code(operation: Operation) -> u8 {
    use Position::{First, Last, Middle, Only};
    match operation {
        Operation::Send {
            first,
            last,
            notice,
        } => match (Position::new(first, last), notice) {
            (First, _) => SEND_FIRST,
            (Middle, _) => SEND_MIDDLE,
            (Last, Notice::None) => SEND_LAST,
            (Only, Notice::None) => SEND_ONLY,
            (Last, Notice::Immediate(_)) => SEND_LAST_IMMEDIATE,
            (Only, Notice::Immediate(_)) => SEND_ONLY_IMMEDIATE,
            (Last, Notice::Invalidate(_)) => SEND_LAST_INVALIDATE,
            (Only, Notice::Invalidate(_)) => SEND_ONLY_INVALIDATE,
        },
        Operation::Write {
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
        Operation::Read(_) => READ,
        Operation::Atomic(atomic) => match atomic.operation {
            Atomic::CompareSwap { .. } => COMPARE_SWAP,
            Atomic::FetchAdd(_) => FETCH_ADD,
        },
        Operation::AtomicWrite(_) => ATOMIC_WRITE,
        Operation::Flush(..) => FLUSH,
        Operation::ReadResponse { position, .. } => match position {
            First => RESPONSE_FIRST,
            Middle => RESPONSE_MIDDLE,
            Last => RESPONSE_LAST,
            Only => RESPONSE_ONLY,
        },
        Operation::Ack(_) => ACK,
        Operation::AtomicAck { .. } => ATOMIC_ACK,
        Operation::Congestion => CNP & !SERVICE,
        Operation::Reserved(code) => code,
    }
}

impl Frame {
    /// The length of the UDP payload: headers, payload, padding and ICRC.
    pub fn datagram_len(&self) -> usize {
        self.headers.len() + self.payload_len + padding(self.payload_len) + ICRC_LEN
    }

    /// Writes the headers and padding into `datagram`, which is [`Self::datagram_len`] long, and
    /// returns the place of the payload.
    pub fn lay_out<'a>(&self, datagram: &'a mut [u8]) -> &'a mut [u8] {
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

    /// A byte, and a 24-bit number.
    fn tagged(&mut self, tag: u8, number: u32) {
        self.put((u32::from(tag) << 24 | number & 0xff_ffff).to_be_bytes());
    }

    fn operation(&mut self, operation: Operation) {
        match operation {
            Operation::Send { notice, .. } => match notice {
                Notice::Immediate(data) => self.put(data.to_ne_bytes()),
                Notice::Invalidate(key) => self.put(key.0.to_be_bytes()),
                Notice::None => {}
            },
            Operation::Write {
                target, immediate, ..
            } => {
                if let Some(target) = target {
                    self.reth(target);
                }
                if let Some(data) = immediate {
                    self.put(data.to_ne_bytes());
                }
            }
            Operation::Read(range) | Operation::AtomicWrite(range) => self.reth(range),
            Operation::Atomic(atomic) => self.atomic(atomic),
            Operation::Flush(feth, range) => {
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
            Operation::ReadResponse {
                aeth: Some(aeth), ..
            }
            | Operation::Ack(aeth) => self.aeth(aeth),
            Operation::AtomicAck { aeth, original } => {
                self.aeth(aeth);
                self.put(original.to_be_bytes());
            }
            Operation::ReadResponse { aeth: None, .. }
            | Operation::Congestion
            | Operation::Reserved(_) => {}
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
