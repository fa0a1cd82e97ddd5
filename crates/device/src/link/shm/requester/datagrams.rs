//! One attempt at a datagram. It goes through its receiver's arena, on that process's socket, or on the
//! wire, as its destination requires.

use std::collections::HashMap;
use std::sync::Arc;

use arrayvec::ArrayVec;
use softverbs_model::grh::{self, Grh};
use softverbs_model::{
    AddressVector, DeliveryError, Destination, DropReason, Gid, ImmOrInv, MAX_SGE, MessageInfo,
    Port, Qpn, QpnBlock, UdDestination,
};
use softverbs_os::log;
use softverbs_os::span::{GatherList, Span};

use super::Attempt;
use super::retry::HeadProgress;
use crate::link::Links;
use crate::link::datagram::{Datagram, Recipient};
use crate::link::shm::{Fabric, Message, Peer, PeerState};
use crate::link::udp::requester::transport_wqe;

/// The processes that a UD QP has sent to. Finding one here needs no lock of the fabric.
#[derive(Debug, Default)]
pub(super) struct DatagramRoutes {
    pub last: Option<Arc<Peer>>,
    others: HashMap<QpnBlock, Arc<Peer>>,
    /// The QPs and the processes that have had the oldest request, if it is a multicast that had to wait
    /// halfway.
    served: (Vec<Qpn>, Vec<QpnBlock>),
}

impl DatagramRoutes {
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
            let known = self.others.remove(&block).filter(|peer| !peer.is_gone());
            known.unwrap_or_else(|| {
                self.others.retain(|_, peer| !peer.is_gone());
                fabric.peer(block)
            })
        })
    }

    #[inline]
    pub fn takes_wire(&self, links: &Links, to: &UdDestination) -> bool {
        let block = to.qpn.block();
        match to.group() {
            Some(_) => links.multicasts_on_wire(),
            None if links.device.adapter.check_local(&to.address).is_err() => links.has_wire(),
            None => !self.knows(block) && links.needs_wire_to(block),
        }
    }

    #[inline(never)]
    pub fn send(
        &mut self,
        attempt: &Attempt<'_>,
        head: &mut HeadProgress,
    ) -> Result<(), DeliveryError> {
        let Attempt {
            links,
            qp,
            wr,
            attributes,
            len,
            ..
        } = *attempt;
        let Destination::Datagram(to) = wr.request.destination else {
            unreachable!("the post checked it")
        };
        let adapter = &qp.device.adapter;
        let info = MessageInfo {
            source: qp.qpn,
            has_grh: to.address.global.is_some(),
            ..wr.message_info(to.address.service_level)
        };
        let grh = adapter.shake_grh(encode_grh(
            &adapter.port,
            &to.address,
            len,
            info.imm_or_inv != ImmOrInv::None,
        ));
        wr.gather(qp, 0, len, |payload| {
            let mut spans = ArrayVec::<_, { MAX_SGE + 1 }>::new();
            spans.push(Span::from(&grh[..]));
            spans.extend(payload.spans());
            let packet = Datagram {
                qkey: to.qkey(attributes.qkey),
                info,
                bytes: GatherList::new(&spans),
            };
            let takes_wire = self.takes_wire(links, &to);
            if takes_wire && !links.has_room_for_datagram(qp.qpn, &to.address, len) {
                return Err(DeliveryError::Busy);
            }
            match to.group() {
                // Members on this host are served through shared memory, and the others on the wire.
                Some(group) if !links.is_wire_only() => self.multicast(attempt, &packet, group)?,
                None if !takes_wire => {
                    adapter.check_local(&to.address)?;
                    return self.unicast(links, head, &packet, to.qpn);
                }
                _ => {}
            }
            if takes_wire {
                let wqe = transport_wqe(qp, wr, attributes);
                for piece in wqe.pieces(adapter.port.mtu.bytes(), attributes.sq_psn) {
                    links.send_datagram(&to.address, &piece.header, payload)?;
                }
            }
            Ok(())
        })
    }

    #[inline]
    fn unicast(
        &mut self,
        links: &Links,
        head: &mut HeadProgress,
        packet: &Datagram<'_>,
        qpn: Qpn,
    ) -> Result<(), DeliveryError> {
        let peer = self.peer(&links.fabric, qpn.block());
        let no_answer = Err(DropReason::Silent(qpn).into());
        let send_on_socket = |head: &mut HeadProgress| {
            peer.send(Message::Datagram(packet.carried(Recipient::Qp(qpn))));
            head.is_on_socket = true;
            if head.is_overdue { Ok(()) } else { no_answer }
        };
        match peer.state_for(&links.device.identity) {
            // A datagram on the socket completes once it has been taken, unless its receiver seems stopped.
            _ if head.is_on_socket && peer.has_datagrams() && !head.is_overdue => no_answer,
            _ if head.is_on_socket => Ok(()),
            PeerState::Here(view) if !peer.has_datagrams() => {
                match packet.deliver_or_decline(view, qpn) {
                    Some(Err(DeliveryError::Busy)) if head.is_held_up() => send_on_socket(head),
                    Some(outcome) => outcome,
                    None => send_on_socket(head),
                }
            }
            PeerState::Unshared if peer.is_congested() => Err(DeliveryError::Busy),
            PeerState::Unshared => {
                peer.send(Message::Datagram(packet.carried(Recipient::Qp(qpn))));
                Ok(())
            }
            PeerState::Here(_) | PeerState::Awaited if head.is_overdue => send_on_socket(head),
            PeerState::Here(_) | PeerState::Awaited => no_answer,
            gone @ PeerState::Gone(_) => {
                let refusal = gone.view_of(qpn).map(drop);
                self.last = None;
                Ok(refusal?)
            }
        }
    }

    /// Delivers a copy to each member of `group` on this host. A member that is not ready loses its copy,
    /// and one whose lock is taken is waited for.
    fn multicast(
        &mut self,
        attempt: &Attempt<'_>,
        packet: &Datagram<'_>,
        group: Gid,
    ) -> Result<(), DeliveryError> {
        let (links, qp) = (attempt.links, attempt.qp);
        if let Err(error) = links.meet_multicast_users() {
            qp.device.log().warn(log::kind(error.dedup_key()), error);
        }
        let (qps, processes) = &mut self.served;
        let mut outcome = Ok(());
        for peer in links.fabric.peers() {
            let is_served = match peer.state_for(&qp.device.identity) {
                _ if processes.contains(&peer.block()) => true,
                PeerState::Here(view) if !peer.has_datagrams() => {
                    for qpn in view.header().groups.members(group) {
                        if qps.contains(&qpn) || qpn == qp.qpn && qp.blocks_own_multicast {
                            continue;
                        }
                        match packet.deliver_or_decline(view, qpn) {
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
                PeerState::Here(_) | PeerState::Awaited => false,
                PeerState::Unshared if peer.is_congested() => {
                    outcome = Err(DeliveryError::Busy);
                    true
                }
                PeerState::Unshared => !links.uses_multicast(peer.block()),
                PeerState::Gone(_) => true,
            };
            // A datagram on the socket goes to all of a process's members, so none of them may have had it.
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

/// The first 40 bytes of the receive buffer. They are zero if the address has no global route.
fn encode_grh(
    port: &Port,
    address: &AddressVector,
    len: u32,
    has_immediate: bool,
) -> [u8; grh::LEN] {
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
