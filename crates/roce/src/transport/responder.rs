//! The responder's side of a connection: PSNs, duplicates, the order of opcodes, and what to answer.
//!
//! Keys, access rights and receives are the [`ResponderBackend`]'s business.

use std::collections::VecDeque;

use super::{
    MAX_MESSAGE_LEN, Sequence, byte_range, first_sequence, packet_count, psn_of, sequence_of,
};
use crate::packet::{
    Aeth, AtomicEth, Feth, Nak, Packet, PacketHeader, PacketOp, Position, Reth, Syndrome,
    TransportService,
};
use softverbs_model::{ImmOrInv, Psn, Qpn};

/// The most responses sent in one call, so that a long read does not hold up other work.
const BURST: u32 = 64;
/// The most reads and atomics that are remembered. `max_dest_rd_atomic` is never more.
pub const MAX_RESOURCES: usize = 128;

/// What carries requests out, and the way back to the requester. Each request comes with its
/// `service`, which for XRC names the SRQ.
pub trait ResponderBackend {
    /// Places a segment of a send. `imm_or_inv` comes with the last. An unreliable message may
    /// never end, and then its receive serves the next one.
    fn send(
        &mut self,
        service: TransportService,
        segment: PacketPayload,
        imm_or_inv: ImmOrInv,
    ) -> Result<(), ExecuteError>;

    /// Places a segment of a write to `target`. `immediate` comes with the last.
    fn write(
        &mut self,
        service: TransportService,
        target: Reth,
        segment: PacketPayload,
        immediate: Option<u32>,
    ) -> Result<(), ExecuteError>;

    /// Checks that all of `source` may be read.
    fn admit_read(&mut self, service: TransportService, source: Reth) -> Result<(), ExecuteError>;

    /// Returns the value that was there before.
    fn atomic(&mut self, service: TransportService, atomic: AtomicEth)
    -> Result<u64, ExecuteError>;

    fn atomic_write(
        &mut self,
        service: TransportService,
        target: Reth,
        value: [u8; 8],
    ) -> Result<(), ExecuteError>;

    fn flush(
        &mut self,
        service: TransportService,
        feth: Feth,
        range: Reth,
    ) -> Result<(), ExecuteError>;

    /// The requester broke the protocol, which ends a reliable connection.
    fn violated(&mut self, violation: ProtocolViolation);

    /// Sends a response with no payload.
    fn transmit(&mut self, header: &PacketHeader);

    /// Sends a response whose payload is the first `len` bytes of `rest`, which is what remains of a
    /// read. A refusal here leaves the QP's state alone, because the request may be a stale duplicate.
    fn transmit_read(
        &mut self,
        service: TransportService,
        header: &PacketHeader,
        rest: Reth,
        len: u32,
    ) -> Result<(), ExecuteError>;
}

/// One packet's part of a message.
#[derive(Clone, Copy, Debug)]
pub struct PacketPayload<'a> {
    pub offset: u32,
    pub payload: &'a [u8],
    pub position: Position,
    pub solicited: bool,
}

/// Why an adapter did not carry a request out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecuteError {
    /// Not now. The packet is as good as lost.
    Later,
    /// The same, but the request will be carried out in the end, however long that takes.
    Busy,
    /// No receive is posted. `timer` is the QP's `min_rnr_timer`.
    NoReceive {
        timer: u8,
    },
    Nak(Nak),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolViolation {
    #[error("a packet has a reserved opcode")]
    ReservedOpcode,
    #[error("a packet's opcode does not follow from the one before")]
    OpcodeOrder,
    #[error("a packet carries {length} bytes, which does not suit a path MTU of {mtu}")]
    PacketLength { length: usize, mtu: u32 },
    #[error("a message is not as long as it says, or longer than 2 GiB")]
    MessageLength,
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Accepted,
    Duplicate,
    OutOfSequence,
    Refused(ExecuteError),
    Invalid(ProtocolViolation),
}

#[derive(Clone, Copy, Debug)]
pub struct ResponderConfig {
    /// The service and the destination of responses.
    pub service: TransportService,
    pub requester: Qpn,
    pub first_psn: Psn,
    pub mtu: u32,
}

