//! Putting packets on the wire, in as few system calls as their lengths allow.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;

use super::Incident;
use super::endpoint::Endpoint;
use crate::device::Device;
use crate::os::udp::Outbox;
use crate::os::{lock, log};
use crate::roce::Envelope;
use crate::roce::packet::Header;

/// The way to one address.
#[derive(Clone, Debug)]
pub struct Path {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) envelope: Envelope,
}

impl Path {
    /// Lets a UC or UD packet leave now, or says when to ask again. All of a process's share one pace.
    pub(super) fn admit(&self, now: Instant, len: u32) -> Result<(), Instant> {
        lock(&self.endpoint.pace).admit(now, len)
    }
}

/// Gathers packets for one path. The last of them leave when it is dropped.
pub struct Sender<'a> {
    device: &'a Device,
    path: &'a Path,
    /// Borrowed from the endpoint for the first packet.
    outbox: Option<Outbox>,
}

impl<'a> Sender<'a> {
    pub fn new(device: &'a Device, path: &'a Path) -> Self {
        Self {
            device,
            path,
            outbox: None,
        }
    }

    /// Whether it has been given any packet.
    pub(super) fn is_used(&self) -> bool {
        self.outbox.is_some()
    }

    /// Lets a request packet leave now, or says when to ask again. A reliable QP has its window.
    pub fn admit(&self, now: Instant, len: u32, is_reliable: bool) -> Result<(), Instant> {
        match is_reliable {
            true => Ok(()),
            false => self.path.admit(now, len),
        }
    }

    /// Adds a packet, unless `fill` fails to write its `len` bytes of payload.
    pub fn push<E>(
        &mut self,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Path { endpoint, envelope } = self.path;
        let frame = header.frame(len);
        if (self.outbox.as_ref())
            .is_some_and(|outbox| !outbox.takes(envelope, frame.datagram_len()))
        {
            self.flush();
        }
        let borrow = || lock(&endpoint.outboxes).pop().unwrap_or_default();
        let outbox = self.outbox.get_or_insert_with(borrow);
        outbox.push(envelope, frame.datagram_len(), |datagram| {
            fill(frame.lay_out(datagram))
        })
    }

    pub fn push_bytes(&mut self, header: &Header, payload: &[u8]) {
        let Ok(()) = self.push(header, payload.len(), |place| {
            place.copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
    }

    fn flush(&mut self) {
        let (Some(outbox), device) = (&mut self.outbox, self.device) else {
            return;
        };
        let sent = outbox.flush(&self.path.endpoint.socket, |batch| {
            if let Some(capture) = &device.wire.capture {
                capture.record(device.log(), batch.datagrams());
            }
        });
        let Err(errno) = sent else { return };
        let to = self.path.envelope.destination.ip();
        let hint = match errno {
            Errno::MSGSIZE => "; path_mtu is more than the network carries",
            _ => "",
        };
        let text = format_args!("cannot send to {to}: {errno}{hint}");
        device.count(Incident::SendFailed, 1);
        match errno {
            // A full queue and a firewall's drop are ordinary loss.
            Errno::AGAIN | Errno::NOBUFS | Errno::PERM => device.log().debug(text),
            _ => device.log().warn(log::kind(("send", errno)), text),
        }
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.flush();
        if let Some(outbox) = self.outbox.take() {
            lock(&self.path.endpoint.outboxes).push(outbox);
        }
    }
}
