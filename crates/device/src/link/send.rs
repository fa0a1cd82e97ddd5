//! The one link of a send queue, and how it is chosen.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::{QpState, QpType};

use super::{Links, shm, udp};
use crate::arena::diagnostics::Way;
use crate::fault::Subject;
use crate::queues::qp_core::QpCore;
use crate::queues::send::SendQueue;
use crate::queues::send::intake::Intake;
use crate::queues::send::wqe::SendWr;

/// The requester that executes a send queue's WQEs.
#[derive(Debug)]
pub enum Link {
    /// The posting thread runs the peer's responder. A QP starts with this link, and a UD QP keeps it,
    /// since each of its datagrams has its own destination.
    Shm(shm::requester::Requester),
    /// Requests leave as RoCEv2 packets.
    Udp(udp::requester::Requester),
}

impl Link {
    pub fn new(links: &Arc<Links>, qp_type: QpType) -> Self {
        Self::Shm(shm::requester::Requester::new(links, qp_type))
    }

    /// Chooses the link for the peer that the QP's attributes name.
    pub fn connect(&mut self, links: &Arc<Links>, qp: &QpCore, sends: &SendQueue) {
        let (address, peer) = (&sends.attributes.address, sends.attributes.dest_qpn);
        let path = match links.choose_link(address, peer) {
            Ok(None) => links.choose_local_link(qp.qpn, qp.qp_type, &sends.attributes),
            other => other,
        };
        // A QP has one entry in the wire's table, so the old one must go before a new one is made.
        if self.is_udp() {
            *self = Self::new(links, qp.qp_type);
        }
        if let Self::Shm(requester) = self {
            match path {
                Ok(Some(path)) => {
                    requester.close_inbound(qp);
                    *self = Self::Udp(udp::requester::Requester::new(links, qp, sends, path));
                }
                Ok(None) => requester.connect(qp, Ok(peer)),
                Err(reason) => requester.connect(qp, Err(reason)),
            }
        }
        (qp.device.faults).note_peer(Subject::toward(qp.qpn, address, peer), self.is_udp());
        self.publish_route(links, qp, sends);
    }

    /// Tells `softverbs ps` how the QP reaches its peer.
    fn publish_route(&self, links: &Links, qp: &QpCore, sends: &SendQueue) {
        let (diagnostics, attributes) = (qp.diagnostics(), &sends.attributes);
        let is_local = qp.device.adapter.check_local(&attributes.address).is_ok();
        let way = match (self, is_local) {
            (Self::Shm(_), false) => Way::None,
            (Self::Shm(_), true) => Way::SharedMemory,
            (Self::Udp(_), true) if links.needs_wire_to(attributes.dest_qpn.block()) => {
                Way::Loopback
            }
            (Self::Udp(_), true) => Way::LocalSocket,
            (Self::Udp(_), false) => Way::Wire,
        };
        let gid = attributes.address.global.unwrap_or_default().destination;
        for (word, half) in diagnostics.peer_gid.iter().zip(gid.0.as_chunks().0) {
            word.store(u64::from_ne_bytes(*half), Relaxed);
        }
        diagnostics.way.store(way as u8, Relaxed);
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        matches!(self, Self::Udp(_))
    }

    #[inline(always)]
    pub fn as_shm(&mut self) -> Option<&mut shm::requester::Requester> {
        match self {
            Self::Shm(requester) => Some(requester),
            Self::Udp(_) => None,
        }
    }

    /// Forgets what was derived from the QP's attributes, which `ibv_modify_qp` changes in the state `from`.
    pub fn attributes_changed(&mut self, from: QpState) {
        match self {
            Self::Shm(requester) => requester.close_fast_path(),
            Self::Udp(requester) if matches!(from, QpState::Sqd | QpState::Sqe) => {
                requester.restart()
            }
            Self::Udp(_) => {}
        }
    }

    /// Takes a request that has passed the checks of its post, and executes it at once if it can, with
    /// up to `budget` bytes. Returns whether [`Link::advance`] must follow.
    #[inline]
    pub fn post(
        &mut self,
        qp: &QpCore,
        sends: &mut SendQueue,
        wr: &SendWr<'_>,
        budget: &mut i64,
    ) -> bool {
        let is_direct = Intake::is_bypassed(qp) && qp.qp_context().state() == QpState::Rts;
        match self {
            Self::Shm(requester) if is_direct => return requester.post(qp, sends, wr, budget),
            Self::Shm(requester) => sends.enqueue(qp, wr, || requester.leaves_as_packets(wr)),
            // The packets of a list of requests leave together, when the post ends.
            Self::Udp(_) => sends.enqueue(qp, wr, || true),
        }
        !is_direct
    }

    /// Does all that the QP's state calls for and that can be done now: executes WQEs, raises events and
    /// flushes. The engine is scheduled for the rest.
    pub fn advance(&mut self, qp: &QpCore, sends: &mut SendQueue) {
        if self
            .as_shm()
            .is_some_and(|requester| !requester.settle(qp, sends))
        {
            return;
        }
        sends.release_due(qp);
        match self {
            Self::Shm(requester) => requester.run(qp, sends),
            Self::Udp(requester) => requester.run(qp, sends, &[]),
        }
        sends.raise_events_and_flush(qp);
    }
}