#[derive(Debug)]
pub struct Responder {
    config: ResponderConfig,
    expected: Sequence,
    /// The message sequence number: how many messages are complete.
    msn: u32,
    message: Option<PartialMessage>,
    /// The requester has been told to go back to `expected`, so later packets get no answer.
    rejected: bool,
    failed: bool,
    /// Responses with data that are not sent yet, and the acknowledgement that follows them.
    replies: VecDeque<Reply>,
    acknowledgement: Option<Syndrome>,
    /// The results of the latest atomics, for their duplicates.
    atomics: VecDeque<(Sequence, u64)>,
}

/// A message of which some packets have come.
#[derive(Clone, Copy, Debug)]
pub struct PartialMessage {
    /// A send has none.
    pub target: Option<Reth>,
    pub offset: u32,
}

/// What another responder must know to go on in this one's place.
#[derive(Clone, Copy, Debug)]
pub struct ResponderCheckpoint {
    pub expected: Psn,
    pub msn: u32,
    pub message: Option<PartialMessage>,
}

#[derive(Clone, Copy, Debug)]
struct Reply {
    service: TransportService,
    first: Sequence,
    sent: u64,
    content: Content,
}

#[derive(Clone, Copy, Debug)]
enum Content {
    Read(Reth),
    Atomic(u64),
    /// An atomic write and a flush are answered like a read of nothing.
    Empty,
}

impl From<ExecuteError> for Disposition {
    fn from(refusal: ExecuteError) -> Self {
        Self::Refused(refusal)
    }
}

impl From<ProtocolViolation> for Disposition {
    fn from(violation: ProtocolViolation) -> Self {
        Self::Invalid(violation)
    }
}

impl Responder {
    pub fn new(config: ResponderConfig) -> Self {
        Self {
            config,
            expected: first_sequence(config.first_psn),
            msn: 0,
            message: None,
            rejected: false,
            failed: false,
            replies: VecDeque::new(),
            acknowledgement: None,
            atomics: VecDeque::new(),
        }
    }

    /// Takes a request packet. Its acknowledgement waits for [`Self::respond`], so that one serves
    /// a whole batch.
    pub fn receive(&mut self, packet: &Packet, adapter: &mut impl ResponderBackend) -> Disposition {
        if self.failed {
            return ExecuteError::Later.into();
        }
        let sequence = sequence_of(packet.header.psn, self.expected);
        if !self.config.service.is_reliable() {
            return self.receive_unreliable(sequence, packet, adapter);
        }
        let verdict = match sequence.cmp(&self.expected) {
            std::cmp::Ordering::Equal => self.receive_expected(packet, adapter),
            std::cmp::Ordering::Less => self.receive_duplicate(sequence, packet),
            std::cmp::Ordering::Greater => {
                if !self.rejected {
                    self.reject(Syndrome::OutOfSequence);
                }
                Disposition::OutOfSequence
            }
        };
        // A read sees memory as it was before the requests that follow it.
        self.send_replies(adapter);
        verdict
    }

    /// Whether `packet` is of an unreliable service, and older than the last that was taken. Such a
    /// service trusts the network with the order, and would deliver it all the same.
    pub fn is_overtaken(&self, packet: &Packet) -> bool {
        !self.config.service.is_reliable()
            && sequence_of(packet.header.psn, self.expected) < self.expected
    }

    /// How far it has come.
    pub fn progress(&self) -> ResponderCheckpoint {
        ResponderCheckpoint {
            expected: self.expected(),
            msn: self.msn,
            message: self.message,
        }
    }

    /// Takes over from another responder. `atomics` are the PSNs and results of its latest, in order.
    pub fn resume(
        &mut self,
        progress: ResponderCheckpoint,
        atomics: impl Iterator<Item = (Psn, u64)>,
    ) {
        *self = Self {
            msn: progress.msn,
            message: progress.message,
            ..Self::new(ResponderConfig {
                first_psn: progress.expected,
                ..self.config
            })
        };
        let past = atomics.map(|(psn, original)| (sequence_of(psn, self.expected), original));
        self.atomics = past.take(MAX_RESOURCES).collect();
    }

