//! Datagrams on the wire: those of UD QPs, of multicast groups, and of the connection manager.

use std::convert::Infallible;
use std::time::Instant;

use softverbs_model::grh::Grh;
use softverbs_model::{
    AddressVector, DeliveryError, DropReason, Gid, ImmOrInv, LinkLayer, MessageInfo, Psn, Qpn,
};
use softverbs_os::pages::MappingProbe;
use softverbs_os::span::{GatherList, Span};
use softverbs_os::udp::Addressee;
use softverbs_roce::IpUdpHeader;
use softverbs_roce::cm::Mad;
use softverbs_roce::packet::{Packet, PacketHeader, PacketOp, TransportService};

use super::PacketSender;
use crate::arena::wire_counter::WireCounter;
use crate::link::{Links, datagram};

/// The QP and the Q_Key of management datagrams.
pub(super) const GENERAL_SERVICES: Qpn = Qpn::new(1);
const GENERAL_QKEY: u32 = 0x8001_0000;

fn mad_header() -> PacketHeader {
    let service = TransportService::Ud {
        qkey: GENERAL_QKEY,
        source: GENERAL_SERVICES,
    };
    let operation = PacketOp::Send {
        first: true,
        last: true,
        imm_or_inv: ImmOrInv::None,
    };
    PacketHeader::new(service, operation, GENERAL_SERVICES, Psn::default())
}

impl Links {
    /// Returns whether a datagram of `len` bytes may leave QP `from` now, and if so counts it.
    pub(crate) fn has_room_for_datagram(&self, from: Qpn, to: &AddressVector, len: u32) -> bool {
        // One that has no path is lost when it is sent.
        self.path_to(to).ok().is_none_or(|mut path| {
            path.qp = Some(from);
            path.admit(self, Instant::now(), len, false).is_ok()
        })
    }

    pub(crate) fn send_datagram(
        &self,
        address: &AddressVector,
        header: &PacketHeader,
        payload: GatherList<'_>,
    ) -> Result<(), DropReason> {
        let mut path =
            (self.path_to(address)?).towards(self, Addressee::block(header.destination.block()));
        if let TransportService::Ud { source, .. } = header.service {
            path.qp = Some(source);
        }
        let Ok(()) = PacketSender::new(self, &path).push(header, payload.len(), |place| {
            payload.copy_to(Span::from(place));
            Ok::<_, Infallible>(())
        });
        Ok(())
    }

    /// Sends a management datagram to QP 1 of `remote`. It may get lost.
    pub fn send_mad(&self, local: Gid, remote: Gid, mad: &Mad) {
        if self.has_wire()
            && let Ok(path) = self.path(local, remote)
        {
            let (header, payload) = (mad_header(), &mad.encode());
            let [addressee, _] = Addressee::of(&Packet { header, payload }.to_vec())
                .expect("a management datagram has all the fields");
            PacketSender::new(self, &path.towards(self, addressee)).push_bytes(&header, payload);
        }
    }

    pub fn is_capturing(&self) -> bool {
        self.wire.capture.is_some()
    }

    /// Records a management datagram that stays on this host, with its source and destination if those
    /// are known.
    pub fn capture_mad(&self, ends: Option<[Gid; 2]>, mad: &Mad) {
        if let Some(capture) = &self.wire.capture {
            let packet = Packet {
                header: mad_header(),
                payload: &mad.encode(),
            };
            let ends = ends.map(|ends| ends.map(|gid| self.socket_address(gid.ip())));
            let ip_udp = match ends {
                Some([source, destination]) => IpUdpHeader::new(source, destination),
                None => self.local_envelope(&AddressVector::default()),
            };
            capture.record_local(self, &ip_udp, packet);
        }
    }

