//! What `softverbs ps` shows of a process whose calls go to the system's libraries.
//!
//! An adapter's queues cannot be read from outside. So a [`StatusWriter`] follows the events, and keeps a
//! [`StatusPage`] for each device in a memfd, which `ps` opens through `/proc`. That works on a stopped
//! process too. A reader takes no lock, so what it reads may be a mix of two moments.

mod writer;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::writer::StatusWriter;

/// The name of each page's memfd. It has the version of the layout.
pub const FILE_NAME: &str = "softverbs-status-1";

/// The most QPs of one device that are shown.
const MAX_QPS: usize = 1 << 15;

#[derive(FromBytes)]
#[repr(C)]
pub struct StatusPage {
    device: Shared<{ size_of::<DeviceStatus>() / 8 }>,
    /// How many entries of `qps` have ever been used.
    qp_count: AtomicU64,
    qps: [Shared<{ size_of::<QpStatus>() / 8 }>; MAX_QPS],
}

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct DeviceStatus {
    /// Padded with zeros.
    name: [u8; 64],
    /// The first of its GIDs and LIDs, padded with zeros.
    pub gids: [[u8; 16]; 32],
    pub lids: [u16; 4],
    /// How many contexts are open.
    pub contexts: u64,
}

/// The states, types and opcodes have the verbs' numbers. An entry that no QP has is all zeros.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpStatus {
    pub qpn: u32,
    pub qp_type: u32,
    pub state: u32,
    pub peer: u32,
    pub peer_gid: [u8; 16],
    pub peer_lid: u32,
    pub sq_psn: u32,
    pub rq_psn: u32,
    pub send_capacity: u32,
    /// Counts posts, and wraps around.
    pub posted: u32,
    /// The requests whose completions have not been polled, and how many at the end of those are unsignaled.
    pub outstanding: u32,
    pub unsignaled: u32,
    pub oldest_opcode: u32,
    pub oldest_id: u64,
    pub oldest_time: u64,
    /// The requests since RESET that take a receive at the peer.
    pub messages: u64,
    /// It is 0 for a QP that has an SRQ, or no receive queue.
    pub receive_capacity: u32,
    /// The status of the first failed completion, or 0.
    pub error: u32,
    pub error_time: u64,
    pub receives_posted: u64,
    pub receives_polled: u64,
    /// Bytes, and requests or receives. A peer's reads and writes are not seen.
    pub sent: [u64; 2],
    pub received: [u64; 2],
}

/// A plain value, as words that another process may read at any time.
#[derive(FromBytes)]
#[repr(C)]
struct Shared<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Shared<WORDS> {
    #[inline]
    fn store(&self, value: &(impl IntoBytes + Immutable)) {
        for (word, bytes) in self.0.iter().zip(value.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
    }

    fn load<T: FromBytes>(&self) -> T {
        let words = self.0.each_ref().map(|word| word.load(Relaxed));
        T::read_from_bytes(words.as_bytes()).unwrap_or_else(|_| T::new_zeroed())
    }
}

impl StatusPage {
    pub fn device(&self) -> DeviceStatus {
        self.device.load()
    }

    pub fn qps(&self) -> impl Iterator<Item = QpStatus> {
        let used = self.qps.iter().take(self.qp_count.load(Relaxed) as usize);
        used.map(Shared::load::<QpStatus>)
            .filter(|qp| qp.qp_type != 0)
    }
}

impl DeviceStatus {
    pub fn name(&self) -> String {
        String::from_utf8_lossy(&self.name)
            .trim_end_matches('\0')
            .into()
    }
}
