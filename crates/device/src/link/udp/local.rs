//! RoCE packets on Unix sockets, for RC, UC and XRC peers on this host that [share no
//! memory](crate::link::shm) with this process. The requester and the responder are those of UDP.
//!
//! A process sends only on a connection that it has made to the listener of its peer's block, so its
//! packets reach nobody else. Anyone can connect to ours, so what arrives is checked as on UDP, with the
//! sender's credentials in place of its address.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use softverbs_model::{DropReason, Gid, QpAttributes, QpType, Qpn, QpnBlock, Result};
use softverbs_os::credentials::Credentials;
use softverbs_os::socket::LocalConnection;
use softverbs_os::udp::{Transmit, local};
use softverbs_os::{Doing, lock, log};
use softverbs_roce::IpUdpHeader;

use super::Path;
use super::endpoint::Endpoint;
use crate::fault::Subject;
use crate::link::Links;
use crate::link::shm::{Message, Peer};

/// The local sockets of one device. None is opened before a peer needs it.
#[derive(Debug, Default)]
pub(super) struct LocalSockets {
    endpoint: Option<(Arc<Endpoint>, Arc<local::Receiver>)>,
    /// The connection to each peer process, for as long as a QP uses it.
    senders: BTreeMap<QpnBlock, Weak<local::Sender>>,
    /// For each XRC send QP of ours: a target QP that is connected to it, and the way to that target.
    xrc_routes: BTreeMap<Qpn, (Qpn, Arc<LocalRoute>)>,
    is_closed: bool,
}

impl LocalSockets {
    /// Hangs up on all peers, and returns the endpoint if there was one.
    pub fn close(&mut self) -> Option<Arc<Endpoint>> {
        let closed = Self {
            is_closed: true,
            ..Self::default()
        };
        let (endpoint, _) = std::mem::replace(self, closed).endpoint?;
        Some(endpoint)
    }
}

/// The process that a QP exchanges packets with. That of an XRC send QP changes when another opener of
/// the target QP takes over.
#[derive(Debug)]
pub(super) struct LocalRoute(Mutex<Arc<local::Sender>>);

impl LocalRoute {
    fn new(sender: Arc<local::Sender>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(sender)))
    }

    pub fn has_room(&self) -> bool {
        lock(&self.0).has_room()
    }

    fn has_hung_up(&self) -> bool {
        lock(&self.0).0.has_hung_up()
    }

    /// Whether a packet with these credentials can be the peer's. Two processes that this PID namespace
    /// cannot see may be one that has changed its user, so then only the PSN and the keys protect the QP.
    pub fn is_with(&self, sender: Credentials) -> bool {
        let peer = lock(&self.0).0.credentials();
        peer.is_same_party(sender) || (peer.pid, sender.pid) == (0, 0)
    }
}

impl Transmit for LocalRoute {
    fn send(&self, envelope: &IpUdpHeader, bytes: &[u8], segment_len: usize) -> Result<(), Errno> {
        let sender = Arc::clone(&lock(&self.0));
        sender.send(envelope, bytes, segment_len)
    }
}

impl Links {
    /// The path from our QP `qpn` to its peer on this host, or nothing if shared memory is the way.
    pub(crate) fn choose_local_link(
        &self,
        qpn: Qpn,
        qp_type: QpType,
        attributes: &QpAttributes,
    ) -> Result<Option<Path>, DropReason> {
        let (address, peer) = (&attributes.address, attributes.dest_qpn);
        let gid = Subject::toward(qpn, address, peer).peer.unwrap_or_default();
        if qp_type != QpType::XrcSend {
            let is_unshared = !self.fabric.peer(peer.block()).settle_on_memory();
            return is_unshared.then(|| self.local_path(peer, gid)).transpose();
        }
        // An XRC target's number does not name a process, so the target's side chooses, and tells us.
        let route = lock(&self.wire.local).xrc_routes.get(&qpn).cloned();
        let route = route.filter(|(target, route)| *target == peer && !route.has_hung_up());
        let path = route.map(|(_, route)| self.path_along(route, gid));
        path.transpose().map_err(|_| out_of_descriptors(peer))
    }

    /// The path to the process that has QP `peer`. The program knows that process by `gid`.
    pub(crate) fn local_path(&self, peer: Qpn, gid: Gid) -> Result<Path, DropReason> {
        let sender = self
            .local_sender(peer.block())
            .map_err(|errno| match errno {
                Errno::CONNREFUSED | Errno::PIPE => DropReason::NoProcess(peer),
                _ => out_of_descriptors(peer),
            })?;
        (self.path_along(LocalRoute::new(sender), gid)).map_err(|_| out_of_descriptors(peer))
    }