    /// Answers as a busy responder does, in place of another that has come as far as `expected`.
    pub fn put_off(&self, expected: Psn, packet: &Packet, adapter: &mut impl ResponderBackend) {
        let expected = first_sequence(expected);
        let sequence = sequence_of(packet.header.psn, expected).min(expected);
        adapter.transmit(&self.header(PacketOp::Ack(self.aeth(Syndrome::ACK)), sequence - 1));
    }

    /// Ends the connection, through no fault of the requester.
    pub fn give_up(&mut self) {
        self.reject(Syndrome::Fatal(Nak::RemoteOperation));
    }

    /// The PSN that the next request must have.
    pub fn expected(&self) -> Psn {
        psn_of(self.expected)
    }

    /// Whether [`Self::respond`] has something to send.
    pub fn owes_response(&self) -> bool {
        self.acknowledgement.is_some() || !self.replies.is_empty()
    }

    /// Whether all that is owed is a positive acknowledgement, which no one is stalled on yet.
    pub fn owes_only_ack(&self) -> bool {
        self.acknowledgement == Some(Syndrome::ACK) && self.replies.is_empty()
    }

    /// Sends what is owed, or a burst of it.
    pub fn respond(&mut self, adapter: &mut impl ResponderBackend) {
        self.send_replies(adapter);
        if self.replies.is_empty()
            && let Some(syndrome) = self.acknowledgement.take()
        {
            let sequence = self.expected - u64::from(syndrome == Syndrome::ACK);
            adapter.transmit(&self.header(PacketOp::Ack(self.aeth(syndrome)), sequence));
        }
    }

    fn receive_expected(
        &mut self,
        packet: &Packet,
        adapter: &mut impl ResponderBackend,
    ) -> Disposition {
        let Err(verdict) = self.execute(packet, adapter) else {
            self.rejected = false;
            // A NAK that is still owed is out of date, and a response is an acknowledgement too.
            let wanted = packet.header.ack_request || self.acknowledgement.is_some();
            let replied = (self.replies.back()).is_some_and(|last| self.end(last) == self.expected);
            self.acknowledgement = (wanted && !replied).then_some(Syndrome::ACK);
            return Disposition::Accepted;
        };
        match verdict {
            Disposition::Refused(ExecuteError::NoReceive { timer }) => {
                self.reject(Syndrome::ReceiverNotReady { timer });
            }
            Disposition::Refused(ExecuteError::Busy) => self.reject(Syndrome::ACK),
            Disposition::Refused(ExecuteError::Nak(nak)) => self.reject(Syndrome::Fatal(nak)),
            Disposition::Invalid(violation) => {
                adapter.violated(violation);
                self.reject(Syndrome::Fatal(Nak::InvalidRequest));
            }
            _ => {}
        }
        verdict
    }

    /// The protocol's word for "busy" is an RNR NAK, but that ends a requester whose `rnr_retry` is 0.
    /// So a busy responder acknowledges again what came before, which harms no requester.
    fn reject(&mut self, syndrome: Syndrome) {
        self.rejected = true;
        self.failed = matches!(syndrome, Syndrome::Fatal(_));
        self.acknowledgement = Some(syndrome);
    }

    /// Answers a request again. Only a read is carried out again.
    fn receive_duplicate(&mut self, first: Sequence, packet: &Packet) -> Disposition {
        let content = match packet.header.operation {
            PacketOp::Read(source) => Some(Content::Read(source)),
            PacketOp::AtomicWrite(_) | PacketOp::Flush(..) => Some(Content::Empty),
            PacketOp::Atomic(_) => (self.atomics.iter())
                .find(|(sequence, _)| *sequence == first)
                .map(|&(_, original)| Content::Atomic(original)),
            _ => {
                self.acknowledgement.get_or_insert(Syndrome::ACK);
                None
            }
        };
        if let Some(content) = content {
            let reply = Reply {
                service: packet.header.service,
                first,
                sent: 0,
                content,
            };
            // The requester has gone back, and will ask again for all that follows.
            while (self.replies.back()).is_some_and(|last| self.end(last) > first) {
                self.replies.pop_back();
            }
            if self.end(&reply) <= self.expected && self.replies.len() < MAX_RESOURCES {
                self.replies.push_back(reply);
            }
        }
        Disposition::Duplicate
    }

