//! Messages that take a receive: finding it, filling its buffer, and completing it.

use std::sync::atomic::Ordering::Relaxed;

use super::{Envelope, Responder, Segment};
use crate::device::arena::qp_guard::Reservation;
use crate::device::arena::receives::Record;
use crate::device::memory::access::Scope;
use crate::device::wire::Part;
use crate::model::{
    Absence, Access, Backing, Completion, CompletionFlags, CompletionOpcode, Fault, Notice, QpType,
    Qpn, Refusal, Sge, Status,
};
use crate::os::pages::Survey;
use crate::os::span::Source;

/// The longest message that rides with its completion. Above it, one copy by the kernel is faster
/// than two by us, unless the cores share a cache.
pub const PARCEL_LIMIT: usize = 128 << 10;

impl<'a> Responder<'a> {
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
    pub(super) fn receive(&self) -> Result<&'a Record, Refusal> {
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
    pub(super) fn complete_in_place(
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
    pub(super) fn completion(&self, record: &Record) -> Completion {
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
}
