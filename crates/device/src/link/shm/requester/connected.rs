//! One attempt at a request of an RC, UC or XRC QP.
//!
//! The posting thread acts as both adapters: it locks the peer's QP context, makes the checks that the
//! transport would make on the packets, and runs the responder.

use std::sync::Arc;

use softverbs_model::{
    CompletionError, DeliveryError, Destination, DropReason, Operation, QpType, Qpn,
};
use softverbs_os::span::{ScatterList, Span};

use super::{Attempt, Step};
use crate::link::shm::{Peer, PeerState};
use crate::link::{Links, xrc_target};
use crate::memory::access::CHUNK;
use crate::queues::qp_core::QpCore;
use crate::queues::responder::{Responder, Segment};

#[derive(Debug, Default)]
pub(super) struct ConnectedRoute {
    /// The process of the peer's QP, or for XRC that of the last SRQ. It is looked up again if it has gone.
    pub peer: Option<Arc<Peer>>,
    /// Why the QP's address leads nowhere, if it does.
    unreachable: Option<DropReason>,
}

impl ConnectedRoute {
    /// Finds the peer's process, and grants it access to our memory, so that its requests are served even
    /// while this process is stopped.
    pub fn connect(&mut self, links: &Links, qp: &QpCore, peer: Result<Qpn, DropReason>) {
        self.unreachable = peer.err();
        if let (Ok(qpn), false) = (peer, qp.qp_type == QpType::XrcSend) {
            self.peer.insert(links.fabric.peer(qpn.block())).grant();
        }
    }

    /// Moves the chunk of the message at `offset`, and advances `offset`.
    #[inline(always)]
    pub fn send(&mut self, attempt: &Attempt<'_>, offset: &mut u32) -> Result<Step, DeliveryError> {
        let Attempt {
            qp, wr, attributes, ..
        } = attempt;
        wr.request
            .operation
            .check_initiator_depth(attributes.max_rd_atomic)?;
        if attempt.len > CHUNK && *offset == 0 {
            wr.check_lkeys(qp)?;
        }
        let outcome = match (self.unreachable, &wr.request.destination) {
            (Some(reason), _) => Err(reason.into()),
            (None, Destination::Srq(srq)) => self.send_to_srq(attempt, *srq),
            (None, _) => self.send_to_qp(attempt, offset),
        };
        if let Err(DeliveryError::Dropped(_)) = outcome {
            self.peer.take_if(|peer| peer.is_gone());
            wr.check_lkeys(qp)?;
        }
        outcome
    }

    #[inline(always)]
    fn send_to_qp(
        &mut self,
        attempt: &Attempt<'_>,
        offset: &mut u32,
    ) -> Result<Step, DeliveryError> {
        let (qp, qpn) = (attempt.qp, attempt.attributes.dest_qpn);
        let peer = self
            .peer
            .get_or_insert_with(|| attempt.links.fabric.peer(qpn.block()));
        let view = peer.state_for(&qp.device.identity).view_of(qpn)?;
        let responder = Responder::enter(view, qpn, qp.qp_type)?;
        attempt.check_connection(&responder)?;
        // We have changed our user. The request waits until the peer says whether it still shares memory
        // with us.
        if peer.may_withhold() && responder.context().dest_qpn() == qp.qpn {
            return Err(DeliveryError::Busy);
        }
        attempt.transfer(&responder, offset)
    }

    /// An XRC SRQ has one current receive WQE for all its senders. So a message goes whole, while the
    /// locks of both the target QP and the SRQ are held.
    #[inline(never)]
    fn send_to_srq(&mut self, attempt: &Attempt<'_>, srq: Qpn) -> Result<Step, DeliveryError> {
        let (links, qpn) = (attempt.links, attempt.attributes.dest_qpn);
        let Some(domain) = attempt
            .xrc_domain
            .filter(|domain| xrc_target::has_target(domain, qpn))
        else {
            self.peer = None;
            return Err(DropReason::Silent(qpn).into());
        };
        self.peer.take_if(|peer| peer.block() != srq.block());
        let peer = self
            .peer
            .get_or_insert_with(|| links.fabric.peer(srq.block()));
        let owner = match peer.state_for(&links.device.identity) {
            PeerState::Here(view) => Some(view),
            // The SRQ's process may never have met us, and may be stopped. An adapter would still serve it.
            PeerState::Awaited => return Err(DeliveryError::Busy),
            PeerState::Unshared => {
                return Err(DropReason::UnusablePeer(srq, xrc_target::SRQ_UNSHARED).into());
            }
            PeerState::Gone(_) if xrc_target::is_open(links, domain, qpn) => None,
            PeerState::Gone(_) => return Err(DropReason::NoProcess(qpn).into()),
        };
        let outcome = Responder::enter(xrc_target::view(links, domain), qpn, QpType::XrcReceive)
            .and_then(|mut responder| {
                attempt.check_connection(&responder)?;
                responder.select_srq(owner, srq)?;
                let mut offset = 0;
                while attempt.transfer(&responder, &mut offset)? == Step::Partway {}
                Ok(Step::Done)
            });
        xrc_target::report_events(links, domain, qpn);
        outcome
    }
}

