//! From a batch of datagrams to the QPs that its packets are for.

use std::sync::Arc;

use super::Incident;
use super::connection::Connection;
use super::endpoint::Endpoint;
use crate::device::Device;
use crate::model::Port;
use crate::os::lock;
use crate::os::pages::Survey;
use crate::os::udp::Batch;
use crate::roce::Envelope;
use crate::roce::packet::{Packet, Service};

/// The bit of a P_Key that makes a full member. Limited members may talk to us too.
const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Socket,
    /// From another process that shares the port. It is not passed on again.
    Forwarded,
}

pub struct Arrivals<'a> {
    pub device: &'a Device,
    pub endpoint: &'a Endpoint,
    /// Gets the connections that come to owe an acknowledgement.
    pub owing: &'a mut Vec<Arc<Connection>>,
    pub origin: Origin,
}

impl Arrivals<'_> {
    pub fn take(self, batch: Batch<'_>) {
        let Self {
            device,
            endpoint,
            owing,
            origin,
        } = self;
        let admit = |(envelope, datagram)| admit(device, endpoint, origin, envelope, datagram);
        let mut packets = batch.datagrams().filter_map(admit).peekable();
        // Most batches are one run: packets that go the same way on the same connection.
        let way = |packet: &Packet| {
            let header = &packet.header;
            (
                header.destination,
                std::mem::discriminant(&header.service),
                header.operation.is_response(),
            )
        };
        while let Some(first) = packets.peek().copied() {
            let mut run =
                std::iter::from_fn(|| packets.next_if(|packet| way(packet) == way(&first)));
            let (qpn, envelope) = (first.header.destination, &batch.envelope);
            if let Service::Ud { .. } = first.header.service {
                let survey = &mut Survey::default();
                run.for_each(|packet| device.take_datagram(survey, envelope, &packet));
                continue;
            }
            let connection = lock(&device.wire.connections).get(&qpn).cloned();
            let Some(connection) = connection.filter(|it| it.speaks(first.header.service)) else {
                let why = format_args!("QP {qpn} has no connection of this type on the wire");
                run.for_each(|_| device.reject(Incident::UnknownQp, envelope, why));
                continue;
            };
            if !connection.is_with(envelope) {
                let why = format_args!("QP {qpn} is connected between other addresses");
                run.for_each(|_| device.reject(Incident::WrongSource, envelope, why));
            } else if first.header.operation.is_response() {
                connection.take_responses(&mut run);
                run.for_each(drop);
            } else if connection.take_requests(device, run) {
                owing.push(connection);
            }
        }
    }
}

/// The packet in a datagram, if it is sound and for this process.
fn admit<'a>(
    device: &Device,
    endpoint: &Endpoint,
    origin: Origin,
    envelope: Envelope,
    datagram: &'a [u8],
) -> Option<Packet<'a>> {
    let parsed = Packet::parse(datagram);
    let is_ours = parsed.is_ok_and(|packet| packet.header.destination.block() == device.block());
    if !is_ours && origin == Origin::Socket && endpoint.passes_on(&envelope, datagram) {
        return None;
    }
    if device.adapter.is_cut_off() {
        return None;
    }
    let verified = envelope.verify(datagram);
    if let Some(capture) = &device.wire.capture {
        capture.record_arrival(device, verified.unwrap_or(envelope), datagram);
    }
    match parsed {
        Err(flaw) => device.reject(Incident::Malformed, &envelope, flaw),
        Ok(_) if verified.is_none() => {
            let why = "its ICRC is wrong, which address translation also causes";
            device.reject(Incident::WrongIcrc, &envelope, why);
        }
        Ok(packet) if packet.header.pkey | FULL_MEMBER != Port::PKEY => {
            device.reject(
                Incident::WrongKey,
                &envelope,
                "it is not in the default partition",
            );
        }
        Ok(packet) => return Some(packet),
    }
    None
}
