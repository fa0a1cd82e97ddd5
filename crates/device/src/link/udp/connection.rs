//! A connected QP on the wire: its path, and the responder's side of its transport.

use std::sync::{Arc, Mutex, Weak};

use softverbs_model::{QpAttributes, QpType, Qpn};
use softverbs_os::credentials::Credentials;
use softverbs_os::lock;
use softverbs_os::udp::Addressee;
use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::{Packet, TransportService};
use softverbs_roce::transport::{Responder, ResponderConfig};

use super::arrival::Origin;
use super::endpoint::Endpoint;
use super::inbound::RequestExecutor;
use super::{PacketSender, Path};
use crate::arena::wire_counter::WireCounter;
use crate::link::Links;
use crate::link::xrc_target::route::TargetConnection;
use crate::queues::callbacks::QpCallbacks;
use crate::runtime::engine::Task;

/// The QP that a connection belongs to.
#[derive(Debug)]
pub enum ConnectionOwner {
    Qp(Weak<dyn QpCallbacks>),
    /// An XRC target QP, which lives in its domain's arena.
    Domain(TargetConnection),
}

#[derive(Debug)]
pub struct Connection {
    this: Weak<Self>,
    links: Weak<Links>,
    pub(super) owner: ConnectionOwner,
    pub(super) qpn: Qpn,
    pub(super) qp_type: QpType,
    peer_qpn: Qpn,
    pub(super) service_level: u8,
    /// The path MTU, in bytes.
    pub(super) mtu: u32,
    path: Path,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The transport's responder, until the QP has left the connection.
    responder: Option<Responder>,
    /// The part of an XRC send that has come.
    message: Vec<u8>,
    /// Whether the connection is in [`PendingAcks`](super::owed::PendingAcks).
    is_owed: bool,
    /// Whether the last request came on our socket, or was forwarded by another process.
    origin: Option<Origin>,
}

/// Keeps a QP on the wire until it is dropped.
#[derive(Debug)]
pub struct ConnectionGuard(Arc<Connection>);

impl ConnectionGuard {
    pub fn new(
        links: &Links,
        owner: ConnectionOwner,
        qpn: Qpn,
        qp_type: QpType,
        attributes: &QpAttributes,
        path: Path,
    ) -> Self {
        let responder = Responder::new(ResponderConfig {
            service: TransportService::of(qp_type),
            requester: attributes.dest_qpn,
            first_psn: attributes.rq_psn,
            mtu: attributes.path_mtu.bytes(),
        });
        let connection = Arc::new_cyclic(|this| Connection {
            this: this.clone(),
            links: links.this.clone(),
            owner,
            qpn,
            qp_type,
            peer_qpn: attributes.dest_qpn,
            service_level: attributes.address.service_level,
            mtu: attributes.path_mtu.bytes(),
            path: Path {
                qp: Some(qpn),
                ..path.towards(links, Addressee::block(attributes.dest_qpn.block()))
            },
            state: Mutex::new(State {
                responder: Some(responder),
                message: Vec::new(),
                is_owed: false,
                origin: None,
            }),
        });
        lock(&links.wire.connections).insert(qpn, Arc::clone(&connection));
        Self(connection)
    }

    /// Has the packets for these QPs come to this process, although they are not of its block.
    pub fn claim(links: &Links, attachments: &[&Self]) {
        Self::by_endpoint(attachments, |endpoint, qps| endpoint.claim(links, qps));
        for Self(connection) in attachments.iter().filter(|it| it.0.path.local.is_some()) {
            links.announce_xrc_server(connection.qpn, connection.peer_qpn);
        }
    }

    pub fn release(attachments: &[&Self]) {
        Self::by_endpoint(attachments, Endpoint::release);
    }

    fn by_endpoint(attachments: &[&Self], call: impl Fn(&Endpoint, &[Addressee])) {
        for run in attachments.chunk_by(|a, b| Arc::ptr_eq(&a.0.path.endpoint, &b.0.path.endpoint))
        {
            let qps: Vec<_> = run.iter().map(|it| Addressee::qp(it.0.qpn)).collect();
            call(&run[0].0.path.endpoint, &qps);
        }
    }

