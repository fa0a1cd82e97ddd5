//! The one responder. Whoever has a request in hand runs it, on the arena of the QP it is for.
//!
//! A message comes in segments. A segment either takes effect whole, or is refused and may be tried
//! again.

mod one_sided;
mod receiving;

use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub(in crate::device) use self::receiving::PARCEL_LIMIT;
use crate::device::arena::ProcessView;
use crate::device::arena::qp_context::QpContext;
use crate::device::arena::qp_guard::QpGuard;
use crate::device::link::shm::{Attend, Message};
use crate::device::memory::access::AccessError;
use crate::model::trace::Event;
use crate::model::{
    Absence, Completion, EventKind, Fault, KeyFault, Notice, QpState, QpType, Qpn, Refusal,
};
use crate::os::memory::CopyError;
use crate::os::{log, trace};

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
    qp: QpGuard<'a>,
    /// With XRC, the receives, the keys and the memory are those of an SRQ's process.
    srq: Option<QpGuard<'a>>,
    qp_type: QpType,
    qpn: Qpn,
}

impl<'a> Responder<'a> {
    /// Locks QP `qpn` of `host`, which must be of `qp_type` and able to respond.
    #[inline(always)]
    pub fn enter(host: ProcessView<'a>, qpn: Qpn, qp_type: QpType) -> Result<Self, Refusal> {
        let line = host.qp_line(qpn);
        if line == 0 {
            return Err(Absence::NoQp(qpn).into());
        }
        let qp = QpGuard::enter(host, line)?;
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
    pub fn select_srq(
        &mut self,
        host: Option<ProcessView<'a>>,
        number: Qpn,
    ) -> Result<(), Refusal> {
        let line =
            |host: ProcessView<'_>| host.header().srqs[number.index() as usize].load(Acquire);
        let host = host.filter(|host| line(*host) != 0);
        let srq = host
            .map(|host| QpGuard::enter(host, line(host)))
            .transpose()?;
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
    pub fn slot(&self) -> &'a QpContext {
        self.qp.slot
    }

    #[inline]
    fn resources(&self) -> &QpGuard<'a> {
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
