//! The listeners and the unfinished connections of a process, for `softverbs ps`.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Gid;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// The most ids of one process that are shown.
pub const SHOWN: usize = 64;

const WORDS: usize = size_of::<CmId>() / 8;

#[derive(FromBytes)]
#[repr(C)]
pub struct CmIds([[AtomicU64; WORDS]; SHOWN]);

/// What a CM id is waiting for. The number 0 marks an empty slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, TryFromBytes, Immutable)]
#[repr(u16)]
pub enum CmState {
    Listening = 1,
    /// Its request has not been answered.
    Connecting,
    /// The program has not taken the event of a peer's request.
    Queued,
    /// The program has taken the request, and has neither accepted nor rejected it.
    Requested,
    /// The program has accepted, and the peer has not confirmed.
    Accepted,
    /// The peer has accepted, and the program has not taken that event or called `rdma_establish`.
    Responded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, TryFromBytes, Immutable)]
#[repr(C)]
pub struct CmId {
    /// Tells it from the process's other ids, past and present.
    pub key: u64,
    /// When it entered its state, on [`softverbs_os::clock`].
    pub since: u64,
    /// The source's and the destination's, with IPv4 mapped into IPv6.
    ips: [[u8; 16]; 2],
    ports: [u16; 2],
    pub state: CmState,
    /// The value of `enum rdma_port_space`.
    pub port_space: u16,
}

impl CmId {
    pub fn new(key: u64, state: CmState, port_space: u16, ends: [Option<SocketAddr>; 2]) -> Self {
        Self {
            key,
            since: 0,
            ips: ends.map(|end| end.map_or([0; 16], |it| Gid::from(it.ip()).0)),
            ports: ends.map(|end| end.map_or(0, |it| it.port())),
            state,
            port_space,
        }
    }

    fn end(&self, at: usize) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ips[at]).to_canonical(), self.ports[at])
    }

    pub fn source(&self) -> SocketAddr {
        self.end(0)
    }

    pub fn destination(&self) -> Option<SocketAddr> {
        (self.state != CmState::Listening).then(|| self.end(1))
    }
}

impl CmIds {
    pub fn set(&self, slot: usize, id: Option<CmId>) {
        let words: [u64; WORDS] = id.map_or([0; WORDS], |id| zerocopy::transmute!(id));
        for (shared, word) in self.0[slot].iter().zip(words) {
            shared.store(word, Relaxed);
        }
    }

    /// The ids, oldest first.
    pub fn get(&self) -> Vec<CmId> {
        let slots = self
            .0
            .iter()
            .map(|slot| slot.each_ref().map(|word| word.load(Relaxed)));
        let mut ids: Vec<_> = slots
            .flat_map(|words| CmId::try_read_from_bytes(words.as_bytes()).ok())
            .collect();
        ids.sort_by_key(|id| id.key);
        ids
    }
}
