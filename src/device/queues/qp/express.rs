//! The shortest way for the commonest request: a short message in one piece, on a connection to
//! another process that has carried one before. Whatever it declines is posted the general way.

use std::fmt;

use super::send_queue::SendQueue;
use super::{Payload, Qp};
use crate::device::arena::shortcut::{Label, Shortcut};
use crate::device::memory::mr_cache::{Buffer, LocalMrCache};
use crate::device::pacing;
use crate::device::queues::responder::PARCEL_LIMIT;
use crate::model::{
    Notice, Operation, QpAttributes, QpState, QpType, SendFlags, SendRequest, Sge, Status,
};
use crate::os::span::Span;
use crate::os::trace;

/// The bytes of a request that has them in one place.
#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Registered(Sge),
    Inline(Span<'a, false>),
}

impl Piece<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Registered(sge) => sge.length,
            Self::Inline(bytes) => bytes.len() as u32,
        }
    }
}

impl<'a> Payload<'a> {
    #[inline]
    pub fn piece(self) -> Option<Piece<'a>> {
        match self {
            Self::Registered(&[sge]) => Some(Piece::Registered(sge)),
            Self::Registered(_) => None,
            Self::Inline(bytes) => bytes
                .spans()
                .next()
                .filter(|first| first.len() == bytes.len())
                .map(Piece::Inline),
        }
    }
}

pub(super) struct Express {
    shortcut: Shortcut,
    source: LocalMrCache<false>,
    longest: u32,
}

impl fmt::Debug for Express {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Express").finish_non_exhaustive()
    }
}

impl Qp {
    /// Opens the way, after a request has gone the general one.
    #[inline]
    pub(super) fn open_express(&self, sends: &mut SendQueue) {
        let is_open = |express: &Express| express.shortcut.is_current();
        let is_far = sends
            .route
            .peer
            .as_ref()
            .is_some_and(|peer| peer.block() != self.qpn.block());
        if is_far
            && matches!(self.qp_type, QpType::Rc | QpType::Uc)
            && !sends.express.as_deref().is_some_and(is_open)
        {
            sends.express = self.new_express(sends);
        }
    }

    #[cold]
    fn new_express(&self, sends: &SendQueue) -> Option<Box<Express>> {
        let device = &self.device;
        let peer = sends
            .route
            .peer
            .as_ref()
            .filter(|_| device.wire.capture.is_none())?;
        Some(Box::new(Express {
            shortcut: Shortcut::open(
                peer,
                &device.identity,
                (self.qpn, self.qp_type),
                &sends.attributes,
            )?,
            source: LocalMrCache::new(device.host(), &device.arena),
            longest: device.limits().message.min(PARCEL_LIMIT as u32),
        }))
    }

    /// Posts one request and carries it out whole, or does nothing.
    #[inline(always)]
    pub fn post_express(&self, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        self.run_express(&mut self.sends.lock(), request, piece)
            .inspect(|()| pacing::sent())
    }

    #[inline(always)]
    pub(super) fn run_express(
        &self,
        sends: &mut SendQueue,
        request: &SendRequest,
        piece: Piece<'_>,
    ) -> Option<()> {
        let express = sends.express.as_deref_mut()?;
        express.shortcut.prepare(request.operation);
        let (slot, len) = (self.slot(), piece.len());
        let is_clear = (1..=express.longest).contains(&len)
            && slot.is_in(QpState::Rts)
            && sends.waiting.is_empty()
            && self.slots_used(&slot.sent) < self.capacities.sends
            && !request.flags.contains(SendFlags::FENCE)
            && self.device.adapter.detours.get().is_empty()
            && !trace::is_on();
        is_clear.then_some(())?;
        if self.is_signaled(request) {
            self.send_cq.catch_up();
        }
        self.attempt_express(express, &sends.attributes, request, piece)?;
        slot.sent.posted.increment();
        sends.was_starved = false;
        sends.count_sent(&slot.sent, sends.attributes.path_mtu.packets(len), len);
        if let Some((completion, slots)) = self.conclude(&slot.sent, request, Status::Success, len)
        {
            self.send_cq.complete(completion, slots);
        }
        Some(())
    }

    #[inline(always)]
    fn attempt_express(
        &self,
        Express {
            shortcut, source, ..
        }: &mut Express,
        attributes: &QpAttributes,
        request: &SendRequest,
        piece: Piece<'_>,
    ) -> Option<()> {
        let label = |immediate| Label {
            psn: attributes.sq_psn,
            packets: attributes.path_mtu.packets(piece.len()),
            service_level: attributes.address.service_level,
            immediate,
            is_solicited: request.flags.contains(SendFlags::SOLICITED),
        };
        let buffer = match piece {
            Piece::Inline(bytes) if bytes.len() <= self.capacities.inline as usize => {
                Buffer::unregistered(bytes)
            }
            Piece::Inline(_) => return None,
            Piece::Registered(sge) => source.open(|| self.device.host(), self.scope(), sge)?,
        };
        let (me, bytes) = (&self.device.identity, buffer.span());
        let immediate = match request.operation {
            Operation::Send(Notice::None) => None,
            Operation::Send(Notice::Immediate(immediate)) => Some(immediate),
            Operation::Write {
                to,
                immediate: None,
            } => return shortcut.write(me, label(None), to, bytes),
            _ => return None,
        };
        shortcut.send(me, label(immediate), bytes)
    }
}
