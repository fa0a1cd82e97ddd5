//! Writing down what `softverbs ps` shows of a QP. No request that goes through at once comes here.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use softverbs_model::{DeliveryError, SendRequest};
use softverbs_roce::transport::Requester;

use super::Qp;
use super::send_queue::SendQueue;
use crate::arena::facts::{Facts, Obstacle, Way};

impl Qp {
    #[inline]
    pub(super) fn facts(&self) -> &Facts {
        &self.slot().facts
    }

    /// Replaces what the slot's last QP left.
    pub(super) fn publish_creation(&self) {
        let facts = self.facts();
        facts.send_capacity.store(self.capacities.sends, Relaxed);
        facts.send_cq.store(self.send_cq.line(), Relaxed);
        facts.retired.store(self.sends_retired.line(), Relaxed);
        for (before, now) in facts.traffic_before.iter().zip(self.slot().traffic()) {
            before.store(now, Relaxed);
        }
        facts.retransmissions.store(0, Relaxed);
        facts.error.text.clear();
        self.empty_send_queue();
    }

    /// Gives every slot back. The QP is new, or its completions have been discarded.
    pub(super) fn empty_send_queue(&self) {
        let (sent, facts) = (&self.slot().sent, self.facts());
        for count in [&sent.posted, &sent.ended, &sent.reported] {
            count.set(self.sends_retired.load(Acquire));
        }
        facts.wait.clear();
        facts.way.store(Way::None as u8, Relaxed);
    }

    pub(super) fn publish_route(&self, sends: &SendQueue) {
        let (facts, address) = (self.facts(), &sends.attributes.address);
        let is_local = self.device.adapter.check_local(address).is_ok();
        let peer = sends.attributes.dest_qpn;
        let way = match (sends.wired.is_some(), is_local) {
            (false, false) => Way::None,
            (false, true) => Way::SharedMemory,
            (true, true) if self.device.needs_wire_to(peer.block()) => Way::Loopback,
            (true, true) => Way::LocalSocket,
            (true, false) => Way::Wire,
        };
        let gid = address.global.unwrap_or_default().destination;
        for (word, half) in facts.peer_gid.iter().zip(gid.0.as_chunks().0) {
            word.store(u64::from_ne_bytes(*half), Relaxed);
        }
        facts.way.store(way as u8, Relaxed);
    }

    /// Says why the oldest request will be tried again.
    pub(super) fn publish_refusal(
        &self,
        sends: &SendQueue,
        oldest: &SendRequest,
        why: DeliveryError,
    ) {
        let obstacle = match why {
            DeliveryError::NoReceive(_) => Obstacle::NoReceive,
            DeliveryError::Dropped(absence) => {
                self.facts().wait.absence.set(absence);
                Obstacle::Absence
            }
            DeliveryError::Busy | DeliveryError::Failed(_) => Obstacle::Lock,
        };
        self.publish_obstacle(sends, oldest, obstacle);
    }

    /// The same for a QP on the wire, which has been told to wait or has sent packets again. Says
    /// whether it is still held up.
    #[cold]
    pub(super) fn publish_setback(
        &self,
        sends: &SendQueue,
        requester: &Requester,
        retransmitted: u64,
    ) -> bool {
        (self.facts().retransmissions).fetch_add(retransmitted, Relaxed);
        let obstacle = match requester.is_starved() {
            true => Obstacle::NoReceive,
            false => Obstacle::Unacknowledged,
        };
        let oldest = sends.waiting.front().filter(|_| !requester.is_unhindered());
        match oldest {
            Some(oldest) => self.publish_obstacle(sends, &oldest.request, obstacle),
            None => self.facts().wait.clear(),
        }
        oldest.is_some()
    }

    fn publish_obstacle(&self, sends: &SendQueue, oldest: &SendRequest, obstacle: Obstacle) {
        let wait = &self.facts().wait;
        wait.id.store(oldest.id, Relaxed);
        wait.opcode.store(oldest.operation.opcode() as u8, Relaxed);
        wait.psn.store(sends.attributes.sq_psn.get(), Relaxed);
        wait.set(self.slot().sent.ended.get(), obstacle);
    }
}
