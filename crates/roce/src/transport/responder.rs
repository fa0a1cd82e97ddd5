//! The responder of a connection. It checks PSNs and the order of opcodes, handles duplicates, and
//! decides which responses to send.
//!
//! The [`ResponderBackend`] checks keys and access rights, and consumes receive WQEs.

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
/// The most reads and atomics whose state is kept. `max_dest_rd_atomic` never exceeds it.
pub const MAX_RESOURCES: usize = 128;

/// Executes requests, and transmits responses to the requester. Each request comes with its
/// `service`, which for XRC names the SRQ.
pub trait ResponderBackend {
    /// Places one packet of a send. `imm_or_inv` comes with the last packet. If an unreliable
    /// message is never finished, its receive WQE is reused for the next message.
    fn send(
        &mut self,
        service: TransportService,
        segment: PacketPayload,
        imm_or_inv: ImmOrInv,
    ) -> Result<(), ExecuteError>;

    /// Places one packet of a write to `target`. `immediate` comes with the last packet.
    fn write(
        &mut self,
        service: TransportService,
        target: Reth,
        segment: PacketPayload,
        immediate: Option<u32>,
    ) -> Result<(), ExecuteError>;

    /// Checks that all of `source` may be read.
    fn admit_read(&mut self, service: TransportService, source: Reth) -> Result<(), ExecuteError>;

    /// Executes an atomic operation, and returns the original value.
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

    /// Reports that the requester violated the protocol, which ends a reliable connection.
    fn violated(&mut self, violation: ProtocolViolation);

    /// Sends a response with no payload.
    fn transmit(&mut self, header: &PacketHeader);

    /// Sends a read response whose payload is the first `len` bytes of `rest`, the part of the read
    /// that is still unsent. A failure here must not change the QP's state, because the request may
    /// be a stale duplicate.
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

/// Why the back end did not execute a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecuteError {
    /// The packet cannot be executed now, and is dropped as if it had been lost.
    Later,
    /// The packet is dropped too, but the requester is kept from timing out, because a
    /// retransmission will eventually be executed.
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

/// What the responder did with a packet.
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
    /// Set once the requester has been told to retransmit from `expected`. Later packets are then
    /// dropped silently.
    rejected: bool,
    failed: bool,
    /// The read and atomic responses that are still to be sent.
    replies: VecDeque<Reply>,
    /// The ACK or NAK to send after `replies`.
    acknowledgement: Option<Syndrome>,
    /// The results of the latest atomics, with which their duplicates are answered.
    atomics: VecDeque<(Sequence, u64)>,
}

/// A message of which only some packets have arrived.
#[derive(Clone, Copy, Debug)]
pub struct PartialMessage {
    /// The RETH of a write, or `None` for a send.
    pub target: Option<Reth>,
    pub offset: u32,
}

/// The state that another responder needs to take over the connection.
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
    /// An atomic write and a flush are answered with a zero-length read response.
    Empty,
}

