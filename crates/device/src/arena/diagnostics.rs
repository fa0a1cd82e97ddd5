//! What `softverbs ps` reads, beside the state that responders use.
//!
//! It is in the arena so that it can be read while its process is stopped. The device never reads it
//! to decide anything, and writes it only when an object changes, or a request waits or fails.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::cm_ids::CmIds;
use super::{pack, unpack};
use softverbs_os::identity::ProcessTag;
use softverbs_os::{clock, namespace};

/// A device, and the process that has it open.
#[derive(FromBytes)]
#[repr(C)]
pub struct DeviceInfo {
    /// The process id, as its own PID namespace knows it. It is written last, and an XRC domain has none.
    pub pid: AtomicU32,
    pub holder: AtomicU32,
    pub pid_namespace: AtomicU64,
    pub device: Text<8>,
    pub fabric: Text<512>,
    /// A verbs call that has been blocked for long.
    pub blocked: Remark<32>,
    pub cm: CmIds,
    pub sleepers: Sleepers,
}

/// For each thread that sleeps in `ibv_get_cq_event`, the number of its channel's socket. Threads beyond
/// the first 64 are left out.
#[derive(FromBytes)]
#[repr(C)]
pub struct Sleepers([AtomicU64; 64]);

impl Sleepers {
    /// Changes one entry from `old` to `new`, and returns whether there was one. A free entry is 0.
    pub fn replace(&self, old: u64, new: u64) -> bool {
        let mut same = self.0.iter().filter(|entry| entry.load(Relaxed) == old);
        same.any(|entry| entry.compare_exchange(old, new, Relaxed, Relaxed).is_ok())
    }

    pub fn has(&self, channel: u64) -> bool {
        self.0.iter().any(|entry| entry.load(Relaxed) == channel)
    }
}

impl DeviceInfo {
    pub fn publish(&self, holder: ProcessTag, device: &str, fabric: &str) {
        self.holder.store(holder.0, Relaxed);
        self.pid_namespace.store(namespace("pid"), Relaxed);
        self.device.set(device);
        self.fabric.set(fabric);
        self.pid.store(std::process::id(), Release);
    }

    /// Runs a call that `text` says is blocked. If several are, the last to start or end decides.
    pub fn while_blocked<T>(&self, text: impl Display, wait: impl FnOnce() -> T) -> T {
        self.blocked.set(text);
        let outcome = wait();
        self.blocked.text.clear();
        outcome
    }
}

/// What `softverbs ps` shows of one QP.
#[derive(FromBytes)]
#[repr(C)]
pub struct QpDiagnostics {
    pub send_capacity: AtomicU32,
    /// The arena lines of the send CQ, and of the count of send WQEs that polling has freed.
    pub send_cq: AtomicU32,
    pub retired: AtomicU32,
    /// The QP context's traffic counters when this QP was created.
    pub traffic_before: [AtomicU64; 4],
    pub retransmissions: AtomicU64,
    /// A [`Way`].
    pub way: AtomicU8,
    pub peer_gid: [AtomicU64; 2],
    pub wait: Wait,
    pub error: Remark<32>,
}

/// How a connected QP reaches its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    None,
    SharedMemory,
    /// On the wire, to a process of this host.
    Loopback,
    Wire,
    /// As packets on a Unix socket, to a process that shares no memory with this one.
    LocalSocket,
    /// One of the system's adapters. No arena has this: `softverbs ps` uses it for `--system`.
    Adapter,
}

/// Why a request was last refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Lock = 1,
    NoReceive,
    /// The responder does not take the packets, and the text says why.
    Absence,
    Unacknowledged,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Wait {
    /// The [`Obstacle`] or 0, and above it the request's number in the count of posts.
    request: AtomicU64,
    /// When that request was first refused.
    pub since: AtomicU64,
    pub id: AtomicU64,
    pub psn: AtomicU32,
    pub opcode: AtomicU8,
    pub absence: Text<20>,
}

impl Wait {
    /// Notes that request `number` is held up by `obstacle`.
    pub fn set(&self, number: u32, obstacle: Obstacle) {
        let (earlier, of) = unpack(self.request.load(Relaxed));
        if earlier == 0 || of != number {
            self.since.store(clock(), Relaxed);
        }
        self.request.store(pack(obstacle as u32, number), Release);
    }

    /// Notes that the request is no longer held up.
    pub fn clear(&self) {
        self.request.store(0, Relaxed);
    }

    /// What holds up request `number`, if anything.
    pub fn of(&self, number: u32) -> Option<Obstacle> {
        use Obstacle::*;
        let word = self.request.load(Acquire);
        let mut all = [Lock, NoReceive, Absence, Unacknowledged].into_iter();
        all.find(|obstacle| word == pack(*obstacle as u32, number))
    }
}

/// A text, and when it was written.
#[derive(FromBytes)]
#[repr(C)]
pub struct Remark<const WORDS: usize> {
    pub time: AtomicU64,
    pub text: Text<WORDS>,
}

impl<const WORDS: usize> Remark<WORDS> {
    #[cold]
    pub fn set(&self, text: impl Display) {
        self.time.store(clock(), Relaxed);
        self.text.set(text);
    }
}

/// A short text. Writers take no lock, and may be stopped or killed halfway, so a checksum tells whether
/// it is complete.
#[derive(FromBytes)]
#[repr(C)]
pub struct Text<const WORDS: usize> {
    len_and_checksum: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Text<WORDS> {
    /// As much of `text` as there is room for.
    pub fn fitting<'a>(&self, text: &'a str) -> &'a str {
        &text[..text.floor_char_boundary(8 * WORDS)]
    }

    pub fn set(&self, text: impl Display) {
        let text = text.to_string();
        let bytes = self.fitting(&text).as_bytes();
        for (word, chunk) in self.words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        let seal = pack(bytes.len() as u32, crc32fast::hash(bytes));
        self.len_and_checksum.store(seal, Release);
    }

    pub fn clear(&self) {
        self.len_and_checksum.store(0, Relaxed);
    }

    /// Returns `None` if the text is empty or incomplete.
    pub fn get(&self) -> Option<String> {
        let (len, checksum) = unpack(self.len_and_checksum.load(Acquire));
        let words = self.words.iter().map(|word| word.load(Relaxed));
        let bytes: Vec<_> = (words.flat_map(u64::to_ne_bytes).take(len as usize)).collect();
        let is_whole = len > 0 && crc32fast::hash(&bytes) == checksum;
        String::from_utf8(bytes).ok().filter(|_| is_whole)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_long_text_is_cut_between_characters() {
        let text = Text::<1>::new_zeroed();
        text.set("seven: é");
        assert_eq!(text.get().unwrap(), "seven: ");
    }

    #[test]
    fn a_text_whose_writer_stopped_halfway_is_not_shown() {
        let text = Text::<2>::new_zeroed();
        text.set("the first text");
        text.words[0].store(u64::from_ne_bytes(*b"a second"), Relaxed);
        assert_eq!(text.get(), None);
    }
}
