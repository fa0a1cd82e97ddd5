//! From a batch of datagrams to the QPs that its packets are for.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use softverbs_model::{Port, QpType};
use softverbs_os::credentials::Credentials;
use softverbs_os::lock;
use softverbs_os::udp::DatagramBatch;
use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::{Packet, PacketOp, TransportService};

use super::connection::Connection;
use super::endpoint::Endpoint;
use crate::arena::wire_counter::WireCounter;
use crate::link::Links;

/// The bit of a P_Key that makes a full member. Limited members may talk to us too.
const FULL_MEMBER: u16 = 0x8000;
/// How many packets are checked before any is executed. Their bytes stay in the cache meanwhile.
const AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Socket,
    /// From another process that shares the port. It is not passed on again.
    Forwarded,
}

pub struct Arrivals<'a> {
    pub links: &'a Links,
    pub endpoint: &'a Endpoint,
    /// Collects the connections that have an ACK pending.
    pub owing: &'a mut Vec<Arc<Connection>>,
    pub origin: Origin,
    /// As [`DatagramBatch::local_sender`].
    pub local_sender: Option<Credentials>,
}

fn is_connected(packet: &Packet<'_>) -> bool {
    !matches!(packet.header.service, TransportService::Ud { .. })
        && packet.header.operation != PacketOp::Congestion
}

impl Arrivals<'_> {
    pub fn take(mut self, batch: DatagramBatch<'_>) {
        let mut packets = ArrayVec::<_, AT_ONCE>::new();
        for (envelope, datagram) in batch.datagrams() {
            self.admit(envelope, datagram, &mut packets);
            if packets.is_full() {
                self.dispatch(&batch.envelope, &packets);
                packets.clear();
            }
        }
        self.dispatch(&batch.envelope, &packets);
    }

    /// Adds the packet in a datagram, if it is sound and for this process.
    fn admit<'p>(
        &self,
        envelope: IpUdpHeader,
        datagram: &'p [u8],
        packets: &mut ArrayVec<Packet<'p>, AT_ONCE>,
    ) {
        let (links, parsed) = (self.links, Packet::parse(datagram));
        let is_ours =
            matches!(&parsed, Ok(it) if it.header.destination.block() == links.device.block());
        if !is_ours && self.origin == Origin::Socket && self.endpoint.passes_on(&envelope, datagram)
        {
            return;
        }
        if links.device.faults.drops_traffic() {
            return;
        }
        let verified = envelope.verify_icrc(datagram);
        if let Some(capture) = &links.wire.capture {
            capture.record_arrival(
                links,
                self.local_sender,
                verified.unwrap_or(envelope),
                datagram,
            );
        }
        match &parsed {
            Err(flaw) => links.reject(WireCounter::Malformed, &envelope, flaw),
            Ok(_) if verified.is_none() => {
                let why = "its ICRC is wrong, which address translation also causes";
                links.reject(WireCounter::WrongIcrc, &envelope, why);
            }
            Ok(packet) if packet.header.pkey | FULL_MEMBER != Port::PKEY => {
                let why = "it is not in the default partition";
                links.reject(WireCounter::WrongKey, &envelope, why);
            }
            Ok(packet) if self.local_sender.is_some() && !is_connected(packet) => {
                let why = "a local socket carries only RC, UC and XRC";
                links.reject(WireCounter::Malformed, &envelope, why);
            }
            Ok(packet) if packet.header.operation == PacketOp::Congestion => {
                self.slow_down(&envelope, packet);
            }
            Ok(packet) => packets.push(*packet),
        }
    }

    /// Takes a congestion notification. A reliable QP has its window, and the others share a pace.
    #[cold]
    fn slow_down(&self, envelope: &IpUdpHeader, packet: &Packet<'_>) {
        let (links, qpn) = (self.links, packet.header.destination);
        links.count(WireCounter::Congestion, 1);
        let connection = lock(&links.wire.connections).get(&qpn).cloned();
        let mut is_paced = false;
        match connection.filter(|connection| connection.is_with(envelope, self.local_sender)) {
            Some(connection) if connection.qp_type.is_reliable() => {
                connection.take_responses(&[*packet])
            }
            Some(_) => is_paced = true,
            None if qpn.block() == links.device.block() => {
                let context = links.device.view().qp_context(qpn);
                is_paced = context.is_some_and(|it| it.qp_type() == Some(QpType::Ud));
            }
            None => {}
        }
        if is_paced {
            lock(&self.endpoint.pace).pause(Instant::now());
        }
    }

    /// Most batches are for one QP, and are one run: packets that go the same way.
    fn dispatch(&mut self, envelope: &IpUdpHeader, packets: &[Packet<'_>]) {
        let links = self.links;
        let target = |it: &Packet| (it.header.destination, discriminant(&it.header.service));
        for packets in packets.chunk_by(|a, b| target(a) == target(b)) {
            let (qpn, service) = (packets[0].header.destination, packets[0].header.service);
            if let TransportService::Ud { .. } = service {
                let probe = &mut links.wire.probe();
                (packets.iter()).for_each(|packet| links.take_datagram(probe, envelope, packet));
                continue;
            }
            let reject = |wire_counter, why| {
                let why = format_args!("QP {qpn} {why}");
                (packets.iter()).for_each(|_| links.reject(wire_counter, envelope, why));
            };
            let connection = lock(&links.wire.connections).get(&qpn).cloned();
            match connection.filter(|it| it.speaks(service)) {
                None => reject(
                    WireCounter::UnknownQp,
                    "has no connection of this type on the wire",
                ),
                Some(connection) if !connection.is_with(envelope, self.local_sender) => {
                    reject(
                        WireCounter::WrongSource,
                        "is connected to another address or user",
                    );
                }
                Some(connection) => self.hand_over(connection, packets),
            }
        }
    }

    fn hand_over(&mut self, connection: Arc<Connection>, packets: &[Packet<'_>]) {
        let is_response = |packet: &Packet| packet.header.operation.is_response();
        let mut owes = false;
        for run in packets.chunk_by(|a, b| is_response(a) == is_response(b)) {
            match is_response(&run[0]) {
                true => connection.take_responses(run),
                false => owes |= connection.take_requests(self.links, self.origin, run),
            }
        }
        self.owing.extend(owes.then_some(connection));
    }
}
