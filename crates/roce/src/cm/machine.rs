//! All the CM connections of one process. This dispatches messages to them, detects duplicates and
//! stale connections, and tracks their deadlines.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::Instant;

use super::connection::{Connection, State, Step};
use super::liveness::{Liveness, ProbePolicy, Process};
use super::mad::{CmMessage, Mad};
use super::message::{CmRep, CmReq, CommId, Padded, RejectReason, SidrRep, SidrReq};
use super::{CmOutput, CmProtocolEvent, Handshake, WrongState};
use softverbs_model::Qpn;

/// Above this many connections, a REJ or SIDR_REP is not kept for duplicates. Otherwise a flood of
/// rejected requests would use unbounded memory.
const LINGER_LIMIT: usize = 1 << 14;

/// The connection manager's protocol. `A` is the type of a peer's address, which is only compared
/// and handed back.
///
/// After each call, drain [`next_output`](Self::next_output), and arrange for
/// [`expire`](Self::expire) to be called at the [`deadline`](Self::deadline).
#[derive(Debug)]
pub struct CmStateMachine<A> {
    guid: u64,
    id_range: RangeInclusive<u32>,
    latest_id: u32,
    connections: BTreeMap<CommId, Connection<A>>,
    /// The requests that we received, by the peer and its communication id.
    by_request: BTreeMap<(A, CommId), CommId>,
    /// Which connection a peer's QP is part of.
    by_remote_qp: BTreeMap<(A, Qpn), CommId>,
    deadlines: BTreeSet<(Instant, CommId)>,
    liveness: Liveness<A>,
    outputs: VecDeque<CmOutput<A>>,
}

impl<A: Copy + Ord> CmStateMachine<A> {
    /// Creates a machine whose communication ids lie in `id_range`. A random `seed` keeps them from
    /// colliding with those of the range's previous owner.
    pub fn new(guid: u64, id_range: RangeInclusive<u32>, seed: u32) -> Self {
        let span = u64::from(id_range.end() - id_range.start()) + 1;
        Self {
            guid,
            latest_id: id_range.start() + (u64::from(seed) % span) as u32,
            id_range,
            connections: BTreeMap::new(),
            by_request: BTreeMap::new(),
            by_remote_qp: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            liveness: Liveness::new(|_| ProbePolicy::Never),
            outputs: VecDeque::new(),
        }
    }

    /// Sets which peers are probed. Call it before any connection is made.
    pub fn with_probe_policy(self, policy: fn(A) -> ProbePolicy) -> Self {
        Self {
            liveness: Liveness::new(policy),
            ..self
        }
    }

    /// Sends a REQ, after filling in its id and GUID.
    pub fn connect(&mut self, now: Instant, peer: A, request: CmReq, modifier: u32) -> CommId {
        let request = CmReq {
            local_id: self.fresh_id(),
            guid: self.guid,
            ..request
        };
        self.start(now, peer, CmMessage::Req(request), modifier)
    }

    /// Sends a SIDR_REQ, after filling in its id.
    pub fn send_sidr_req(&mut self, now: Instant, peer: A, lookup: SidrReq) -> CommId {
        let lookup = SidrReq {
            request_id: self.fresh_id(),
            ..lookup
        };
        self.start(now, peer, CmMessage::SidrReq(lookup), 0)
    }

    /// Answers a REQ with a REP, after filling in its ids and GUID.
    pub fn accept(
        &mut self,
        now: Instant,
        id: CommId,
        reply: CmRep,
        modifier: u32,
    ) -> Result<(), WrongState> {
        self.update(now, id, |connection, step| {
            connection.accept(step, reply, modifier)
        })?
    }

    /// Answers a REP with an RTU.
    pub fn confirm(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        self.update(now, id, Connection::confirm)?
    }

    /// Stops waiting for an RTU, because the QP has received a packet.
    pub fn assume_established(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        self.update(now, id, Connection::assume_established)?
    }

    /// Sends a REJ for a connection that is not established yet.
    pub fn reject(
        &mut self,
        now: Instant,
        id: CommId,
        reason: RejectReason,
        private: Padded<148>,
    ) -> Result<(), WrongState> {
        self.update(now, id, |connection, step| {
            connection.reject(step, reason, private)
        })?
    }

    /// Answers a SIDR_REQ, after filling in the request's id.
    pub fn send_sidr_rep(
        &mut self,
        now: Instant,
        id: CommId,
        reply: SidrRep,
    ) -> Result<(), WrongState> {
        self.update(now, id, |connection, step| connection.answer(step, reply))?
    }

    /// Sends a DREQ, or the DREP for one that was received.
    pub fn disconnect(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        self.update(now, id, Connection::disconnect)?
    }

    /// Ends a connection in whatever way its state calls for. Events may still follow.
    pub fn close(&mut self, now: Instant, id: CommId) {
        // The only possible error is that the connection has ended already.
        let _ = self.update(now, id, Connection::close);
    }

    /// Drops a connection without sending anything. The peer will retransmit a dropped request.
    pub fn forget(&mut self, now: Instant, id: CommId) {
        let _ = self.update(now, id, |connection, step| {
            connection.enter(step, State::Closed)
        });
    }

