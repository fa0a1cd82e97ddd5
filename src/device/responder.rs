//! The one responder. Whoever has a request in hand runs it, on the arena of the QP it is for.
//!
//! A message comes in segments. A segment either takes effect whole, or is refused and may be tried
//! again.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::access::{AccessError, Pinned, Scope};
use super::fabric::{Attend, Message};
use super::shared::Host;
use super::shared::lane::{Lane, Reservation};
use super::shared::receives::Record;
use super::shared::slot::Slot;
use super::wire::Part;
use crate::model::injection::provocation;
use crate::model::trace::Event;
use crate::model::{
    Absence, Access, Atomic, Backing, Completion, CompletionFlags, CompletionOpcode, EventKind,
    Fault, KeyFault, KeyUse, Notice, QpState, QpType, Qpn, Refusal, Remote, Sge, Status,
};
use crate::os::memory::CopyError;
use crate::os::pages::Survey;
use crate::os::span::{Sink, Source, Span};
use crate::os::{log, trace};

/// The longest message that rides with its completion. Above it, one copy by the kernel is faster
/// than two by us.
pub(super) const PARCEL_LIMIT: usize = 8192 + crate::model::grh::LEN;

/// The place of some bytes in their message.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub offset: u32,
    pub is_last: bool,
}

impl Segment {
    pub const WHOLE: Self = Self {
        offset: 0,
        is_last: true,
    };
}

/// What a message tells its receiver, beside the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub notice: Notice,
    pub is_solicited: bool,
    pub service_level: u8,
    /// For a datagram: the sender, and whether the bytes begin with a valid GRH.
    pub source: Qpn,
    pub has_grh: bool,
}

/// A QP that is ready for a request, with its lock held.
pub struct Responder<'a> {
    qp: Lane<'a>,
    /// With XRC, the receives, the keys and the memory are those of an SRQ's process.
    srq: Option<Lane<'a>>,
    qp_type: QpType,
    qpn: Qpn,
}

impl<'a> Responder<'a> {
    /// Locks QP `qpn` of `host`, which must be of `qp_type` and able to respond.
    #[inline(always)]
    pub fn enter(host: Host<'a>, qpn: Qpn, qp_type: QpType) -> Result<Self, Refusal> {
        let line = host.qp_line(qpn);
        if line == 0 {
            return Err(Absence::NoQp(qpn).into());
        }
        let qp = Lane::enter(host, line)?;
        let state = qp.slot.state();
        if !qp.slot.is_reached_as(qp_type) {
            return Err(Refusal::Absent(match qp.slot.qp_type() {
                None => Absence::NoQp(qpn),
                Some(other) if other != qp_type => Absence::Type(qpn, other),
                Some(_) => Absence::PortDown,
            }));
        }
        if !state.responds() {
            return Err(Absence::State(qpn, state).into());
        }
        Ok(Self {
            qp,
            srq: None,
            qp_type,
            qpn,
        })
    }

    /// Directs an XRC request to SRQ `number`, whose process is `host` if it has one.
    pub fn select_srq(&mut self, host: Option<Host<'a>>, number: Qpn) -> Result<(), Refusal> {
        let line = |host: Host<'_>| host.header().srqs[number.index() as usize].load(Acquire);
        let host = host.filter(|host| line(*host) != 0);
        let srq = host.map(|host| Lane::enter(host, line(host))).transpose()?;
        if let Some(srq) = &srq {
            srq.host.header().traps.mark_xrc(srq.slot)?;
        }
        let domain = self.qp.slot.setup.domain.load(Relaxed);
        self.srq = srq.filter(|srq| {
            srq.slot.state().responds() && srq.slot.setup.domain.load(Relaxed) == domain
        });
        self.srq
            .as_ref()
            .map(drop)
            .ok_or_else(|| self.fail(Fault::NoSrq(number)))
    }