impl Attempt<'_> {
    /// On a network, a reliable request is never acknowledged if the responder is connected to another QP
    /// or expects another PSN.
    #[inline(always)]
    fn check_connection(&self, responder: &Responder<'_>) -> Result<(), DropReason> {
        let (context, sent) = (responder.context(), self.attributes.sq_psn);
        if self.qp.qp_type.is_reliable() {
            if context.dest_qpn() != self.qp.qpn {
                return Err(DropReason::ConnectedElsewhere(
                    context.qpn(),
                    context.dest_qpn(),
                ));
            }
            if context.psn() != sent {
                return Err(DropReason::Psn {
                    sent,
                    expected: context.psn(),
                });
            }
        }
        responder.note_first_packet();
        Ok(())
    }

    /// Calls `respond` with the buffers for part of a response. An adapter finds a bad lkey only when the
    /// response arrives. So the responder runs even then, with no buffer, and its own error comes first.
    fn take_response(
        &self,
        offset: u32,
        len: u32,
        respond: impl Fn(ScatterList<'_>) -> Result<(), DeliveryError>,
    ) -> Result<(), DeliveryError> {
        let mut has_responded = false;
        let outcome = self.wr.scatter(self.qp, offset, len, |buffer| {
            has_responded = true;
            respond(buffer)
        });
        if !has_responded && matches!(outcome, Err(DeliveryError::Failed(_))) {
            respond(ScatterList::new(&[]))?;
        }
        outcome
    }

    /// Has the responder execute the chunk at `offset`, and advances `offset`.
    #[inline(always)]
    fn transfer(&self, responder: &Responder<'_>, offset: &mut u32) -> Result<Step, DeliveryError> {
        let Self {
            qp,
            wr,
            attributes,
            len: total,
            ..
        } = *self;
        let operation = wr.request.operation;
        let (ours, theirs) = (attributes.path_mtu, responder.context().mtu());
        if ours != theirs && total > ours.min(theirs).bytes() {
            return Err(responder.fail(CompletionError::Mtu {
                requester: ours,
                responder: theirs,
                read: operation.scatters(),
            }));
        }
        if operation.scatters() {
            responder.check_depth(wr.reads_in_flight)?;
        }
        let (at, len) = (*offset, CHUNK.min(total - *offset));
        let segment = Segment {
            offset: at,
            is_last: at + len == total,
        };
        let info = wr.message_info(attributes.address.service_level);
        match operation {
            Operation::Send(_) => {
                wr.gather(qp, at, len, |bytes| responder.send(segment, bytes, &info))
            }
            Operation::Write { to, .. } => wr.gather(qp, at, len, |bytes| {
                responder.write(to, total, segment, bytes, &info)
            }),
            Operation::Read { from } => {
                self.take_response(at, len, |buffer| responder.read(from, total, at, buffer))
            }
            Operation::Atomic { at: word, atomic } => self.take_response(at, len, |buffer| {
                let old = responder.atomic(word, atomic)?.to_ne_bytes();
                buffer.copy_from(Span::from(&old[..buffer.len()]));
                Ok(())
            }),
            Operation::AtomicWrite { to, bytes } => responder.atomic_write(to, bytes),
            Operation::Flush { at, len, placement } => responder.flush(at, len, placement),
            Operation::Bind(_) | Operation::LocalInvalidate(_) => {
                unreachable!("these never leave the requester")
            }
        }?;
        *offset += len;
        if !segment.is_last {
            return Ok(Step::Partway);
        }
        responder.set_psn(attributes.sq_psn.after(ours.packets(total)));
        Ok(Step::Done)
    }
}