    /// Any first packet starts afresh, and any flaw costs the message that it is in.
    fn receive_unreliable(
        &mut self,
        sequence: Sequence,
        packet: &Packet,
        adapter: &mut impl ResponderBackend,
    ) -> Disposition {
        let first = matches!(
            packet.header.operation,
            PacketOp::Send { first: true, .. }
                | PacketOp::Write {
                    target: Some(_),
                    ..
                }
        );
        let outcome = if first {
            self.message = None;
            self.expected = first_sequence(packet.header.psn);
            self.execute(packet, adapter)
        } else if sequence == self.expected {
            self.execute(packet, adapter)
        } else {
            Err(Disposition::OutOfSequence)
        };
        if outcome.is_err() {
            self.message = None;
        }
        outcome.err().unwrap_or(Disposition::Accepted)
    }

    /// Carries out the packet that is next in order, and moves past it.
    fn execute(
        &mut self,
        packet: &Packet,
        adapter: &mut impl ResponderBackend,
    ) -> Result<(), Disposition> {
        match packet.header.operation {
            PacketOp::Send {
                first,
                last,
                imm_or_inv,
            } => {
                let message = match self.message {
                    None if first => PartialMessage::new(None),
                    Some(message) if !first && message.target.is_none() => message,
                    _ => return Err(ProtocolViolation::OpcodeOrder.into()),
                };
                let segment = self.segment(message, packet, Position::new(first, last))?;
                adapter.send(packet.header.service, segment, imm_or_inv)?;
                self.pass(message, segment);
            }
            PacketOp::Write {
                target,
                last,
                immediate,
            } => {
                let position = Position::new(target.is_some(), last);
                let message = match (self.message, target) {
                    (None, Some(_)) => PartialMessage::new(target),
                    (Some(message), None) => message,
                    _ => return Err(ProtocolViolation::OpcodeOrder.into()),
                };
                let target = message.target.ok_or(ProtocolViolation::OpcodeOrder)?;
                let segment = self.segment(message, packet, position)?;
                adapter.write(packet.header.service, target, segment, immediate)?;
                self.pass(message, segment);
            }
            _ => {
                let reply = Reply {
                    service: packet.header.service,
                    first: self.expected,
                    sent: 0,
                    content: self.execute_whole(packet, adapter)?,
                };
                self.expected = self.end(&reply);
                self.msn = self.msn.wrapping_add(1);
                self.replies.push_back(reply);
            }
        }
        Ok(())
    }

    /// Carries out a request that is one packet, and has a response of its own.
    fn execute_whole(
        &mut self,
        packet: &Packet,
        adapter: &mut impl ResponderBackend,
    ) -> Result<Content, Disposition> {
        if self.message.is_some() {
            return Err(ProtocolViolation::OpcodeOrder.into());
        }
        if self.replies.len() == MAX_RESOURCES {
            return Err(ExecuteError::Later.into());
        }
        match (packet.header.operation, packet.payload) {
            (PacketOp::Read(source), []) if source.length <= MAX_MESSAGE_LEN => {
                adapter.admit_read(packet.header.service, source)?;
                Ok(Content::Read(source))
            }
            (PacketOp::Atomic(atomic), []) => {
                let original = adapter.atomic(packet.header.service, atomic)?;
                if self.atomics.len() == MAX_RESOURCES {
                    self.atomics.pop_front();
                }
                self.atomics.push_back((self.expected, original));
                Ok(Content::Atomic(original))
            }
            (PacketOp::AtomicWrite(target), value) if target.length == 8 => {
                let value = value
                    .try_into()
                    .map_err(|_| ProtocolViolation::MessageLength)?;
                adapter.atomic_write(packet.header.service, target, value)?;
                Ok(Content::Empty)
            }
            (PacketOp::Flush(feth, range), []) => {
                adapter.flush(packet.header.service, feth, range)?;
                Ok(Content::Empty)
            }
            (PacketOp::Reserved(_), _) => Err(ProtocolViolation::ReservedOpcode.into()),
            _ => Err(ProtocolViolation::MessageLength.into()),
        }
    }