    #[inline]
    pub fn slot(&self) -> &'a Slot {
        self.qp.slot
    }

    #[inline]
    fn resources(&self) -> &Lane<'a> {
        self.srq.as_ref().unwrap_or(&self.qp)
    }

    /// Notes that a packet of the connection has come.
    #[inline]
    pub fn heard(&self) {
        if self.slot().state() == QpState::Rtr && self.slot().establish() {
            self.slot().post_news(EventKind::Established);
            self.qp.host.ring(Attend::Qp(self.qpn.index()));
        }
    }

    /// Adds to the port's counters.
    #[inline]
    pub fn count(&self, bytes: u32, packets: u32) {
        self.resources().slot.work.received.add(bytes, packets);
    }

    /// Takes a segment of a send. A datagram's bytes begin with the 40 of its GRH.
    #[inline]
    pub fn send(
        &self,
        segment: Segment,
        bytes: Source<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        self.try_send(segment, bytes, envelope)
            .map_err(|refusal| self.refuse(refusal))
    }

    #[inline(always)]
    fn try_send(
        &self,
        segment: Segment,
        bytes: Source<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let lane = self.resources();
        let record = match segment.offset {
            0 => self.receive()?,
            offset => lane
                .held()
                .filter(|record| record.filled.load(Relaxed) == offset)
                .ok_or(Absence::Interrupted)?,
        };
        match record
            .front(bytes.len() as u32)
            .filter(|_| segment.offset == 0)
        {
            Some(piece) => self.fill(record, std::iter::once(piece), segment, bytes, envelope),
            None => self.fill_list(record, segment, bytes, envelope),
        }
    }

    #[inline(never)]
    fn fill_list(
        &self,
        record: &Record,
        segment: Segment,
        bytes: Source<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let len = u64::from(segment.offset) + bytes.len() as u64;
        let room = record.list().map(|sge| u64::from(sge.length)).sum();
        if len > room {
            return Err(Fault::ReceiveTooSmall {
                len,
                room,
                grh: self.qp_type == QpType::Ud,
            }
            .into());
        }
        self.fill(
            record,
            Sge::slice(record.list(), segment.offset, bytes.len() as u32),
            segment,
            bytes,
            envelope,
        )
    }

    /// Puts `bytes` in `pieces` of the receive's buffer, and after the last segment completes it.
    #[inline(always)]
    fn fill(
        &self,
        record: &Record,
        pieces: impl Iterator<Item = Sge> + Clone,
        segment: Segment,
        bytes: Source<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let (lane, len) = (
            self.resources(),
            segment.offset.saturating_add(bytes.len() as u32),
        );
        let scope = Scope {
            pd: lane.slot.setup.receive_pd.load(Relaxed),
            qpn: self.qpn,
        };
        if segment.is_last && self.can_ride(scope, pieces.clone(), bytes.len())? {
            let mut reservation = lane.reserve()?;
            if reservation.pack(pieces.clone(), bytes)? {
                return self.complete(
                    reservation,
                    record,
                    CompletionOpcode::Receive,
                    len,
                    envelope,
                );
            }
        }
        self.scatter(scope, pieces, bytes)?;
        if segment.is_last {
            return self.complete_in_place(record, CompletionOpcode::Receive, len, envelope);
        }
        record.filled.store(len, Relaxed);
        Ok(())
    }

    #[inline(always)]
    fn receive(&self) -> Result<&'a Record, Refusal> {
        if self.resources().slot.traps() != 0 {
            self.meet_traps()?;
        }
        self.hold_receive()
    }

    #[inline(always)]
    fn hold_receive(&self) -> Result<&'a Record, Refusal> {
        let none = || Refusal::NoReceive(self.slot().setup.min_rnr_timer.load(Relaxed));
        self.resources().hold()?.ok_or_else(none)
    }

    /// Takes a receive, and fails if an injected fault picks that. A second try finds the same.
    #[cold]
    #[inline(never)]
    fn meet_traps(&self) -> Result<(), Refusal> {
        let lane = self.resources();
        let doom = &lane.slot.work.doom;
        if lane.held().is_none() {
            self.hold_receive()?;
            let status = lane.host.header().traps.spring(lane.slot.traps());
            doom.store(status.unwrap_or_default() as u8, Relaxed);
        }
        match u32::from(doom.load(Relaxed)).try_into() {
            Ok(Status::Success) | Err(_) => Ok(()),
            Ok(status) => Err(Fault::InjectedReceive(status).into()),
        }
    }

    /// How many bytes the next receive has room for.
    pub fn room(&self) -> Result<u64, Refusal> {
        let record = self.receive().map_err(|refusal| self.refuse(refusal))?;
        Ok(record.list().map(|sge| u64::from(sge.length)).sum())
    }

    /// Whether the owner can scatter the bytes itself, when it polls. It checks the keys again then.
    #[inline(always)]
    fn can_ride(
        &self,
        scope: Scope,
        pieces: impl Iterator<Item = Sge>,
        len: usize,
    ) -> Result<bool, Fault> {
        let host = self.resources().host;
        if len > PARCEL_LIMIT || host.memory.is_own() {
            return Ok(false);
        }
        for piece in pieces {
            let backing = host
                .check_key(&scope.local(piece, Access::LOCAL_WRITE))
                .map_err(Fault::ReceiveKey)?;
            if let Backing::OnDemand(_) = backing {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn scatter(
        &self,
        scope: Scope,
        pieces: impl Iterator<Item = Sge>,
        mut bytes: Source<'_>,
    ) -> Result<(), Refusal> {
        for piece in pieces {
            let (these, later) = bytes.split(piece.length as usize);
            let buffer = self
                .resources()
                .host
                .open(scope.local(piece, Access::LOCAL_WRITE));
            buffer
                .and_then(|buffer| buffer.write(0, these))
                .map_err(|error| self.explain(error, Fault::ReceiveKey))?;
            bytes = later;
        }
        Ok(())
    }

    /// Completes a receive whose bytes are where they belong.
    #[inline(never)]
    fn complete_in_place(
        &self,
        record: &Record,
        opcode: CompletionOpcode,
        len: u32,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        self.complete(self.resources().reserve()?, record, opcode, len, envelope)
    }

    #[inline(always)]
    fn complete(
        &self,
        reservation: Reservation<'_>,
        record: &Record,
        opcode: CompletionOpcode,
        len: u32,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let (mut flags, immediate) = match envelope.notice {
            Notice::None => (CompletionFlags::empty(), 0),
            Notice::Immediate(immediate) => (CompletionFlags::IMMEDIATE, immediate),
            Notice::Invalidate(key) => {
                // Only this QP can use the window, and we hold its lock: there is nobody to wait for.
                let window = self.resources().host.key_slot(key).filter(|slot| {
                    slot.region().is_some_and(|window| {
                        window.rkey == Some(key) && window.qpn == Some(self.qpn)
                    })
                });
                window.ok_or(Fault::RemoteInvalidate(key))?.withdraw();
                (CompletionFlags::INVALIDATED, key.0)
            }
        };
        flags.set(CompletionFlags::GRH, envelope.has_grh);
        let completion = Completion {
            opcode,
            flags,
            len,
            immediate,
            service_level: envelope.service_level & 0xf,
            source: envelope.source,
            ..self.completion(record)
        };
        reservation.publish(&completion, envelope.is_solicited);
        Ok(())
    }

    #[inline(always)]
    fn completion(&self, record: &Record) -> Completion {
        let qpn = if self.srq.is_some() {
            self.qpn
        } else {
            Qpn::default()
        };
        Completion {
            id: record.id(),
            opcode: CompletionOpcode::Receive,
            qpn,
            ..Completion::default()
        }
    }

    /// Takes a segment of a write of `len` bytes. The last one may come with immediate data.
    #[inline(never)]
    pub fn write(
        &self,
        to: Remote,
        len: u32,
        segment: Segment,
        bytes: Source<'_>,
        envelope: &Envelope,
    ) -> Result<(), Refusal> {
        let write = || {
            let buffer = self.open(to, len, Access::REMOTE_WRITE)?;
            let has_immediate = segment.is_last && envelope.notice != Notice::None;
            let record = has_immediate.then(|| self.receive()).transpose()?;
            if let Some(buffer) = buffer {
                buffer
                    .write(segment.offset, bytes)
                    .map_err(|error| self.explain(error, Fault::RemoteKey))?;
            }
            let Some(record) = record else { return Ok(()) };
            self.complete_in_place(record, CompletionOpcode::ReceiveWrite, len, envelope)
        };
        write().map_err(|refusal| self.refuse(refusal))
    }

    /// Gives the bytes at `offset` of a read of `len` bytes.
    #[inline(never)]
    pub fn read(&self, from: Remote, len: u32, offset: u32, to: Sink<'_>) -> Result<(), Refusal> {
        self.peek(from, len, offset, to)
            .map_err(|refusal| self.refuse(refusal))
    }

    /// As [`Responder::read`], but a fault leaves the QP as it is.
    #[inline]
    pub fn peek(&self, from: Remote, len: u32, offset: u32, to: Sink<'_>) -> Result<(), Refusal> {
        match self.open(from, len, Access::REMOTE_READ)? {
            Some(buffer) => buffer
                .read(offset, to)
                .map_err(|error| self.explain(error, Fault::RemoteKey)),
            None => Ok(()),
        }
    }

    /// Checks that `part` of a request's `len` bytes are still mapped. A fault leaves the QP as it is.
    pub fn check_pages(
        &self,
        survey: &mut Survey,
        (at, len): (Remote, u32),
        part: Range<u32>,
        needs: Access,
    ) -> Result<(), Fault> {
        let (host, wanted) = (self.resources().host, self.key_use(at, len, needs));
        (host.check_pages(survey, &wanted, part)).map_err(Fault::RemoteKey)
    }

    /// Checks that `part` of the buffer that the current or next send goes to is still mapped.
    pub fn check_receive(&self, survey: &mut Survey, part: Part) -> Result<(), Refusal> {
        let record = self.receive().map_err(|refusal| self.refuse(refusal))?;
        let (lane, list) = (self.resources(), record.list());
        let scope = Scope {
            pd: lane.slot.setup.receive_pd.load(Relaxed),
            qpn: self.qpn,
        };
        (lane.host)
            .check_list_pages(survey, scope, list, part, Access::LOCAL_WRITE)
            .map_err(|fault| self.fail(Fault::ReceiveKey(fault)))
    }

    /// Gives the word as it was before.
    pub fn atomic(&self, at: Remote, atomic: Atomic) -> Result<u64, Refusal> {
        let mut old = [0; 8];
        self.on_word(at, Access::REMOTE_ATOMIC, |word| {
            word.read(0, Span::from(&mut old[..]).bytes())?;
            match atomic.apply(u64::from_ne_bytes(old)) {
                Some(new) => word.write(0, Span::from(&new.to_ne_bytes()[..]).bytes()),
                None => Ok(()),
            }
        })?;
        Ok(u64::from_ne_bytes(old))
    }

    pub fn atomic_write(&self, to: Remote, bytes: [u8; 8]) -> Result<(), Refusal> {
        self.on_word(to, Access::REMOTE_WRITE, |word| {
            word.write(0, Span::from(&bytes[..]).bytes())
        })
    }

    fn on_word(
        &self,
        at: Remote,
        needs: Access,
        change: impl FnOnce(&Pinned<'_>) -> Result<(), AccessError>,
    ) -> Result<(), Refusal> {
        let host = self.resources().host;
        let run = || {
            if !at.address.is_multiple_of(8) {
                return Err(Fault::Unaligned(at.address).into());
            }
            let word = self.open(at, 8, needs)?.ok_or(Fault::Damaged)?;
            let locks = &host.header().atomics;
            // A dead holder has changed the word whole or not at all, so there is nothing to repair.
            let _held = locks[(word.identity() / 8) as usize % locks.len()]
                .take_as(host.me)
                .map_err(|_| Refusal::Busy)?;
            change(&word).map_err(|error| self.explain(error, Fault::RemoteKey))
        };
        run().map_err(|refusal| self.refuse(refusal))
    }

    /// Earlier writes are visible already, so a flush has only its key to check.
    pub fn flush(&self, at: Remote, len: Option<u32>, placement: Access) -> Result<(), Refusal> {
        let host = self.resources().host;
        let start = || Some(host.key_slot(at.rkey)?.region()?.start);
        let address = if len.is_some() {
            at.address
        } else {
            start().unwrap_or(0)
        };
        let wanted = self.key_use(Remote { address, ..at }, len.unwrap_or(0), placement);
        host.check_key(&wanted)
            .map(drop)
            .map_err(|fault| self.fail(Fault::RemoteKey(fault)))
    }

    /// Checks that `outstanding` reads and atomics, this one included, are allowed at a time.
    #[inline]
    pub fn check_depth(&self, outstanding: u8) -> Result<(), Refusal> {
        let allowed = self.slot().setup.max_dest_rd_atomic.load(Relaxed);
        if outstanding > allowed {
            Err(self.fail(Fault::ReadDepth {
                outstanding,
                allowed,
            }))
        } else {
            Ok(())
        }
    }

    /// Pins the target of a one-sided request. An empty one has no key to check.
    #[inline]
    fn open(&self, remote: Remote, len: u32, needs: Access) -> Result<Option<Pinned<'a>>, Refusal> {
        if !self.slot().access().contains(needs) {
            return Err(provocation::explain(remote, Fault::QpAccess(needs).into()));
        }
        let open = || self.resources().host.open(self.key_use(remote, len, needs));
        (len > 0)
            .then(open)
            .transpose()
            .map_err(|error| provocation::explain(remote, self.explain(error, Fault::RemoteKey)))
    }

    #[inline]
    fn key_use(&self, remote: Remote, len: u32, needs: Access) -> KeyUse {
        let pd = self.resources().slot.setup.pd.load(Relaxed);
        Scope { pd, qpn: self.qpn }.remote(remote, len, needs)
    }

    #[cold]
    fn explain(&self, error: AccessError, fault: fn(KeyFault) -> Fault) -> Refusal {
        match error {
            AccessError::Busy => Refusal::Busy,
            AccessError::Key(key) => fault(key).into(),
            AccessError::Copy(CopyError::Gone) => Absence::NoProcess(self.qpn).into(),
            AccessError::Copy(_) => Fault::Unreachable.into(),
        }
    }

    #[cold]
    fn refuse(&self, refusal: Refusal) -> Refusal {
        match refusal {
            Refusal::Fault(fault) => self.fail(fault),
            other => other,
        }
    }

    /// Does the responder's side of an error: it ends the receive or notes the event, moves to ERR,
    /// and rings the doorbell. The owner does the rest.
    #[cold]
    pub fn fail(&self, fault: Fault) -> Refusal {
        let (lane, qpn) = (self.resources(), self.qpn);
        trace::emit(|| Event::Refusing { qpn, fault });
        if let Some((status, record)) = fault.receive_status().zip(lane.held()) {
            let reservation = match lane.reserve() {
                Ok(reservation) => reservation,
                Err(refusal) => return refusal,
            };
            self.tell_owner(&fault, format_args!("a receive failed with {status}"));
            self.slot().fail();
            reservation.publish(
                &Completion {
                    status,
                    immediate: match fault {
                        Fault::InjectedReceive(_) => Completion::INJECTED,
                        _ => 0,
                    },
                    ..self.completion(record)
                },
                true,
            );
        } else if let Some(event) = fault.event().filter(|_| self.qp_type.is_reliable()) {
            self.tell_owner(&fault, format_args!("a peer's request raised {event}"));
            self.slot().post_news(event);
            self.slot().fail();
        } else {
            return fault.into();
        }
        self.qp.host.ring(Attend::Qp(self.qpn.index()));
        fault.into()
    }

    /// A requester in the owner's own process logs the cause itself.
    fn tell_owner(&self, fault: &Fault, what: std::fmt::Arguments<'_>) {
        (self.slot().facts.error).set(format_args!("{what}: {fault}"));
        let host = self.resources().host;
        if let Some(owner) = host.owner.filter(|_| !host.memory.is_own()) {
            let text = format!("QP {}: {what}: {fault}", self.qpn);
            owner.send(Message::Note {
                kind: log::kind(fault.kind()),
                text,
            });
        }
    }
}
