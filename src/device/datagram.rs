//! Delivering a datagram to a UD QP: through its arena, or carried on the socket while the sender
//! does not have that.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Device;
use super::responder::{Envelope, Responder, Segment};
use super::shared::Host;
use crate::model::{Absence, Gid, Notice, QpType, Qpn, Refusal, grh};
use crate::os::span::{Source, Span};
use crate::os::wait::Backoff;

/// A datagram on its way. Its bytes begin with the GRH.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packet<'a> {
    pub qkey: u32,
    pub envelope: Envelope,
    pub bytes: Source<'a>,
}

/// Whom a datagram is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Recipient {
    Qp(Qpn),
    Group(Gid),
}

impl Packet<'_> {
    #[inline]
    pub fn deliver(&self, host: Host<'_>, qpn: Qpn) -> Result<(), Refusal> {
        let responder = Responder::enter(host, qpn, QpType::Ud)?;
        let expected = responder.slot().setup.qkey.load(Relaxed);
        if self.qkey != expected {
            return Err(Absence::Qkey {
                sent: self.qkey,
                expected,
            }
            .into());
        }
        let (mut header, mut envelope) = ([0; grh::LEN], self.envelope);
        let (first, _) = self.bytes.split(grh::LEN);
        first.copy_to(Span::from(&mut header[..]));
        if let Some(packet_type) = grh::roce_packet_type(&header) {
            envelope.service_level = packet_type;
        }
        responder.send(Segment::WHOLE, self.bytes, &envelope)?;
        responder.count(self.bytes.len().saturating_sub(grh::LEN) as u32, 1);
        Ok(())
    }

    pub fn carried(&self, to: Recipient) -> Carried {
        let mut bytes = vec![0; self.bytes.len()];
        self.bytes.copy_to(Span::from(&mut bytes[..]));
        let Envelope {
            notice,
            is_solicited,
            service_level,
            source,
            has_grh,
        } = self.envelope;
        let (qpn, group) = match to {
            Recipient::Qp(qpn) => (qpn.get(), None),
            Recipient::Group(gid) => (Qpn::MULTICAST.get(), Some(gid.0)),
        };
        let immediate = if let Notice::Immediate(immediate) = notice {
            Some(immediate)
        } else {
            None
        };
        Carried {
            qpn,
            group,
            qkey: self.qkey,
            source: source.get(),
            immediate,
            is_solicited,
            service_level,
            has_grh,
            bytes,
        }
    }
}

/// A [`Packet`] with its [`Recipient`], as a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Carried {
    qpn: u32,
    group: Option<[u8; 16]>,
    qkey: u32,
    source: u32,
    immediate: Option<u32>,
    is_solicited: bool,
    service_level: u8,
    has_grh: bool,
    bytes: Vec<u8>,
}

impl Carried {
    /// How often the engine tries a QP that another sender holds, before it drops the datagram.
    const TRIES: usize = 8;

    pub(super) fn deliver(&self, device: &Device) {
        let (host, bytes) = (device.host(), Span::from(&self.bytes[..]));
        let envelope = Envelope {
            notice: self.immediate.map_or(Notice::None, Notice::Immediate),
            is_solicited: self.is_solicited,
            service_level: self.service_level,
            source: Qpn::new(self.source),
            has_grh: self.has_grh,
        };
        let packet = Packet {
            qkey: self.qkey,
            envelope,
            bytes: bytes.bytes(),
        };
        let recipients = match self.group {
            Some(group) => host.header().groups.members(Gid(group)).collect(),
            None => vec![Qpn::new(self.qpn)],
        };
        for qpn in recipients {
            let mut backoff = Backoff::default();
            for _ in 0..Self::TRIES {
                if packet.deliver(host, qpn) != Err(Refusal::Busy) {
                    break;
                }
                backoff.sleep();
            }
        }
    }
}