    pub(super) fn take_datagram(
        &self,
        probe: &mut MappingProbe,
        envelope: &IpUdpHeader,
        packet: &Packet,
    ) {
        let (TransportService::Ud { qkey, source }, PacketOp::Send { imm_or_inv, .. }) =
            (packet.header.service, packet.header.operation)
        else {
            return self.reject(WireCounter::Malformed, envelope, "its opcode is reserved");
        };
        let (from, to) = (
            Gid::from(envelope.source.ip()),
            Gid::from(envelope.destination.ip()),
        );
        let qpn = packet.header.destination;
        if packet.payload.len() > self.device.adapter.port.mtu.bytes() as usize {
            return self.reject(
                WireCounter::Malformed,
                envelope,
                "it is longer than the port's MTU",
            );
        }
        if qpn == GENERAL_SERVICES && !to.is_multicast() {
            return match Mad::parse(packet.payload) {
                Ok(mad) if qkey == GENERAL_QKEY => self.take_mad(to, from, mad),
                Ok(_) => self.reject(WireCounter::WrongKey, envelope, "its Q_Key is not QP 1's"),
                Err(flaw) => self.reject(WireCounter::Malformed, envelope, flaw),
            };
        }
        let grh = Grh {
            source: from,
            destination: to,
            traffic_class: envelope.traffic_class,
            flow_label: envelope.flow_label,
            hop_limit: envelope.hop_limit,
        };
        let len = packet.payload.len() as u32;
        let grh = self.device.adapter.shake_grh(grh.encode(
            LinkLayer::Ethernet,
            len,
            imm_or_inv != ImmOrInv::None,
        ));
        let spans = [Span::from(&grh[..]), Span::from(packet.payload)];
        let datagram = datagram::Datagram {
            qkey,
            info: MessageInfo {
                imm_or_inv,
                is_solicited: packet.header.solicited,
                service_level: 0,
                source,
                has_grh: true,
            },
            bytes: GatherList::new(&spans),
        };
        if qpn == Qpn::MULTICAST && to.is_multicast() {
            self.deliver_to_group(probe, envelope, &datagram);
        } else if qpn.block() == self.device.block() && !to.is_multicast() {
            self.deliver(probe, envelope, &datagram, qpn);
        } else {
            self.reject(WireCounter::UnknownQp, envelope, DropReason::NoProcess(qpn));
        }
    }

    fn take_mad(&self, local: Gid, remote: Gid, mad: Mad) {
        if let Some(guid) = mad.probes_for() {
            return self.answer_probe(local, remote, &mad, guid);
        }
        match self.service.get().and_then(std::sync::Weak::upgrade) {
            Some(manager) => manager.receive_from_host(local, remote, mad),
            None => drop(
                mad.rejection()
                    .inspect(|refusal| self.send_mad(local, remote, refusal)),
            ),
        }
    }

    fn deliver_to_group(
        &self,
        probe: &mut MappingProbe,
        envelope: &IpUdpHeader,
        datagram: &datagram::Datagram<'_>,
    ) {
        let sender = datagram.info.source;
        let is_echo = self
            .device
            .adapter
            .port
            .interface
            .addresses
            .contains(&envelope.source.ip());
        // A sender on this host has served us through shared memory, if it could.
        if is_echo && !self.needs_wire_to(sender.block()) {
            return;
        }
        for qpn in self
            .device
            .view()
            .header()
            .groups
            .members(envelope.destination.ip().into())
        {
            let is_blocked = is_echo
                && qpn == sender
                && self.with_handler(|handler| handler.blocks_own_multicast(qpn));
            if !is_blocked {
                self.deliver(probe, envelope, datagram, qpn);
            }
        }
    }

    fn deliver(
        &self,
        probe: &mut MappingProbe,
        envelope: &IpUdpHeader,
        datagram: &datagram::Datagram<'_>,
        qpn: Qpn,
    ) {
        let reject =
            |wire_counter, why: &dyn std::fmt::Display| self.reject(wire_counter, envelope, why);
        let deliver = || datagram.deliver_unasked(self.device.view(), qpn, probe);
        match self.wire.busy_retry.with(qpn, deliver) {
            Ok(()) => {}
            Err(DeliveryError::Busy) => {
                reject(WireCounter::Busy, &format_args!("QP {qpn} is busy"))
            }
            Err(DeliveryError::NoReceive(_)) => {
                reject(
                    WireCounter::NoReceive,
                    &format_args!("QP {qpn} has no receive posted"),
                );
            }
            Err(DeliveryError::Dropped(why @ DropReason::Qkey { .. })) => {
                reject(WireCounter::WrongKey, &why)
            }
            Err(DeliveryError::Dropped(why)) => reject(WireCounter::UnknownQp, &why),
            Err(DeliveryError::Failed(why)) => reject(WireCounter::Refused, &why),
        }
    }
}
