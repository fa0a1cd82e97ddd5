//! One UDP port for many processes, any of which may stop or die.
//!
//! Each has its own `SO_REUSEPORT` socket, and a BPF program gives each datagram to the socket of
//! the process that claims it. So no process works for another, and a stopped one fills only its own
//! buffer. Any member can rebuild the program from the [roster](super::roster).
//!
//! The program names sockets by their index in the kernel's array. No call tells that index, and
//! when a socket closes, the last one moves into its place. So a member finds its own by sending a
//! probe to each index, and does so again when a connection to another member hangs up. The few
//! datagrams that go astray meanwhile are forwarded over those connections.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::roster::{MemberId, Names, Roster};
use super::{Addressee, Inbox, Receive, Socket, Transmit, steering};
use crate::socket::{Connection, Listener};
use crate::{Fd, random, stable_hash};
use softverbs_model::{Gid, QpnBlock};
use softverbs_roce::IpUdpHeader;

/// After a change, a member looks at once, and again after each of these pauses: a dying process's
/// connections may close before its UDP socket does, and probes can be lost.
const SECOND_LOOKS: [Duration; 4] = [
    Duration::from_millis(1),
    Duration::from_millis(10),
    Duration::from_millis(100),
    Duration::from_millis(1000),
];
/// A datagram that seems to be nobody's has the roster read again, but not more often than this.
const ROSTER_PERIOD: Duration = Duration::from_millis(10);
/// More than the longest RoCE packet.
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

/// This process's share in a port.
#[derive(Debug)]
pub struct Member {
    socket: Arc<Socket>,
    id: MemberId,
    names: Names,
    listener: Listener,
    /// Readable when [`Member::attend`] has work.
    events: Arc<Fd>,
    peers: Vec<Peer>,
    roster: Roster,
    /// When the roster was read, unless someone has joined since.
    roster_read: Option<Instant>,
    /// The index of our socket, and the name that publishes it.
    index: Option<(u32, Fd)>,
    claims: BTreeMap<Addressee, Fd>,
    /// When to probe again, and how many of the second looks are past.
    next_look: Option<(Instant, usize)>,
    has_lost_peer: bool,
}

#[derive(Debug)]
struct Peer {
    connection: Connection,
    /// One who connects to us says it in its first message.
    id: Option<MemberId>,
}

/// What precedes a forwarded datagram.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Forwarded {
    source: [u8; 16],
    port: [u8; 2],
    traffic_class: u8,
    hop_limit: u8,
    flow_label: [u8; 4],
}

impl Member {
    /// Binds `local`, alone or beside this user's other processes of the same fabric. From then on,
    /// show each datagram of the socket to [`Member::heed`].
    pub fn join(
        local: SocketAddr,
        fabric: &str,
        claims: impl IntoIterator<Item = Addressee>,
    ) -> Result<Self, JoinError> {
        let id = stable_hash(fabric) << 32 | random() >> 32;
        let names = Names::new(local);
        // The name comes before the socket, so that of two who join at once, one sees the other.
        let listener = Listener::bind(&names.member(id))?;
        let roster = names.read();
        if roster.members.iter().any(|other| other >> 32 != id >> 32) {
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
            roster,
            roster_read: None,
            index: None,
            claims: BTreeMap::new(),
            next_look: None,
            has_lost_peer: false,
        };
        member.watch(&member.listener.0)?;
        for other in member.roster.members.clone() {
            member.call(other);
        }
        for addressee in claims {
            member.add_claim(addressee)?;
        }
        member.steer();
        member.look(0);
        // On loopback the probes have come by now, so we can be found before anyone hears of us.
        let (socket, mut inbox) = (Arc::clone(&member.socket), Inbox::default());
        while member.index.is_none()
            && let Some(batch) = socket.receive(&mut inbox)
        {
            for (envelope, datagram) in batch.datagrams() {
                member.heed(&envelope, datagram);
            }
        }
        Ok(member)
    }

    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    /// Call [`Member::attend`] when this gets input, and at the [deadline](Member::deadline).
    pub fn events(&self) -> &Arc<Fd> {
        &self.events
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_look.map(|(at, _)| at)
    }

    /// Has the datagrams for `addressees` come to our socket, even if another member has claimed them.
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

    /// Takes a datagram that we have no use for, if it is a probe or another member's.
    pub fn heed(&mut self, envelope: &IpUdpHeader, datagram: &[u8]) -> bool {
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
            .roster_read
            .is_none_or(|read| read.elapsed() > ROSTER_PERIOD)
        {
            self.steer();
        }
        let owner = addressees.iter().find_map(|it| self.roster.owner(*it));
        let Some(peer) = owner.and_then(|owner| self.call(owner)) else {
            return false;
        };
        let header = Forwarded {
            source: Gid::from(envelope.source.ip()).0,
            port: envelope.source.port().to_ne_bytes(),
            traffic_class: envelope.traffic_class,
            hop_limit: envelope.hop_limit,
            flow_label: envelope.flow_label.to_ne_bytes(),
        };
        // A member with no room for it loses it, as it would from its own socket.
        let _ = (peer.connection).send(&[header.as_bytes(), datagram].concat(), &[]);
        true
    }