impl From<ExecuteError> for Disposition {
    fn from(error: ExecuteError) -> Self {
        Self::Refused(error)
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

    /// Processes a request packet. Its ACK is left for [`Self::respond`], so that one ACK covers a
    /// whole batch.
    pub fn receive(&mut self, packet: &Packet, backend: &mut impl ResponderBackend) -> Disposition {
        if self.failed {
            return ExecuteError::Later.into();
        }
        let sequence = sequence_of(packet.header.psn, self.expected);
        if !self.config.service.is_reliable() {
            return self.receive_unreliable(sequence, packet, backend);
        }
        let disposition = match sequence.cmp(&self.expected) {
            std::cmp::Ordering::Equal => self.receive_expected(packet, backend),
            std::cmp::Ordering::Less => self.receive_duplicate(sequence, packet),
            std::cmp::Ordering::Greater => {
                if !self.rejected {
                    self.reject(Syndrome::OutOfSequence);
                }
                Disposition::OutOfSequence
            }
        };
        // Send read responses now, so that a read does not see the effects of later requests.
        self.send_replies(backend);
        disposition
    }

    /// Whether `packet` is an unreliable one that a later packet has overtaken. [`Self::receive`]
    /// would still deliver it, because unreliable services rely on the network to keep the order.
    pub fn is_overtaken(&self, packet: &Packet) -> bool {
        !self.config.service.is_reliable()
            && sequence_of(packet.header.psn, self.expected) < self.expected
    }

    /// The state from which another responder can [resume](Self::resume).
    pub fn progress(&self) -> ResponderCheckpoint {
        ResponderCheckpoint {
            expected: self.expected(),
            msn: self.msn,
            message: self.message,
        }
    }

    /// Takes over from another responder. `atomics` are the PSNs and results of that responder's
    /// latest atomics, oldest first.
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

    /// Sends the duplicate ACK of a busy responder, on behalf of another responder whose next PSN
    /// is `expected`.
    pub fn put_off(&self, expected: Psn, packet: &Packet, backend: &mut impl ResponderBackend) {
        let expected = first_sequence(expected);
        let sequence = sequence_of(packet.header.psn, expected).min(expected);
        backend.transmit(&self.header(PacketOp::Ack(self.aeth(Syndrome::ACK)), sequence - 1));
    }

    /// Ends the connection with a remote operational error, because of a local failure.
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

    /// Whether only a positive ACK is pending. The requester is not stalled on that yet, so it can
    /// wait.
    pub fn owes_only_ack(&self) -> bool {
        self.acknowledgement == Some(Syndrome::ACK) && self.replies.is_empty()
    }

    /// Sends the pending responses, at most a burst of them.
    pub fn respond(&mut self, backend: &mut impl ResponderBackend) {
        self.send_replies(backend);
        if self.replies.is_empty()
            && let Some(syndrome) = self.acknowledgement.take()
        {
            let sequence = self.expected - u64::from(syndrome == Syndrome::ACK);
            backend.transmit(&self.header(PacketOp::Ack(self.aeth(syndrome)), sequence));
        }
    }

    fn receive_expected(
        &mut self,
        packet: &Packet,
        backend: &mut impl ResponderBackend,
    ) -> Disposition {
        let Err(disposition) = self.execute(packet, backend) else {
            self.rejected = false;
            // A pending NAK is now obsolete, and a read or atomic response acts as an ACK too.
            let wanted = packet.header.ack_request || self.acknowledgement.is_some();
            let replied = (self.replies.back()).is_some_and(|last| self.end(last) == self.expected);
            self.acknowledgement = (wanted && !replied).then_some(Syndrome::ACK);
            return Disposition::Accepted;
        };
        match disposition {
            Disposition::Refused(ExecuteError::NoReceive { timer }) => {
                self.reject(Syndrome::ReceiverNotReady { timer });
            }
            Disposition::Refused(ExecuteError::Busy) => self.reject(Syndrome::ACK),
            Disposition::Refused(ExecuteError::Nak(nak)) => self.reject(Syndrome::Fatal(nak)),
            Disposition::Invalid(violation) => {
                backend.violated(violation);
                self.reject(Syndrome::Fatal(Nak::InvalidRequest));
            }
            _ => {}
        }
        disposition
    }

    /// Queues `syndrome`, and drops packets until the requester retransmits from `expected`.
    ///
    /// The protocol's way to say "busy" is an RNR NAK, but that fails a requester whose `rnr_retry`
    /// is 0. A busy responder therefore repeats its last ACK, which harms no requester.
    fn reject(&mut self, syndrome: Syndrome) {
        self.rejected = true;
        self.failed = matches!(syndrome, Syndrome::Fatal(_));
        self.acknowledgement = Some(syndrome);
    }

    /// Answers a duplicate request. Only a read is executed again.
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
            // The requester has gone back, and will retransmit every later request too.
            while (self.replies.back()).is_some_and(|last| self.end(last) > first) {
                self.replies.pop_back();
            }
            if self.end(&reply) <= self.expected && self.replies.len() < MAX_RESOURCES {
                self.replies.push_back(reply);
            }
        }
        Disposition::Duplicate
    }

    /// Processes a UC packet. A first packet always starts a new message, and any error drops the
    /// current message.
    fn receive_unreliable(
        &mut self,
        sequence: Sequence,
        packet: &Packet,
        backend: &mut impl ResponderBackend,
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
            self.execute(packet, backend)
        } else if sequence == self.expected {
            self.execute(packet, backend)
        } else {
            Err(Disposition::OutOfSequence)
        };
        if outcome.is_err() {
            self.message = None;
        }
        outcome.err().unwrap_or(Disposition::Accepted)
    }

    /// Executes the packet that has the expected PSN, and advances that PSN.
    fn execute(
        &mut self,
        packet: &Packet,
        backend: &mut impl ResponderBackend,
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
                backend.send(packet.header.service, segment, imm_or_inv)?;
                self.advance(message, segment);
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
                backend.write(packet.header.service, target, segment, immediate)?;
                self.advance(message, segment);
            }
            _ => {
                let reply = Reply {
                    service: packet.header.service,
                    first: self.expected,
                    sent: 0,
                    content: self.execute_with_response(packet, backend)?,
                };
                self.expected = self.end(&reply);
                self.msn = self.msn.wrapping_add(1);
                self.replies.push_back(reply);
            }
        }
        Ok(())
    }

    /// Executes a single-packet request that has a response of its own.
    fn execute_with_response(
        &mut self,
        packet: &Packet,
        backend: &mut impl ResponderBackend,
    ) -> Result<Content, Disposition> {
        if self.message.is_some() {
            return Err(ProtocolViolation::OpcodeOrder.into());
        }
        if self.replies.len() == MAX_RESOURCES {
            return Err(ExecuteError::Later.into());
        }
        match (packet.header.operation, packet.payload) {
            (PacketOp::Read(source), []) if source.length <= MAX_MESSAGE_LEN => {
                backend.admit_read(packet.header.service, source)?;
                Ok(Content::Read(source))
            }
            (PacketOp::Atomic(atomic), []) => {
                let original = backend.atomic(packet.header.service, atomic)?;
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
                backend.atomic_write(packet.header.service, target, value)?;
                Ok(Content::Empty)
            }
            (PacketOp::Flush(feth, range), []) => {
                backend.flush(packet.header.service, feth, range)?;
                Ok(Content::Empty)
            }
            (PacketOp::Reserved(_), _) => Err(ProtocolViolation::ReservedOpcode.into()),
            _ => Err(ProtocolViolation::MessageLength.into()),
        }
    }

    /// Checks a packet's length against the path MTU and the length of its message.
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

    /// Advances past a packet that the back end has placed.
    fn advance(&mut self, message: PartialMessage, segment: PacketPayload) {
        let last = segment.position.is_last();
        let offset = segment.offset + segment.payload.len() as u32;
        self.expected += 1;
        self.msn = self.msn.wrapping_add(last.into());
        self.message = (!last).then_some(PartialMessage { offset, ..message });
    }

    fn send_replies(&mut self, backend: &mut impl ResponderBackend) {
        for _ in 0..BURST {
            let Some(mut reply) = self.replies.pop_front() else {
                return;
            };
            let sequence = reply.first + reply.sent;
            let position = Position::new(reply.sent == 0, sequence + 1 == self.end(&reply));
            let aeth = self.aeth(Syndrome::ACK);
            let data = PacketOp::read_response(position, aeth);
            match reply.content {
                Content::Empty => backend.transmit(&self.header(data, sequence)),
                Content::Atomic(original) => {
                    let operation = PacketOp::AtomicAck { aeth, original };
                    backend.transmit(&self.header(operation, sequence));
                }
                Content::Read(source) => {
                    let bytes = byte_range(source.length, self.config.mtu, reply.sent, 1);
                    let rest = source.slice(bytes.start, source.length - bytes.start);
                    let (header, len) = (self.header(data, sequence), bytes.end - bytes.start);
                    match backend.transmit_read(reply.service, &header, rest, len) {
                        Ok(()) if position.is_last() => {}
                        Ok(()) => {
                            reply.sent += 1;
                            self.replies.push_front(reply);
                        }
                        Err(ExecuteError::Nak(nak)) => {
                            let nak = PacketOp::Ack(self.aeth(Syndrome::Fatal(nak)));
                            backend.transmit(&self.header(nak, sequence));
                        }
                        Err(ExecuteError::Busy) => {
                            backend.transmit(&self.header(PacketOp::Ack(aeth), sequence - 1));
                        }
                        Err(ExecuteError::Later | ExecuteError::NoReceive { .. }) => {}
                    }
                }
            }
        }
    }

    /// The sequence number after a reply's last packet.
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
