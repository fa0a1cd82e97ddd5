//! One UDP port for many processes, any of which may stop or die.
//!
//! Each process, or *member*, has its own `SO_REUSEPORT` socket, and a BPF program steers each datagram
//! to the member that claims it. So no member receives for another, and a stopped one fills only its
//! own buffer. Any member can rebuild the program from the [member table](super::member_table).
//!
//! The BPF program selects a socket by its index in the kernel's array (`SO_ATTACH_REUSEPORT_CBPF` in
//! socket(7)). No call reports that index, and when a socket closes, the last one takes its index. So a
//! member finds its own by sending a probe to each index, and probes again when its connection to
//! another member hangs up. The few datagrams that reach the wrong member meanwhile are forwarded over
//! those connections.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::member_table::{MemberId, MemberTable, PortNames};
use super::{Addressee, Receive, ReceiveBuffer, Socket, Transmit, steering};
use crate::socket::{LocalConnection, LocalListener};
use crate::{Fd, random, stable_hash};
use softverbs_model::{Gid, QpnBlock};
use softverbs_roce::IpUdpHeader;

/// After a change, a member probes at once, and again after each of these delays. A dying process's
/// connections may close before its UDP socket does, and probes can be lost.
const REPROBE_DELAYS: [Duration; 4] = [
    Duration::from_millis(1),
    Duration::from_millis(10),
    Duration::from_millis(100),
    Duration::from_millis(1000),
];
/// An unclaimed datagram makes a member read the member table again, but not more often than this.
const TABLE_REREAD_PERIOD: Duration = Duration::from_millis(10);
/// The buffer size for a forwarded datagram, which exceeds the longest RoCE packet.
const MAX_FORWARDED: usize = 4352;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JoinError {
    #[error("processes of another fabric hold it")]
    OtherFabric,
    #[error("another user, another program or the kernel's own RoCE holds it")]
    Taken,
    #[error("{}", std::io::Error::from(*.0))]
    Os(#[from] Errno),
}

/// This process as a member of a shared UDP port.
#[derive(Debug)]
pub struct PortMember {
    socket: Arc<Socket>,
    id: MemberId,
    names: PortNames,
    listener: LocalListener,
    /// An epoll set that is readable when [`PortMember::process_events`] has work.
    events: Arc<Fd>,
    peers: Vec<OtherMember>,
    member_table: MemberTable,
    /// When the member table was read, or `None` if another member has joined since.
    table_read_at: Option<Instant>,
    /// The index of our socket, and the name that publishes it.
    index: Option<(u32, Fd)>,
    claims: BTreeMap<Addressee, Fd>,
    /// When to probe again, and how many of the [`REPROBE_DELAYS`] have passed.
    next_probe: Option<(Instant, usize)>,
    has_lost_peer: bool,
}

#[derive(Debug)]
struct OtherMember {
    connection: LocalConnection,
    /// A member that connects to us sends its id as its first message.
    id: Option<MemberId>,
}

/// The header of a forwarded datagram, which carries the fields of its IP and UDP headers.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct ForwardHeader {
    source: [u8; 16],
    port: [u8; 2],
    traffic_class: u8,
    hop_limit: u8,
    flow_label: [u8; 4],
}