    /// Meets new members, notices those who left, and returns what others have forwarded.
    pub fn attend(&mut self) -> Vec<(IpUdpHeader, Vec<u8>)> {
        self.accept();
        let mut forwarded = Vec::new();
        let (before, local) = (self.peers.len(), self.socket.local());
        self.peers
            .retain_mut(|peer| peer.read(local, &mut forwarded));
        if self.peers.len() < before {
            self.has_lost_peer = true;
            self.steer();
            self.look(0);
        } else if let Some((at, past)) = self.next_look {
            if at <= Instant::now() {
                self.look(past);
            }
        } else if !forwarded.is_empty() {
            // Perhaps the program has the wrong index for us.
            self.steer();
            self.look(SECOND_LOOKS.len() - 1);
        }
        forwarded
    }

    /// Whether [`Member::attend`] has seen a member leave since this was last asked.
    pub fn take_departure(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_peer)
    }

    fn accept(&mut self) {
        while let Ok(Some(connection)) = self.listener.accept() {
            self.add_peer(connection, None);
            self.roster_read = None;
        }
    }

    /// The connection to another member, which is made if there is none.
    fn call(&mut self, id: MemberId) -> Option<&Peer> {
        if id != self.id && self.peers.iter().all(|peer| peer.id != Some(id)) {
            let connection = Connection::to(&self.names.member(id)).ok()?;
            let _ = connection.send(self.id.as_bytes(), &[]);
            self.add_peer(connection, Some(id));
        }
        self.peers.iter().find(|peer| peer.id == Some(id))
    }

    fn add_peer(&mut self, connection: Connection, id: Option<MemberId>) {
        if self.watch(&connection).is_ok() {
            self.peers.push(Peer { connection, id });
        }
    }

    fn watch(&self, fd: impl std::os::fd::AsFd) -> Result<(), Errno> {
        use rustix::event::epoll::{EventData, EventFlags, add};
        add(&self.events, fd, EventData::new_u64(0), EventFlags::IN)
    }

    /// Sends a probe to each index that could be ours.
    fn look(&mut self, past: usize) {
        let below = match self.index {
            Some((index, _)) => index,
            // Sockets can outlive their names for a moment.
            None if past == 0 => self.roster.members.len() as u32 + 4,
            None => QpnBlock::COUNT.into(),
        };
        let envelope = IpUdpHeader::new(self.socket.local(), self.socket.local());
        for index in 0..below {
            let probe = steering::probe(index, self.id);
            let _ = self.socket.send(&envelope, &probe, probe.len());
        }
        let pause = SECOND_LOOKS.get(past).filter(|_| below > 0);
        self.next_look = pause.map(|pause| (Instant::now() + *pause, past + 1));
    }

    /// A probe for an index past the array's end goes to any socket. So ours is the lowest that
    /// has come, and since sockets only move down, that holds over all time.
    fn probe_arrived(&mut self, index: u32) {
        if self.index.as_ref().is_none_or(|(known, _)| index < *known)
            && let Ok(name) = self.names.index(self.id, index).claim()
        {
            self.index = Some((index, name));
            self.steer();
        }
    }

    /// Installs the program that the roster calls for. Another member may do the same at the same
    /// time, so whoever finds afterwards that the roster has changed does it again.
    fn steer(&mut self) {
        const ATTEMPTS: usize = 16;
        let default = self.index.as_ref().map_or(0, |(index, _)| *index);
        self.roster = self.names.read();
        for _ in 0..ATTEMPTS {
            let members = self.roster.members.len() as u32;
            // Without a program the kernel spreads datagrams by their source, and we forward.
            let _ = steering::install(&self.socket, &self.roster.table(), default, members);
            let installed = std::mem::replace(&mut self.roster, self.names.read());
            if installed == self.roster {
                break;
            }
        }
        self.roster_read = Some(Instant::now());
    }
}

impl Peer {
    /// Takes its messages, and says whether it is still there.
    fn read(&mut self, local: SocketAddr, forwarded: &mut Vec<(IpUdpHeader, Vec<u8>)>) -> bool {
        let mut buffer = [0; MAX_FORWARDED];
        loop {
            let message = match self.connection.receive(&mut buffer) {
                Ok((message, _)) => message,
                Err(errno) => return errno == Errno::AGAIN,
            };
            match Forwarded::ref_from_prefix(message) {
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