    /// Sends a message that belongs to no connection.
    pub fn send(&mut self, peer: A, mad: Mad) {
        self.outputs.push_back(CmOutput::Send(peer, mad));
    }

    /// Closes every connection at shutdown, and returns the last message of each. The machine will
    /// not retransmit them.
    pub fn close_all(&mut self, now: Instant) -> impl Iterator<Item = (A, &Mad)> {
        let ids: Vec<_> = self.connections.keys().copied().collect();
        for id in ids {
            self.close(now, id);
        }
        self.outputs.clear();
        (self.connections.values())
            .filter_map(|connection| Some((connection.peer, connection.latest()?)))
    }

    /// Ends every connection with a peer that is known to be dead.
    pub fn peer_died(&mut self, now: Instant, peer: A) {
        let with_peer = self
            .connections
            .iter()
            .filter(|(_, connection)| connection.peer == peer);
        let ids: Vec<CommId> = with_peer.map(|(&id, _)| id).collect();
        for id in ids {
            let _ = self.update(now, id, Connection::peer_died);
        }
        // A new process at that address may reuse the same communication ids.
        self.by_request.retain(|(sender, _), _| *sender != peer);
    }

    /// Starts probing the peers with [`ProbePolicy::OnSuspicion`], because one may have died.
    pub fn suspect(&mut self, now: Instant) {
        self.liveness.suspect(now);
    }

    /// Handles an ICMP error for a message of ours: no process at `peer` has the UDP port open.
    pub fn message_bounced(&mut self, now: Instant, peer: A, mad: &Mad) {
        let id = mad.message.ids().local;
        let connection = self.connections.get(&id).filter(|it| it.peer == peer);
        let Some(connection) = connection else { return };
        if matches!(mad.message, CmMessage::Req(_) | CmMessage::SidrReq(_)) {
            let _ = self.update(now, id, Connection::request_bounced);
        } else if let Some(process) = connection.awaited_process() {
            self.process_died(now, process);
            // ICMP errors are rate-limited, so one stands for all the probes of its round.
            if mad.probes_for().is_some() {
                for other in self.liveness.probed_at(peer) {
                    self.process_died(now, other);
                }
            }
        }
    }

    /// Like [`message_bounced`](Self::message_bounced), for a packet to one of the peer's QPs.
    pub fn packet_bounced(&mut self, now: Instant, peer: A, qpn: Qpn) {
        let holder = self.by_remote_qp.get(&(peer, qpn));
        if let Some(process) = holder.and_then(|id| self.connections[id].awaited_process()) {
            self.process_died(now, process);
        }
    }

    fn process_died(&mut self, now: Instant, process: Process<A>) {
        for id in self.liveness.connections_with(process) {
            let _ = self.update(now, id, Connection::peer_died);
        }
    }

    /// Processes a message from `peer`. Probes are ignored, because the caller answers them.
    pub fn receive(&mut self, now: Instant, peer: A, mad: Mad) {
        if mad.probes_for().is_some() {
            return;
        }
        let Some(id) = self.connection_for(peer, &mad.message) else {
            return self.receive_unknown(now, peer, mad);
        };
        let connection = &self.connections[&id];
        if let Some(guid) = mad
            .reports_gone()
            .filter(|guid| connection.remote_guid == Some(*guid))
        {
            return self.process_died(now, (peer, guid));
        }
        let stale = match (&mad.message, connection.state) {
            (CmMessage::Rep(reply), State::RequestSent) => self.end_stale_connection(
                now,
                peer,
                reply.guid,
                reply.qpn_for(connection.transport),
            ),
            _ => false,
        };
        let _ = self.update(now, id, |connection, step| {
            if stale {
                // Discard the REP's event, so that the program sees only the rejection.
                connection.receive(
                    &mut Step {
                        now,
                        outputs: &mut VecDeque::new(),
                    },
                    mad,
                );
                let _ = connection.reject(step, RejectReason::STALE_CONNECTION, Padded::default());
                connection.report(
                    step,
                    CmProtocolEvent::Rejected(RejectReason::STALE_CONNECTION, Padded::default()),
                );
            } else {
                connection.receive(step, mad);
            }
        });
    }

    /// When [`expire`](Self::expire) has work to do.
    pub fn deadline(&self) -> Option<Instant> {
        let first = self.deadlines.first().map(|&(deadline, _)| deadline);
        first.into_iter().chain(self.liveness.deadline()).min()
    }

    /// Handles every deadline that has passed, and sends the probes that are due.
    pub fn expire(&mut self, now: Instant) {
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= now
        {
            let _ = self.update(now, id, Connection::expire);
        }
        for id in self.liveness.round(now) {
            let connection = &self.connections[&id];
            if let Some((peer, guid)) = connection.awaited_process() {
                self.send(peer, Mad::probe(connection.ids, guid));
            }
        }
    }

    /// The next thing to send or to report.
    pub fn next_output(&mut self) -> Option<CmOutput<A>> {
        self.outputs.pop_front()
    }

