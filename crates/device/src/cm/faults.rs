//! What injected faults do to ids.

use std::time::Instant;

use super::events::Event;
use super::id::{IdStage, IdState};
use super::{Manager, State};
use crate::fault::Subject;
use softverbs_model::QpType;
use softverbs_model::injection::FaultEffect;
use softverbs_roce::cm::{self, RejectReason, SidrRep};

impl Manager {
    /// The event with which a fault ends a request for a connection, before that has left.
    pub(super) fn injected_refusal(&self, subject: &Subject, qp_type: QpType) -> Option<Event> {
        Some(
            match self.links.device.faults.choose_connection_fault(subject)? {
                FaultEffect::Reject(_) if qp_type == QpType::Ud => {
                    let reply = SidrRep::rejection();
                    Event::NotFound(reply.status, reply.private.0.into())
                }
                FaultEffect::Reject(reason) => Event::Rejected(RejectReason(reason), vec![0; 148]),
                _ => Event::TimedOut,
            },
        )
    }

    /// Breaks the connections that a fault is due for. Each end is told as if by the other.
    pub(super) fn break_connections(&self, state: &mut State, now: Instant) {
        let (State { ids, machine, .. }, mut broken) = (&mut *state, Vec::new());
        let connections = || {
            ids.values().filter_map(|entry| match entry.stage {
                IdStage::Connection(id, _) => Some((entry.subject(), id)),
                _ => None,
            })
        };
        self.links
            .device
            .faults
            .break_connections(connections, |id| {
                let was_established = machine.disconnect(now, id).is_ok();
                broken.extend(was_established.then_some(id));
                was_established
            });
        for id in broken {
            self.report(state, id, cm::CmProtocolEvent::Disconnected);
            self.drain(state, now);
        }
    }
}

impl IdState {
    /// The QP and the peer by which a fault selects this id.
    pub(super) fn subject(&self) -> Subject {
        let route = self.ends.route;
        Subject {
            qp: self.qpn,
            peer: route.map(|route| route.destination.destination),
            peer_qp: None,
        }
    }
}
