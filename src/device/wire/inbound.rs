//! Carries out the requests that the transport has put in order, with the one responder.

use std::sync::Arc;

use super::connection::{Connection, Owner};
use super::{Incident, Sender};
use crate::device::fabric::{Peer, Presence};
use crate::device::responder::{self, Envelope, Responder};
use crate::device::shared::Host;
use crate::device::{Device, xrc};
use crate::model::{Absence, Access, Fault, Notice, QpType, Qpn, Refusal};
use crate::os::log;
use crate::os::span::Span;
use crate::os::wait::Backoff;
use crate::roce::packet::{AtomicEth, Feth, Header, Nak, Packet, Reth, Service};
use crate::roce::transport::{self, Adapter, Segment, Verdict, Violation};

/// How often a lock that another sender holds is tried, before the packet is dropped.
const TRIES: usize = 6;
/// A long write has its pages checked in steps of this many bytes, a multiple of every MTU.
const CHECKED_AT_ONCE: u32 = 1 << 18;

/// Repeats `attempt` for about a millisecond, while it is refused as busy.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let mut backoff = Backoff::default();
    for _ in 1..TRIES {
        match attempt() {
            Err(Refusal::Busy) => backoff.sleep(),
            other => return other,
        }
    }
    attempt()
}

pub struct Inbound<'a, 's> {
    device: &'a Device,
    connection: &'a Connection,
    message: &'a mut Vec<u8>,
    sender: &'a mut Sender<'s>,
    /// The process of the last XRC SRQ that was named.
    srq_owner: Option<Arc<Peer>>,
}

impl<'a, 's> Inbound<'a, 's> {
    pub fn new(
        device: &'a Device,
        connection: &'a Connection,
        message: &'a mut Vec<u8>,
        sender: &'a mut Sender<'s>,
    ) -> Self {
        Self {
            device,
            connection,
            message,
            sender,
            srq_owner: None,
        }
    }

    pub fn take(&mut self, transport: &mut transport::Responder, packet: &Packet) {
        let (device, Connection { qpn, qp_type, .. }) = (self.device, self.connection);
        let slot = self.host().qp_slot(*qpn);
        let Some(slot) = slot.filter(|slot| slot.state().responds() && *qp_type != QpType::XrcSend)
        else {
            return device.count(Incident::UnknownQp, 1);
        };
        // Another process that has this XRC target open has served it until now.
        if slot.psn() != transport.expected() && *qp_type == QpType::XrcReceive {
            transport.resume_at(slot.psn());
        }
        let incident = match transport.receive(packet, self) {
            Verdict::Accepted => {
                slot.set_psn(transport.expected());
                None
            }
            Verdict::Duplicate => Some(Incident::Duplicate),
            Verdict::OutOfSequence => Some(Incident::OutOfSequence),
            Verdict::Refused(transport::Refusal::Later) => Some(Incident::Busy),
            Verdict::Refused(transport::Refusal::NoReceive { .. }) => {
                if !qp_type.is_reliable() {
                    let text =
                        format_args!("QP {qpn}: a UC message was lost: no receive is posted");
                    device.log().warn(log::kind("UC without a receive"), text);
                }
                Some(Incident::NoReceive)
            }
            Verdict::Refused(transport::Refusal::Fault(_)) => Some(Incident::Refused),
            Verdict::Invalid(violation) => {
                let text = format_args!("QP {qpn} refused a request from the wire: {violation}");
                device
                    .log()
                    .warn(log::kind(std::mem::discriminant(&violation)), text);
                Some(Incident::Refused)
            }
        };
        incident.inspect(|incident| device.count(*incident, 1));
        if let Owner::Domain(arena) = &self.connection.owner {
            xrc::spread_news(device, arena, *qpn);
        }
    }

    fn host(&self) -> Host<'a> {
        match &self.connection.owner {
            Owner::Qp(_) => self.device.host(),
            Owner::Domain(arena) => xrc::host(self.device, arena),
        }
    }

    /// Runs `step` with the QP locked, and for XRC the SRQ that `service` names.
    fn serve<T>(
        &mut self,
        service: Service,
        mut step: impl FnMut(&Responder<'_>, &mut Vec<u8>, &mut Sender<'s>) -> Result<T, Refusal>,
    ) -> Result<T, transport::Refusal> {
        let (device, host) = (self.device, self.host());
        let Connection { qpn, qp_type, .. } = *self.connection;
        let outcome = patiently(|| {
            let mut responder = Responder::enter(host, qpn, qp_type)?;
            responder.heard();
            if let Service::Xrc { srq } = service {
                let srq = Qpn::new(srq);
                self.srq_owner.take_if(|peer| peer.block() != srq.block());
                let owner = self
                    .srq_owner
                    .get_or_insert_with(|| device.fabric.peer(srq.block()));
                let owner = match owner.presence(&device.identity) {
                    Presence::Here(host) => Some(host),
                    Presence::Awaited => return Err(Absence::Silent(srq).into()),
                    Presence::Gone(_) => None,
                };
                responder.select_srq(owner, srq)?;
                return step(&responder, self.message, self.sender);
            }
            step(&responder, self.message, self.sender)
        });
        outcome.map_err(|refusal| match refusal {
            Refusal::Busy | Refusal::Absent(_) => transport::Refusal::Later,
            Refusal::NoReceive(timer) => transport::Refusal::NoReceive { timer },
            Refusal::Fault(fault) => {
                let text = format_args!("QP {qpn} refused a request from the wire: {fault}");
                device.log().warn(log::kind(("wire", fault.kind())), text);
                transport::Refusal::Fault(Nak::of(&fault))
            }
        })
    }

    fn envelope(&self, segment: &Segment, notice: Notice) -> (responder::Segment, Envelope) {
        let place = responder::Segment {
            offset: segment.offset,
            is_last: segment.position.is_last(),
        };
        let envelope = Envelope {
            notice,
            is_solicited: segment.solicited,
            service_level: self.connection.service_level,
            source: Qpn::default(),
            has_grh: false,
        };
        (place, envelope)
    }
}