impl PortMember {
    /// Binds `local`, which this user's other processes of the same fabric may have bound too. The
    /// caller must pass each received datagram that it cannot use to [`PortMember::intercept`].
    pub fn join(
        local: SocketAddr,
        fabric: &str,
        claims: impl IntoIterator<Item = Addressee>,
    ) -> Result<Self, JoinError> {
        let id = stable_hash(fabric) << 32 | random() >> 32;
        let names = PortNames::new(local);
        // The name is bound before the table is read, so that if two join at once, one sees the other.
        let listener = LocalListener::bind(&names.member(id))?;
        let member_table = names.read();
        if member_table
            .members
            .iter()
            .any(|other| other >> 32 != id >> 32)
        {
            return Err(JoinError::OtherFabric);
        }
        let socket = Socket::unicast(local).map_err(|errno| match errno {
            Errno::ADDRINUSE => JoinError::Taken,
            other => other.into(),
        })?;
        let create = || rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC);
        let mut member = Self {
            socket: Arc::new(socket),
            id,
            names,
            listener,
            events: Arc::new(Fd::open(create)?),
            peers: Vec::new(),
            member_table,
            table_read_at: None,
            index: None,
            claims: BTreeMap::new(),
            next_probe: None,
            has_lost_peer: false,
        };
        member.watch(&member.listener.0)?;
        for other in member.member_table.members.clone() {
            member.connect_to(other);
        }
        for addressee in claims {
            member.add_claim(addressee)?;
        }
        member.steer();
        member.send_probes(0);
        // On loopback the probes have arrived by now, so steering works before any peer learns our QP
        // numbers.
        let (socket, mut receive_buffer) = (Arc::clone(&member.socket), ReceiveBuffer::default());
        while member.index.is_none()
            && let Some(batch) = socket.receive(&mut receive_buffer)
        {
            for (envelope, datagram) in batch.datagrams() {
                member.intercept(&envelope, datagram);
            }
        }
        Ok(member)
    }

    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// The caller must call [`PortMember::process_events`] when this descriptor is readable, and at the
    /// [deadline](PortMember::deadline).
    pub fn events(&self) -> &Arc<Fd> {
        &self.events
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_probe.map(|(at, _)| at)
    }

    /// Steers the datagrams for `addressees` to our socket, even if another member has claimed them.
    pub fn claim(&mut self, addressees: &[Addressee]) -> Result<(), Errno> {
        let before = self.claims.len();
        let outcome = addressees.iter().try_for_each(|it| self.add_claim(*it));
        if self.claims.len() > before {
            self.steer();
        }
        outcome
    }

    fn add_claim(&mut self, addressee: Addressee) -> Result<(), Errno> {
        if let Entry::Vacant(entry) = self.claims.entry(addressee) {
            entry.insert(self.names.claim(self.id, addressee).claim()?);
        }
        Ok(())
    }

    pub fn release(&mut self, addressees: &[Addressee]) {
        let released = addressees.iter().filter_map(|it| self.claims.remove(it));
        if released.count() > 0 {
            self.steer();
        }
    }

    /// Handles a datagram if it is a probe, or forwards it if another member claims it. Returns whether
    /// it did either.
    pub fn intercept(&mut self, envelope: &IpUdpHeader, datagram: &[u8]) -> bool {
        if let Some((index, member)) = steering::parse_probe(datagram) {
            if member == self.id {
                self.probe_arrived(index);
            }
            return true;
        }
        let Some(addressees) = Addressee::of(datagram) else {
            return false;
        };
        if addressees.iter().any(|it| self.claims.contains_key(it)) {
            return false;
        }
        self.accept();
        if self.peers.is_empty() {
            return false;
        }
        if self
            .table_read_at
            .is_none_or(|read| read.elapsed() > TABLE_REREAD_PERIOD)
        {
            self.steer();
        }
        let owner = addressees
            .iter()
            .find_map(|it| self.member_table.owner(*it));
        let Some(peer) = owner.and_then(|owner| self.connect_to(owner)) else {
            return false;
        };
        let header = ForwardHeader {
            source: Gid::from(envelope.source.ip()).0,
            port: envelope.source.port().to_ne_bytes(),
            traffic_class: envelope.traffic_class,
            hop_limit: envelope.hop_limit,
            flow_label: envelope.flow_label.to_ne_bytes(),
        };
        // If the member's buffer is full, the datagram is lost, as it would be on its UDP socket.
        let _ = (peer.connection).send(&[header.as_bytes(), datagram].concat(), &[]);
        true
    }

    /// Accepts new members, handles those that have left, and returns the datagrams that others have
    /// forwarded.
    pub fn process_events(&mut self) -> Vec<(IpUdpHeader, Vec<u8>)> {
        self.accept();
        let mut forwarded = Vec::new();
        let (before, local) = (self.peers.len(), self.socket.local());
        self.peers
            .retain_mut(|peer| peer.read(local, &mut forwarded));
        if self.peers.len() < before {
            self.has_lost_peer = true;
            self.steer();
            self.send_probes(0);
        } else if let Some((at, past)) = self.next_probe {
            if at <= Instant::now() {
                self.send_probes(past);
            }
        } else if !forwarded.is_empty() {
            // Forwarded datagrams suggest that the BPF program has the wrong index for us.
            self.steer();
            self.send_probes(REPROBE_DELAYS.len() - 1);
        }
        forwarded
    }

    /// Whether a member has left since the last call.
    pub fn take_departure(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_peer)
    }

    fn accept(&mut self) {
        while let Ok(Some(connection)) = self.listener.accept() {
            self.add_peer(connection, None);
            self.table_read_at = None;
        }
    }

    /// The connection to another member, which is made if there is none.
    fn connect_to(&mut self, id: MemberId) -> Option<&OtherMember> {
        if id != self.id && self.peers.iter().all(|peer| peer.id != Some(id)) {
            let connection = LocalConnection::to(&self.names.member(id)).ok()?;
            let _ = connection.send(self.id.as_bytes(), &[]);
            self.add_peer(connection, Some(id));
        }
        self.peers.iter().find(|peer| peer.id == Some(id))
    }

    fn add_peer(&mut self, connection: LocalConnection, id: Option<MemberId>) {
        if self.watch(&connection).is_ok() {
            self.peers.push(OtherMember { connection, id });
        }
    }

    fn watch(&self, fd: impl std::os::fd::AsFd) -> Result<(), Errno> {
        use rustix::event::epoll::{EventData, EventFlags, add};
        add(&self.events, fd, EventData::new_u64(0), EventFlags::IN)
    }

    /// Sends a probe to each index that could be ours, and schedules the next round. `past` counts the
    /// rounds since the last change.
    fn send_probes(&mut self, past: usize) {
        let below = match self.index {
            Some((index, _)) => index,
            // Sockets can outlive their names for a moment.
            None if past == 0 => self.member_table.members.len() as u32 + 4,
            None => QpnBlock::COUNT.into(),
        };
        let envelope = IpUdpHeader::new(self.socket.local(), self.socket.local());
        for index in 0..below {
            let probe = steering::probe(index, self.id);
            let _ = self.socket.send(&envelope, &probe, probe.len());
        }
        let pause = REPROBE_DELAYS.get(past).filter(|_| below > 0);
        self.next_probe = pause.map(|pause| (Instant::now() + *pause, past + 1));
    }

    /// Records that the probe for `index` has reached us. The kernel gives a probe for an index past
    /// the end of its array to any socket, so our index is the lowest that arrives. Indexes only ever
    /// fall, so a late probe cannot mislead.
    fn probe_arrived(&mut self, index: u32) {
        if self.index.as_ref().is_none_or(|(known, _)| index < *known)
            && let Ok(name) = self.names.index(self.id, index).claim()
        {
            self.index = Some((index, name));
            self.steer();
        }
    }

    /// Installs the BPF program for the current member table. Another member may do the same
    /// concurrently, so a member that finds afterwards that the table has changed installs it again.
    fn steer(&mut self) {
        const ATTEMPTS: usize = 16;
        let default = self.index.as_ref().map_or(0, |(index, _)| *index);
        self.member_table = self.names.read();
        for _ in 0..ATTEMPTS {
            let members = self.member_table.members.len() as u32;
            // If this fails, the kernel spreads datagrams by their source, and members forward them.
            let _ = steering::install(&self.socket, &self.member_table.table(), default, members);
            let installed = std::mem::replace(&mut self.member_table, self.names.read());
            if installed == self.member_table {
                break;
            }
        }
        self.table_read_at = Some(Instant::now());
    }
}

impl OtherMember {
    /// Reads this member's messages, and returns whether it is still connected.
    fn read(&mut self, local: SocketAddr, forwarded: &mut Vec<(IpUdpHeader, Vec<u8>)>) -> bool {
        let mut buffer = [0; MAX_FORWARDED];
        loop {
            let message = match self.connection.receive(&mut buffer) {
                Ok((message, _)) => message,
                Err(errno) => return errno == Errno::AGAIN,
            };
            match ForwardHeader::ref_from_prefix(message) {
                Ok((header, datagram)) => {
                    let ip = IpAddr::from(Ipv6Addr::from(header.source)).to_canonical();
                    let source = SocketAddr::new(ip, u16::from_ne_bytes(header.port));
                    let envelope = IpUdpHeader {
                        traffic_class: header.traffic_class,
                        hop_limit: header.hop_limit,
                        flow_label: u32::from_ne_bytes(header.flow_label),
                        ..IpUdpHeader::new(source, local)
                    };
                    forwarded.push((envelope, datagram.to_vec()));
                }
                Err(_) => self.id = MemberId::read_from_bytes(message).ok(),
            }
        }
    }
}
