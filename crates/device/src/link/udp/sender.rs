//! Putting packets on the wire, in as few system calls as their lengths allow.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs_model::{Gid, Qpn};
use softverbs_os::udp::{Addressee, SendBatch, Transmit};
use softverbs_os::{lock, log};
use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::PacketHeader;

use super::endpoint::Endpoint;
use super::local::LocalRoute;
use super::send_sockets::SendSocket;
use crate::arena::wire_counter::WireCounter;
use crate::fault::Subject;
use crate::link::Links;

/// How long a UC packet waits when its local socket is full.
const FULL_SOCKET_PAUSE: Duration = Duration::from_micros(500);

/// The way to one address, or to one local peer.
#[derive(Clone, Debug)]
pub struct Path {
    pub(super) endpoint: Arc<Endpoint>,
    /// What packets leave by: `send_socket`, `local`, or else the endpoint's own socket.
    pub(super) socket: Arc<dyn Transmit>,
    pub(super) send_socket: Option<Arc<SendSocket>>,
    pub(super) local: Option<Arc<LocalRoute>>,
    /// The address by which injected faults select the peer.
    pub(super) peer: Gid,
    pub(super) envelope: IpUdpHeader,
    /// The QP that sends, if it is a program's.
    pub(super) qp: Option<Qpn>,
}

impl Path {
    /// Narrows the path to one process at that address, so that its packets leave by their own socket.
    /// Multicast is for every process, and keeps the endpoint's.
    pub(super) fn towards(mut self, links: &Links, addressee: Addressee) -> Self {
        if !self.envelope.destination.ip().is_multicast()
            && let Some(udp) = &self.endpoint.udp
            && let Some(send_socket) = udp.send_sockets.get(links, addressee)
        {
            self.envelope.source = send_socket.socket.local();
            self.socket = Arc::clone(&send_socket.socket) as _;
            self.send_socket = Some(send_socket);
        }
        self
    }

    /// Lets a request packet leave now, or says when to ask again. A reliable QP has its window. UC on a
    /// local socket waits for room there, so that nothing is lost. On UDP all others share one pace.
    pub(super) fn admit(
        &self,
        links: &Links,
        now: Instant,
        len: u32,
        is_reliable: bool,
    ) -> Result<(), Instant> {
        if links.device.faults.impairs_packets() {
            (self.endpoint.impaired).admit(self.qp, self.envelope.destination.ip(), now)?;
        }
        match &self.local {
            _ if is_reliable => Ok(()),
            Some(route) => route
                .has_room()
                .then_some(())
                .ok_or(now + FULL_SOCKET_PAUSE),
            None => lock(&self.endpoint.pace).admit(now, len),
        }
    }
}

/// Gathers packets for one path. The last of them leave when it is dropped.
pub struct PacketSender<'a> {
    links: &'a Links,
    path: &'a Path,
    /// The buffer, which is borrowed from the endpoint for the first packet.
    outbox: Option<SendBatch>,
}

impl<'a> PacketSender<'a> {
    pub fn new(links: &'a Links, path: &'a Path) -> Self {
        Self {
            links,
            path,
            outbox: None,
        }
    }

    /// As [`Path::admit`].
    pub fn admit(&self, now: Instant, len: u32, is_reliable: bool) -> Result<(), Instant> {
        self.path.admit(self.links, now, len, is_reliable)
    }

    /// Adds a packet, unless `fill` fails to write its `len` bytes of payload.
    pub fn push<E>(
        &mut self,
        header: &PacketHeader,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Path {
            endpoint, envelope, ..
        } = self.path;
        let frame = header.encode(len);
        if (self.outbox.as_ref())
            .is_some_and(|outbox| !outbox.takes(envelope, frame.datagram_len()))
        {
            self.flush();
        }
        let borrow = || lock(&endpoint.outboxes).pop().unwrap_or_default();
        let outbox = self.outbox.get_or_insert_with(borrow);
        if self.links.device.faults.impairs_packets() {
            return self.push_impaired(header, len, fill);
        }
        outbox.push(envelope, frame.datagram_len(), |datagram| {
            fill(frame.write_to(datagram))
        })
    }

    #[cold]
    fn push_impaired<E>(
        &mut self,
        header: &PacketHeader,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        // On a slow link, the packets between two acknowledgements could take longer than a timeout.
        let is_request = header.service.is_reliable() && !header.operation.is_response();
        let frame = PacketHeader {
            ack_request: is_request,
            ..*header
        }
        .encode(len);
        let mut datagram = vec![0; frame.datagram_len()];
        fill(frame.write_to(&mut datagram))?;
        self.flush();
        let Path {
            endpoint,
            envelope,
            qp,
            ..
        } = self.path;
        let subject = Subject {
            qp: *qp,
            peer: Some(self.path.peer),
            peer_qp: Some(header.destination),
        };
        (endpoint.impaired).send(self.links, &subject, &self.path.socket, *envelope, datagram);
        Ok(())
    }

    pub fn push_bytes(&mut self, header: &PacketHeader, payload: &[u8]) {
        let Ok(()) = self.push(header, payload.len(), |place| {
            place.copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
    }

    fn flush(&mut self) {
        let (Some(outbox), links) = (&mut self.outbox, self.links) else {
            return;
        };
        let sent = outbox.flush(&*self.path.socket, |batch| {
            links.note_sent(batch.datagrams())
        });
        if let Err(errno) = sent {
            links.note_unsent(&self.path.envelope, errno);
        }
    }
}

impl Links {
    pub(super) fn note_sent<'a>(&self, datagrams: impl Iterator<Item = (IpUdpHeader, &'a [u8])>) {
        if let Some(capture) = &self.wire.capture {
            capture.record(self.device.log(), datagrams);
        }
    }

    #[cold]
    pub(super) fn note_unsent(&self, envelope: &IpUdpHeader, errno: Errno) {
        let to = envelope.destination.ip();
        let hint = match errno {
            Errno::MSGSIZE => "; path_mtu is more than the network carries",
            _ => "",
        };
        let text = format_args!("cannot send to {to}: {errno}{hint}");
        self.count(WireCounter::SendFailed, 1);
        match errno {
            // A full queue, a firewall's drop, a closed port and a dead local peer are ordinary loss.
            Errno::AGAIN
            | Errno::NOBUFS
            | Errno::PERM
            | Errno::CONNREFUSED
            | Errno::PIPE
            | Errno::CONNRESET => self.device.log().debug(text),
            _ => self.device.log().warn(log::kind(("send", errno)), text),
        }
    }
}

impl Drop for PacketSender<'_> {
    fn drop(&mut self) {
        self.flush();
        if let Some(outbox) = self.outbox.take() {
            lock(&self.path.endpoint.outboxes).push(outbox);
        }
    }
}
