//! One attempt at a request of an RC, UC or XRC QP whose peer is on this host.
//!
//! The posting thread is the adapter: it locks the peer's QP, makes the checks that the transport
//! would make on the packets, and runs the responder.

use std::sync::Arc;

use softverbs_model::{
    CompletionError, DeliveryError, Destination, DropReason, Operation, QpAttributes, QpType, Qpn,
};
use softverbs_os::arena::Arena;
use softverbs_os::span::{ScatterList, Span};

use super::Qp;
use super::send_queue::{SendQueue, Step};
use super::work::Work;
use crate::arena::ProcessView;
use crate::fault::Subject;
use crate::link::shm::{Peer, Presence};
use crate::memory::access::CHUNK;
use crate::queues::responder::{Responder, Segment};
use crate::runtime::engine::Task;
use crate::xrc;

/// Where a connected QP's requests go.
#[derive(Debug, Default)]
pub(super) struct Route {
    /// The process of the peer's QP, or for XRC that of the last SRQ. It is called again if this is
    /// empty.
    pub peer: Option<Arc<Peer>>,
    /// Why the QP's address leads nowhere.
    astray: Option<DropReason>,
    /// The XRC domain of the target QP, which that QP's owner sends when it moves it to RTR.
    domain: Option<Arc<Arena>>,
}

impl Route {
    /// The target QP need not be reset along with this one, so its domain may not come again.
    pub fn after_reset(self) -> Self {
        Self {
            domain: self.domain,
            ..Self::default()
        }
    }
}

impl Qp {
    /// Chooses the route, and gives the peer a way to our memory, so that it can reach us while we are stopped.
    pub(super) fn connect(&self, sends: &mut SendQueue) {
        let (address, peer) = (sends.attributes.address, sends.attributes.dest_qpn);
        let link = match self.device.choose_link(&address, peer) {
            Ok(None) => (self.device).choose_local_link(self.qpn, self.qp_type, &sends.attributes),
            other => other,
        };
        (sends.wired, sends.route.astray) = (None, link.as_ref().err().copied());
        match link {
            Ok(Some(path)) => self.attach_to_wire(sends, path),
            Ok(None) if self.qp_type != QpType::XrcSend => {
                sends
                    .route
                    .peer
                    .insert(self.device.fabric.peer(peer.block()))
                    .grant();
            }
            Ok(None) | Err(_) => {}
        }
        let subject = Subject::toward(self.qpn, &address, peer);
        (self.device.adapter).note_peer(subject, sends.wired.is_some());
    }

    /// Moves a connected QP to packets, if its peer turns out to share no memory with us.
    pub(crate) fn choose_link_again(&self) {
        let sends = &mut *self.sends.lock();
        if self.qp_type != QpType::Ud && self.slot().state().responds() && sends.wired.is_none() {
            self.connect(sends);
            self.publish_route(sends);
            self.advance(sends);
        }
    }

    pub(crate) fn set_domain(&self, arena: Arc<Arena>) {
        self.sends.lock().route.domain = Some(arena);
        self.run();
    }

