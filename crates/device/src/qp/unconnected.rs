//! One attempt at a datagram.

use std::collections::HashMap;
use std::sync::Arc;

use arrayvec::ArrayVec;
use softverbs_model::grh::{self, Grh};
use softverbs_model::{
    AddressVector, DeliveryError, Destination, DropReason, Gid, ImmOrInv, MAX_SGE, Qpn, QpnBlock,
    UdDestination,
};
use softverbs_os::log;
use softverbs_os::span::{GatherList, Span};

use super::Qp;
use super::retry::Attempts;
use super::send_queue::SendQueue;
use super::work::Work;
use crate::link::datagram::{Packet, Recipient};
use crate::link::shm::{Fabric, Message, Peer, Presence};
use crate::queues::responder::Envelope;

/// The processes that a UD QP has sent to, so that it need not take the fabric's lock.
#[derive(Debug, Default)]
pub(super) struct Routes {
    pub last: Option<Arc<Peer>>,
    others: HashMap<QpnBlock, Arc<Peer>>,
    /// Who has had the oldest request already, if that is a multicast that had to wait halfway.
    served: (Vec<Qpn>, Vec<QpnBlock>),
}

impl Routes {
    #[inline]
    fn knows(&self, block: QpnBlock) -> bool {
        self.last.as_ref().is_some_and(|last| last.block() == block)
            || self.others.contains_key(&block)
    }

    #[inline]
    fn peer(&mut self, fabric: &Fabric, block: QpnBlock) -> &Arc<Peer> {
        if let Some(last) = self
            .last
            .take_if(|last| last.block() != block || last.is_gone())
        {
            self.others.insert(last.block(), last);
        }
        self.last.get_or_insert_with(|| {
            self.others
                .remove(&block)
                .filter(|peer| !peer.is_gone())
                .unwrap_or_else(|| {
                    self.others.retain(|_, peer| !peer.is_gone());
                    fabric.peer(block)
                })
        })
    }
}