    /// Runs `send`, whose last packets leave when it returns.
    pub fn with_sender(&self, links: &Links, send: impl FnOnce(&mut PacketSender<'_>)) {
        send(&mut PacketSender::new(links, &self.0.path));
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let connection = &self.0;
        let Some(links) = connection.links.upgrade() else {
            return;
        };
        {
            let state = &mut *lock(&connection.state);
            connection.respond(&links, state, PacketSender::new(&links, &connection.path));
            state.responder = None;
            connection.note_settled(&links, state);
        }
        lock(&links.wire.connections).remove(&connection.qpn);
        if let ConnectionOwner::Domain(_) = connection.owner {
            Self::release(&[self]);
        }
    }
}

impl Connection {
    pub(super) fn speaks(&self, other: TransportService) -> bool {
        std::mem::discriminant(&TransportService::of(self.qp_type))
            == std::mem::discriminant(&other)
    }

    /// Whether a datagram came along this connection's path.
    pub(super) fn is_with(&self, arrived: &IpUdpHeader, local_sender: Option<Credentials>) -> bool {
        let ours = &self.path.envelope;
        match (&self.path.local, local_sender) {
            (None, None) => {
                arrived.source.ip() == ours.destination.ip()
                    && arrived.destination.ip() == ours.source.ip()
            }
            (Some(route), Some(sender)) => route.is_with(sender),
            (Some(_), None) | (None, Some(_)) => false,
        }
    }

    pub(super) fn take_responses(&self, packets: &[Packet<'_>]) {
        if let ConnectionOwner::Qp(qp) = &self.owner {
            qp.upgrade().inspect(|qp| qp.take_responses(packets));
        }
    }

    /// Executes request packets. Returns whether an ACK is left for [`Connection::settle`] to send.
    pub(super) fn take_requests(
        &self,
        links: &Links,
        origin: Origin,
        packets: &[Packet<'_>],
    ) -> bool {
        let state = &mut *lock(&self.state);
        let Some(responder) = &mut state.responder else {
            return false;
        };
        // Forwarded and direct packets can pass each other, which must not reorder UC messages.
        let is_other_way = state.origin.is_some_and(|last| last != origin);
        let is_late = |packet: &&Packet| is_other_way && responder.is_overtaken(packet);
        let (late, packets) = packets.split_at(packets.iter().take_while(is_late).count());
        links.count(WireCounter::OutOfSequence, late.len() as u64);
        if packets.is_empty() {
            return false;
        }
        state.origin = Some(origin);
        let takes_receive = |packet: &Packet| packet.header.operation.takes_receive();
        if !state.is_owed && self.qp_type.is_reliable() && packets.iter().any(takes_receive) {
            state.is_owed = true;
            links.wire.owed.add(links, &self.this);
        }
        let mut sender = PacketSender::new(links, &self.path);
        RequestExecutor::new(links, self, &mut state.message, &mut sender)
            .take_all(responder, packets);
        let can_wait = responder.owes_only_ack();
        if !can_wait {
            self.respond(links, state, sender);
        }
        can_wait
    }

    /// Sends the ACK and the responses that are pending.
    pub(super) fn settle(&self, links: &Links) {
        let state = &mut *lock(&self.state);
        if state
            .responder
            .as_ref()
            .is_some_and(Responder::owes_response)
        {
            self.respond(links, state, PacketSender::new(links, &self.path));
        }
    }

    /// Sends the acknowledgement of the receives that are complete, and the responses before it.
    pub(super) fn acknowledge_receives(&self, links: &Links) {
        let state = &mut *lock(&self.state);
        while state.is_owed {
            self.respond(links, state, PacketSender::new(links, &self.path));
        }
    }

    /// Sends the pending responses. They leave before the lock is released, and so in order.
    fn respond(&self, links: &Links, state: &mut State, mut sender: PacketSender<'_>) {
        let Some(responder) = &mut state.responder else {
            return self.note_settled(links, state);
        };
        responder.respond(&mut RequestExecutor::new(
            links,
            self,
            &mut state.message,
            &mut sender,
        ));
        drop(sender);
        if responder.owes_response() {
            links.device.engine.soon(self.this.clone());
        } else {
            self.note_settled(links, state);
        }
    }

    fn note_settled(&self, links: &Links, state: &mut State) {
        if std::mem::take(&mut state.is_owed) {
            links.wire.owed.remove(links, &self.this);
        }
    }
}

/// Goes on with a long read.
impl Task for Connection {
    fn run(&self) {
        self.links.upgrade().inspect(|links| self.settle(links));
    }
}