    #[inline(always)]
    pub(super) fn attempt_connected(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Result<Step, DeliveryError> {
        let SendQueue {
            attributes,
            route,
            head,
            ..
        } = sends;
        if work.request.operation.scatters() && attributes.max_rd_atomic == 0 {
            return Err(CompletionError::NoInitiatorDepth.into());
        }
        if len > CHUNK && head.offset == 0 {
            self.check_list(work)?;
        }
        let outcome = match (&route.astray, &work.request.destination) {
            (Some(absence), _) => Err((*absence).into()),
            (None, Destination::Srq(srq)) => self.attempt_xrc(route, attributes, work, len, *srq),
            (None, _) => self.attempt_pair(route, attributes, work, len, &mut head.offset),
        };
        if let Err(DeliveryError::Dropped(_)) = outcome {
            route.peer.take_if(|peer| peer.is_gone());
            sends.fast_path = None;
            self.check_list(work)?;
        }
        outcome
    }

    #[inline(always)]
    fn attempt_pair(
        &self,
        route: &mut Route,
        attributes: &QpAttributes,
        work: &Work<'_>,
        len: u32,
        offset: &mut u32,
    ) -> Result<Step, DeliveryError> {
        let qpn = attributes.dest_qpn;
        let peer = route
            .peer
            .get_or_insert_with(|| self.device.fabric.peer(qpn.block()));
        let host = peer.presence(&self.device.identity).host_of(qpn)?;
        let responder = Responder::enter(host, qpn, self.qp_type)?;
        self.check_connection(&responder, attributes)?;
        if peer.may_withhold() && responder.slot().dest_qpn() == self.qpn {
            return Err(DeliveryError::Busy);
        }
        self.transfer(&responder, attributes, work, len, offset)
    }

    /// An SRQ has one record for all its senders, so a message goes whole while both locks are held.
    #[inline(never)]
    fn attempt_xrc(
        &self,
        route: &mut Route,
        attributes: &QpAttributes,
        work: &Work<'_>,
        len: u32,
        srq: Qpn,
    ) -> Result<Step, DeliveryError> {
        let (device, qpn) = (&self.device, attributes.dest_qpn);
        let Some(domain) = route
            .domain
            .as_deref()
            .filter(|domain| xrc::has_target(domain, qpn))
        else {
            route.peer = None;
            return Err(DropReason::Silent(qpn).into());
        };
        route.peer.take_if(|peer| peer.block() != srq.block());
        let owner: Option<ProcessView<'_>> = match route
            .peer
            .get_or_insert_with(|| device.fabric.peer(srq.block()))
            .presence(&device.identity)
        {
            Presence::Here(host) => Some(host),
            // It need never have met us, and may be stopped. An adapter would not give up on it.
            Presence::Awaited => return Err(DeliveryError::Busy),
            Presence::Unshared => {
                return Err(DropReason::UnusablePeer(srq, xrc::SRQ_UNSHARED).into());
            }
            Presence::Gone(_) if xrc::is_open(device, domain, qpn) => None,
            Presence::Gone(_) => return Err(DropReason::NoProcess(qpn).into()),
        };
        let outcome = Responder::enter(xrc::host(device, domain), qpn, QpType::XrcReceive)
            .and_then(|mut responder| {
                self.check_connection(&responder, attributes)?;
                responder.select_srq(owner, srq)?;
                let mut offset = 0;
                while self.transfer(&responder, attributes, work, len, &mut offset)?
                    == Step::Partway
                {}
                Ok(Step::Done)
            });
        xrc::spread_news(device, domain, qpn);
        outcome
    }

    /// On a network, a reliable request with either of these wrong never sees its acknowledgement.
    #[inline(always)]
    fn check_connection(
        &self,
        responder: &Responder<'_>,
        attributes: &QpAttributes,
    ) -> Result<(), DropReason> {
        let slot = responder.slot();
        if self.qp_type.is_reliable() {
            if slot.dest_qpn() != self.qpn {
                return Err(DropReason::ConnectedElsewhere(slot.qpn(), slot.dest_qpn()));
            }
            if slot.psn() != attributes.sq_psn {
                return Err(DropReason::Psn {
                    sent: attributes.sq_psn,
                    expected: slot.psn(),
                });
            }
        }
        responder.heard();
        Ok(())
    }

    /// As [`Qp::scatter`]. An adapter finds a bad lkey only when the response arrives, so the responder
    /// runs even then, with an empty buffer, and its own refusal comes first.
    fn take_response(
        &self,
        work: &Work<'_>,
        offset: u32,
        len: u32,
        respond: impl Fn(ScatterList<'_>) -> Result<(), DeliveryError>,
    ) -> Result<(), DeliveryError> {
        let mut has_responded = false;
        let outcome = self.scatter(work, offset, len, |buffer| {
            has_responded = true;
            respond(buffer)
        });
        if !has_responded && matches!(outcome, Err(DeliveryError::Failed(_))) {
            respond(ScatterList::new(&[]))?;
        }
        outcome
    }

    /// Moves the chunk at `offset`, and advances that.
    #[inline(always)]
    fn transfer(
        &self,
        responder: &Responder<'_>,
        attributes: &QpAttributes,
        work: &Work<'_>,
        total: u32,
        offset: &mut u32,
    ) -> Result<Step, DeliveryError> {
        let operation = work.request.operation;
        let (ours, theirs) = (attributes.path_mtu, responder.slot().mtu());
        if ours != theirs && total > ours.min(theirs).bytes() {
            return Err(responder.fail(CompletionError::Mtu {
                requester: ours,
                responder: theirs,
                read: operation.scatters(),
            }));
        }
        if operation.scatters() {
            responder.check_depth(work.outstanding)?;
        }
        let (at, len) = (*offset, CHUNK.min(total - *offset));
        let segment = Segment {
            offset: at,
            is_last: at + len == total,
        };
        let envelope = work.envelope(attributes.address.service_level);
        match operation {
            Operation::Send(_) => self.gather(work, at, len, |bytes| {
                responder.send(segment, bytes, &envelope)
            }),
            Operation::Write { to, .. } => self.gather(work, at, len, |bytes| {
                responder.write(to, total, segment, bytes, &envelope)
            }),
            Operation::Read { from } => self.take_response(work, at, len, |buffer| {
                responder.read(from, total, at, buffer)
            }),
            Operation::Atomic { at: word, atomic } => self.take_response(work, at, len, |buffer| {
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
        let packets = ours.packets(total);
        responder.set_psn(attributes.sq_psn.after(packets));
        responder.count(total, packets);
        Ok(Step::Done)
    }
}