impl Qp {
    #[inline(never)]
    pub(super) fn attempt_datagram(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Result<(), DeliveryError> {
        let Destination::Datagram(to) = work.request.destination else {
            unreachable!("the post checked it")
        };
        let envelope = Envelope {
            source: self.qpn,
            has_grh: to.address.global.is_some(),
            ..work.envelope(to.address.service_level)
        };
        let header = self.grh(&to.address, len, envelope.imm_or_inv != ImmOrInv::None);
        let header = self.device.shake_grh(header);
        self.gather(work, 0, len, |payload| {
            let mut spans = ArrayVec::<_, { MAX_SGE + 1 }>::new();
            spans.push(Span::from(&header[..]));
            spans.extend(payload.spans());
            let packet = Packet {
                qkey: to.qkey(sends.attributes.qkey),
                envelope,
                bytes: GatherList::new(&spans),
            };
            let (device, takes_wire) = (&self.device, self.takes_wire(&sends.routes, &to));
            if takes_wire && !device.has_room_for_datagram(self.qpn, &to.address, len) {
                return Err(DeliveryError::Busy);
            }
            match to.group() {
                // Members on this host are served through shared memory, and others on the wire.
                Some(group) if !device.is_wire_only() => {
                    self.multicast(&mut sends.routes, &packet, group)?
                }
                None if !takes_wire => {
                    device.adapter.check_local(&to.address)?;
                    return self.unicast(sends, &packet, to.qpn);
                }
                _ => {}
            }
            if takes_wire {
                self.send_on_wire(sends, work, &to, payload)?;
            }
            Ok(())
        })
    }

    #[inline]
    pub(super) fn takes_wire(&self, routes: &Routes, to: &UdDestination) -> bool {
        let (device, block) = (&self.device, to.qpn.block());
        match to.group() {
            Some(_) => device.multicasts_on_wire(),
            None if device.adapter.check_local(&to.address).is_err() => device.has_wire(),
            None => !routes.knows(block) && device.needs_wire_to(block),
        }
    }

    fn send_on_wire(
        &self,
        sends: &SendQueue,
        work: &Work<'_>,
        to: &UdDestination,
        payload: GatherList<'_>,
    ) -> Result<(), DropReason> {
        let request = self.describe(work, &sends.attributes);
        let mut packets = request.pieces(
            self.device.adapter.port.mtu.bytes(),
            sends.attributes.sq_psn,
        );
        packets.try_for_each(|packet| {
            self.device
                .send_datagram(&to.address, &packet.header, payload)
        })
    }

    fn grh(&self, address: &AddressVector, len: u32, has_immediate: bool) -> [u8; grh::LEN] {
        let port = &self.device.adapter.port;
        address.global.map_or([0; grh::LEN], |route| {
            let grh = Grh {
                source: port.gid(route.source_index.into()).unwrap_or_default(),
                destination: route.destination,
                traffic_class: route.traffic_class,
                flow_label: route.flow_label,
                hop_limit: route.hop_limit,
            };
            grh.encode(port.framing(route.source_index.into()), len, has_immediate)
        })
    }

    #[inline]
    fn unicast(
        &self,
        sends: &mut SendQueue,
        packet: &Packet<'_>,
        qpn: Qpn,
    ) -> Result<(), DeliveryError> {
        let (peer, head) = (
            sends.routes.peer(&self.device.fabric, qpn.block()),
            &mut sends.head,
        );
        let silence = Err(DropReason::Silent(qpn).into());
        let carry = |head: &mut Attempts| {
            peer.send(Message::Datagram(packet.carried(Recipient::Qp(qpn))));
            head.is_carried = true;
            if head.is_overdue { Ok(()) } else { silence }
        };
        match peer.presence(&self.device.identity) {
            // It completes once it has been delivered, unless its receiver seems to be stopped.
            _ if head.is_carried && peer.has_datagrams() && !head.is_overdue => silence,
            _ if head.is_carried => Ok(()),
            Presence::Here(host) if !peer.has_datagrams() => {
                match packet.deliver_or_decline(host, qpn) {
                    Some(Err(DeliveryError::Busy)) if head.is_held_up() => carry(head),
                    Some(outcome) => outcome,
                    None => carry(head),
                }
            }
            Presence::Unshared if peer.is_congested() => Err(DeliveryError::Busy),
            Presence::Unshared => {
                peer.send(Message::Datagram(packet.carried(Recipient::Qp(qpn))));
                Ok(())
            }
            Presence::Here(_) | Presence::Awaited if head.is_overdue => carry(head),
            Presence::Here(_) | Presence::Awaited => silence,
            gone @ Presence::Gone(_) => {
                let refusal = gone.host_of(qpn).map(drop);
                sends.routes.last = None;
                Ok(refusal?)
            }
        }
    }

    /// A member that is not ready loses its copy. One that is busy is waited for.
    fn multicast(
        &self,
        routes: &mut Routes,
        packet: &Packet<'_>,
        group: Gid,
    ) -> Result<(), DeliveryError> {
        let device = &self.device;
        if let Err(error) = device.meet_multicast_users() {
            device.log().warn(log::kind(error.dedup_key()), error);
        }
        let (qps, processes) = &mut routes.served;
        let mut outcome = Ok(());
        for peer in device.fabric.peers() {
            let is_served = match peer.presence(&device.identity) {
                _ if processes.contains(&peer.block()) => true,
                Presence::Here(host) if !peer.has_datagrams() => {
                    for qpn in host.header().groups.members(group) {
                        if qps.contains(&qpn) || qpn == self.qpn && self.blocks_own_multicast {
                            continue;
                        }
                        match packet.deliver_or_decline(host, qpn) {
                            Some(Err(DeliveryError::Busy)) => outcome = Err(DeliveryError::Busy),
                            Some(_) => qps.push(qpn),
                            None => {
                                peer.send(Message::Datagram(packet.carried(Recipient::Qp(qpn))));
                                qps.push(qpn);
                            }
                        }
                    }
                    true
                }
                Presence::Here(_) | Presence::Awaited => false,
                Presence::Unshared if peer.is_congested() => {
                    outcome = Err(DeliveryError::Busy);
                    true
                }
                Presence::Unshared => !device.uses_multicast(peer.block()),
                Presence::Gone(_) => true,
            };
            // The socket takes it to all of a process's members, so none may have had it.
            if !is_served && !qps.iter().any(|qpn| qpn.block() == peer.block()) {
                peer.send(Message::Datagram(packet.carried(Recipient::Group(group))));
                processes.push(peer.block());
            } else if !is_served {
                outcome = Err(DeliveryError::Busy);
            }
        }
        if outcome.is_ok() {
            qps.clear();
            processes.clear();
        }
        outcome
    }
}