impl Adapter for Inbound<'_, '_> {
    fn send(
        &mut self,
        service: Service,
        segment: Segment,
        notice: Notice,
    ) -> Result<(), transport::Refusal> {
        let (place, envelope) = self.envelope(&segment, notice);
        self.serve(service, |responder, message, _| {
            if let Service::Xrc { .. } = service {
                // An SRQ has one record for all its senders, so it takes only whole messages.
                // One that outgrows the next receive is handed over early, to be refused.
                let room = responder.room()?;
                message.truncate(segment.offset as usize);
                message.extend(segment.payload);
                if place.is_last || message.len() as u64 > room {
                    let whole = responder::Segment { offset: 0, ..place };
                    responder.send(whole, Span::from(&message[..]).bytes(), &envelope)?;
                    *message = Vec::new();
                }
            } else {
                responder.send(place, Span::from(segment.payload).bytes(), &envelope)?;
            }
            responder.count(segment.payload.len() as u32, 1);
            Ok(())
        })
    }

    fn write(
        &mut self,
        service: Service,
        target: Reth,
        segment: Segment,
        immediate: Option<u32>,
    ) -> Result<(), transport::Refusal> {
        let (place, envelope) =
            self.envelope(&segment, immediate.map_or(Notice::None, Notice::Immediate));
        let bytes = Span::from(segment.payload);
        self.serve(service, |responder, _, _| {
            if segment.offset.is_multiple_of(CHECKED_AT_ONCE) {
                let part = segment.offset..target.length.min(segment.offset + CHECKED_AT_ONCE);
                responder.check_pages(target.start(), target.length, part, Access::REMOTE_WRITE)?;
            }
            responder.write(
                target.start(),
                target.length,
                place,
                bytes.bytes(),
                &envelope,
            )?;
            responder.count(segment.payload.len() as u32, 1);
            Ok(())
        })
    }

    fn admit_read(&mut self, service: Service, source: Reth) -> Result<(), transport::Refusal> {
        self.serve(service, |responder, _, _| {
            responder.check_depth(1)?;
            responder.check_pages(
                source.start(),
                source.length,
                0..source.length,
                Access::REMOTE_READ,
            )?;
            responder.count(source.length, responder.slot().mtu().packets(source.length));
            Ok(())
        })
    }

    fn atomic(&mut self, service: Service, atomic: AtomicEth) -> Result<u64, transport::Refusal> {
        self.serve(service, |responder, _, _| {
            responder.check_depth(1)?;
            responder.check_pages(atomic.word, 8, 0..8, Access::REMOTE_ATOMIC)?;
            let original = responder.atomic(atomic.word, atomic.operation)?;
            responder.count(8, 1);
            Ok(original)
        })
    }

    fn atomic_write(
        &mut self,
        service: Service,
        target: Reth,
        value: [u8; 8],
    ) -> Result<(), transport::Refusal> {
        self.serve(service, |responder, _, _| {
            responder.check_pages(target.start(), 8, 0..8, Access::REMOTE_WRITE)?;
            responder.atomic_write(target.start(), value)
        })
    }

    fn flush(
        &mut self,
        service: Service,
        feth: Feth,
        range: Reth,
    ) -> Result<(), transport::Refusal> {
        let len = (!feth.whole_region).then_some(range.length);
        self.serve(service, |responder, _, _| {
            responder.flush(range.start(), len, feth.placement)
        })
    }

    fn violated(&mut self, _: Violation) {
        let Connection { qpn, qp_type, .. } = *self.connection;
        if let Ok(responder) = patiently(|| Responder::enter(self.host(), qpn, qp_type)) {
            responder.fail(Fault::Protocol);
        }
    }

    fn transmit(&mut self, header: &Header) {
        self.sender.push_bytes(header, &[]);
    }

    fn transmit_read(
        &mut self,
        service: Service,
        header: &Header,
        source: Reth,
    ) -> Result<(), transport::Refusal> {
        self.serve(service, |responder, _, sender| {
            sender.push(header, source.length as usize, |payload| {
                responder.peek(
                    source.start(),
                    source.length,
                    0,
                    Span::from(payload).bytes(),
                )
            })
        })
    }
}