    fn path_along(&self, route: Arc<LocalRoute>, peer: Gid) -> Result<Path> {
        Ok(Path {
            endpoint: self.local_endpoint()?.0,
            socket: Arc::clone(&route) as _,
            send_socket: None,
            local: Some(route),
            envelope: local::envelope(),
            peer,
            qp: None,
        })
    }

    fn local_sender(&self, block: QpnBlock) -> Result<Arc<local::Sender>, Errno> {
        let senders = &mut lock(&self.wire.local).senders;
        let known = senders.get(&block).and_then(Weak::upgrade);
        if let Some(sender) = known.filter(|sender| !sender.0.has_hung_up()) {
            return Ok(sender);
        }
        let sender = Arc::new(local::Sender::new(self.fabric.call_for_packets(block)?)?);
        senders.insert(block, Arc::downgrade(&sender));
        Ok(sender)
    }

    fn local_endpoint(&self) -> Result<(Arc<Endpoint>, Arc<local::Receiver>)> {
        const DOING: &str = "open a socket for the packets of local peers";
        let sockets = &mut *lock(&self.wire.local);
        if let Some(open) = &sockets.endpoint {
            return Ok(open.clone());
        }
        if sockets.is_closed {
            return Err(Errno::NODEV).doing(DOING);
        }
        let receiver = Arc::new(local::Receiver::new().doing(DOING)?);
        let buffer_len = local::buffer_len().doing(DOING)?;
        let endpoint = Endpoint::start(self, Arc::clone(&receiver) as _, buffer_len, |_| None)?;
        Ok(sockets.endpoint.insert((endpoint, receiver)).clone())
    }

    /// Takes the packets that come on a connection to our listener.
    pub(crate) fn receive_packets_from(&self, connection: Arc<LocalConnection>) {
        let add = |(_, receiver): (_, Arc<local::Receiver>)| {
            receiver.add(connection).doing("watch a descriptor")
        };
        if let Err(error) = self.local_endpoint().and_then(add) {
            self.device.log().warn(log::kind(error.dedup_key()), error);
        }
    }

    /// How many connections bring us packets.
    pub(crate) fn packet_connections(&self) -> usize {
        let open = lock(&self.wire.local).endpoint.clone();
        open.map_or(0, |(_, receiver)| receiver.count())
    }

    /// Handles the packets that local peers have sent so far. A peer's disconnection comes on another
    /// socket than its last acknowledgement, and must not overtake that.
    pub(crate) fn read_local_packets(&self) {
        let open = lock(&self.wire.local).endpoint.clone();
        open.inspect(|(endpoint, _)| endpoint.read_now(self));
    }

    /// Tells the process of XRC send QP `sender` that this one now serves the QP's `target`.
    pub(super) fn announce_xrc_server(&self, target: Qpn, sender: Qpn) {
        self.fabric.peer(sender.block()).send(Message::XrcServer {
            index: sender.index(),
            target: target.get(),
        });
    }

    /// Routes the packets of our XRC send QP `qpn` to `server`, which says that it serves `target`. Only
    /// the user who owns the target's domain is believed. Returns whether the route was changed.
    pub(crate) fn follow_xrc_server(&self, server: &Peer, qpn: Qpn, target: Qpn) -> bool {
        let Ok(sender) = self.local_sender(server.block()) else {
            return false;
        };
        let owner = self.fabric.owner_of(target.block());
        if !owner.is_ok_and(|owner| owner.is_same_party(sender.0.credentials())) {
            return false;
        }
        let routes = &mut lock(&self.wire.local).xrc_routes;
        match routes.get(&qpn) {
            Some((known, route)) if *known == target => *lock(&route.0) = sender,
            _ => _ = routes.insert(qpn, (target, LocalRoute::new(sender))),
        }
        true
    }

    /// Forgets the XRC routes whose server has hung up and that no QP uses.
    pub(crate) fn forget_dead_xrc_servers(&self) {
        lock(&self.wire.local)
            .xrc_routes
            .retain(|_, (_, route)| Arc::strong_count(route) > 1 || !route.has_hung_up());
    }
}

fn out_of_descriptors(peer: Qpn) -> DropReason {
    DropReason::UnusablePeer(peer, crate::link::shm::CANNOT_BE_CALLED)
}