    /// Checks a packet's length against the path MTU and against its message's.
    fn segment<'a>(
        &self,
        message: PartialMessage,
        packet: &Packet<'a>,
        position: Position,
    ) -> Result<PacketPayload<'a>, ProtocolViolation> {
        let (length, mtu) = (packet.payload.len(), self.config.mtu);
        let shortest = match position {
            Position::First | Position::Middle => mtu,
            Position::Last => 1,
            Position::Only => 0,
        };
        if !(shortest as usize..=mtu as usize).contains(&length) {
            return Err(ProtocolViolation::PacketLength { length, mtu });
        }
        let end = message.offset + length as u32;
        let as_announced = message
            .target
            .is_none_or(|target| match position.is_last() {
                true => end == target.length,
                false => end < target.length,
            });
        if !as_announced || end > MAX_MESSAGE_LEN {
            return Err(ProtocolViolation::MessageLength);
        }
        Ok(PacketPayload {
            offset: message.offset,
            payload: packet.payload,
            position,
            solicited: packet.header.solicited,
        })
    }

    /// Moves past a segment that the adapter has taken.
    fn pass(&mut self, message: PartialMessage, segment: PacketPayload) {
        let last = segment.position.is_last();
        let offset = segment.offset + segment.payload.len() as u32;
        self.expected += 1;
        self.msn = self.msn.wrapping_add(last.into());
        self.message = (!last).then_some(PartialMessage { offset, ..message });
    }

    fn send_replies(&mut self, adapter: &mut impl ResponderBackend) {
        for _ in 0..BURST {
            let Some(mut reply) = self.replies.pop_front() else {
                return;
            };
            let sequence = reply.first + reply.sent;
            let position = Position::new(reply.sent == 0, sequence + 1 == self.end(&reply));
            let aeth = self.aeth(Syndrome::ACK);
            let data = PacketOp::read_response(position, aeth);
            match reply.content {
                Content::Empty => adapter.transmit(&self.header(data, sequence)),
                Content::Atomic(original) => {
                    let operation = PacketOp::AtomicAck { aeth, original };
                    adapter.transmit(&self.header(operation, sequence));
                }
                Content::Read(source) => {
                    let bytes = byte_range(source.length, self.config.mtu, reply.sent, 1);
                    let rest = source.slice(bytes.start, source.length - bytes.start);
                    let (header, len) = (self.header(data, sequence), bytes.end - bytes.start);
                    match adapter.transmit_read(reply.service, &header, rest, len) {
                        Ok(()) if position.is_last() => {}
                        Ok(()) => {
                            reply.sent += 1;
                            self.replies.push_front(reply);
                        }
                        Err(ExecuteError::Nak(nak)) => {
                            let nak = PacketOp::Ack(self.aeth(Syndrome::Fatal(nak)));
                            adapter.transmit(&self.header(nak, sequence));
                        }
                        Err(ExecuteError::Busy) => {
                            adapter.transmit(&self.header(PacketOp::Ack(aeth), sequence - 1));
                        }
                        Err(ExecuteError::Later | ExecuteError::NoReceive { .. }) => {}
                    }
                }
            }
        }
    }

    /// The PSN after a reply's last.
    fn end(&self, reply: &Reply) -> Sequence {
        reply.first
            + match reply.content {
                Content::Read(source) => packet_count(source.length, self.config.mtu),
                Content::Atomic(_) | Content::Empty => 1,
            }
    }

    fn aeth(&self, syndrome: Syndrome) -> Aeth {
        Aeth {
            syndrome,
            msn: self.msn & 0xff_ffff,
        }
    }

    fn header(&self, operation: PacketOp, sequence: Sequence) -> PacketHeader {
        let ResponderConfig {
            service, requester, ..
        } = self.config;
        PacketHeader::new(service, operation, requester, psn_of(sequence))
    }
}

impl PartialMessage {
    fn new(target: Option<Reth>) -> Self {
        Self { target, offset: 0 }
    }
}