    /// Whether the machine holds nothing at all.
    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
            && self.by_request.is_empty()
            && self.by_remote_qp.is_empty()
            && self.deadlines.is_empty()
            && self.liveness.is_empty()
    }

    /// How far a connection or a look-up has come, unless it is established or over.
    pub fn handshake(&self, id: CommId) -> Option<Handshake> {
        match self.connections.get(&id)?.state {
            State::RequestSent | State::LookupSent => Some(Handshake::RequestSent),
            State::RequestReceived | State::LookupReceived => Some(Handshake::RequestReceived),
            State::ReplySent => Some(Handshake::ReplySent),
            State::ReplyReceived => Some(Handshake::ReplyReceived),
            _ => None,
        }
    }

    /// The connection that a message is for, provided that it comes from that connection's peer.
    fn connection_for(&self, peer: A, message: &CmMessage) -> Option<CommId> {
        let ids = message.ids().reversed();
        if ids.local == CommId::default() {
            return self.by_request.get(&(peer, ids.remote)).copied();
        }
        let connection = self.connections.get(&ids.local)?;
        let knows_remote_id = !matches!(connection.state, State::RequestSent | State::LookupSent);
        let ids_match = !knows_remote_id || connection.ids == ids;
        (connection.peer == peer && ids_match).then_some(ids.local)
    }

    fn receive_unknown(&mut self, now: Instant, peer: A, mad: Mad) {
        let stale = match &mad.message {
            CmMessage::Req(request) => {
                self.end_stale_connection(now, peer, request.guid, request.qpn)
            }
            CmMessage::SidrReq(_) => false,
            _ => {
                return self
                    .outputs
                    .extend(mad.rejection().map(|mad| CmOutput::Send(peer, mad)));
            }
        };
        let id = self.fresh_id();
        let mut connection = Connection::passive(id, peer, self.guid, &mad);
        self.by_request.insert((peer, connection.ids.remote), id);
        if stale {
            let step = &mut Step {
                now,
                outputs: &mut self.outputs,
            };
            let _ = connection.reject(step, RejectReason::STALE_CONNECTION, Padded::default());
        } else {
            self.outputs.push_back(CmOutput::Request(id, peer, mad));
        }
        self.store(now, connection);
    }

    /// Handles a peer's offer of a QP that is already in one of our connections. Ends that
    /// connection, and returns whether to reject the offer as stale. An offer with a different GUID
    /// is not stale: the QP number has passed from a dead process to a new one.
    fn end_stale_connection(&mut self, now: Instant, peer: A, guid: u64, qpn: Qpn) -> bool {
        let Some(&id) = self.by_remote_qp.get(&(peer, qpn)) else {
            return false;
        };
        let is_stale = self.connections[&id].remote_guid == Some(guid);
        if is_stale {
            // A connection that is not established cannot be disconnected, and will time out.
            let _ = self.disconnect(now, id);
        } else {
            let _ = self.update(now, id, Connection::peer_died);
        }
        is_stale
    }

    fn start(&mut self, now: Instant, peer: A, message: CmMessage, modifier: u32) -> CommId {
        let step = &mut Step {
            now,
            outputs: &mut self.outputs,
        };
        let connection = Connection::active(step, peer, self.guid, message, modifier);
        let id = connection.ids.local;
        self.store(now, connection);
        id
    }

    fn fresh_id(&mut self) -> CommId {
        loop {
            let wraps = self.latest_id == *self.id_range.end();
            self.latest_id = if wraps {
                *self.id_range.start()
            } else {
                self.latest_id + 1
            };
            let id = CommId(self.latest_id);
            if id != CommId::default() && !self.connections.contains_key(&id) {
                return id;
            }
        }
    }

    /// Applies `change` to a connection, and updates the indexes to match.
    fn update<T>(
        &mut self,
        now: Instant,
        id: CommId,
        change: impl FnOnce(&mut Connection<A>, &mut Step<'_, A>) -> T,
    ) -> Result<T, WrongState> {
        let mut connection = self.connections.remove(&id).ok_or(WrongState)?;
        if let Some(deadline) = connection.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        if let Some(qp) = connection.held_qp() {
            self.by_remote_qp.remove(&qp);
        }
        if let Some(process) = connection.awaited_process() {
            self.liveness.remove(process, id);
        }
        let result = change(
            &mut connection,
            &mut Step {
                now,
                outputs: &mut self.outputs,
            },
        );
        self.store(now, connection);
        Ok(result)
    }

    fn store(&mut self, now: Instant, connection: Connection<A>) {
        let id = connection.ids.local;
        let crowded = self.connections.len() >= LINGER_LIMIT;
        if connection.state == State::Closed || (connection.state == State::Answered && crowded) {
            let request = (connection.peer, connection.ids.remote);
            if self.by_request.get(&request) == Some(&id) {
                self.by_request.remove(&request);
            }
            return;
        }
        if let Some(deadline) = connection.deadline {
            self.deadlines.insert((deadline, id));
        }
        if let Some(qp) = connection.held_qp() {
            self.by_remote_qp.insert(qp, id);
        }
        if let Some(process) = connection.awaited_process() {
            self.liveness.insert(now, process, id);
        }
        self.connections.insert(id, connection);
    }
}
