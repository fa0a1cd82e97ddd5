//! What the processes of a job tell the command that has a requirement of it.
//!
//! Each piece of news is one message on a new connection, which waits in the kernel even if its
//! sender is killed. A device's arena is sent too, and the command reads the counters itself.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use softverbs_model::injection::Injection;
use softverbs_os::arena::Arena;
use softverbs_os::socket::{LocalConnection, SocketName};
use softverbs_os::wait::Backoff;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arena::counters::Counters;

/// Holds the paths of the commands' sockets, as `PATH` would: one run may be inside another.
pub const VARIABLE: &str = "SOFTVERBS_INTERNAL_JOB";

/// How often a command whose backlog is full is tried.
const TRIES: usize = 100;

/// The first byte of a message. The spec of a fault follows it, or a [`Traffic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Armed = 1,
    Fired,
    Opened,
    Carried,
}

/// The payload bytes that one device has carried so far.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Traffic {
    /// The inode of its arena.
    device: u64,
    sent: u64,
    received: u64,
}

impl Traffic {
    /// Returns `None` if the device has carried no message, not even an empty one.
    fn of(arena: &Arena) -> Option<Self> {
        let counters = Some(Counters::of(arena)).filter(Counters::has_carried)?;
        Some(Self {
            device: rustix::fs::fstat(arena.file()).ok()?.st_ino,
            sent: counters.sent_bytes,
            received: counters.received_bytes,
        })
    }
}

#[derive(Debug)]
pub struct Job(Vec<SocketName>);

impl Default for Job {
    fn default() -> Self {
        let paths = std::env::var_os(VARIABLE);
        let paths = paths.iter().flat_map(std::env::split_paths);
        Self(
            paths
                .filter_map(|path| SocketName::at(&path).ok())
                .collect(),
        )
    }
}

impl Job {
    pub fn tell(&self, news: News, injection: &Injection) {
        self.send(news, injection.to_string().as_bytes(), &[]);
    }

    pub fn show(&self, arena: &Arena) {
        self.send(News::Opened, &[], &[arena.file().as_fd()]);
    }

    /// Closing a device wipes its counters, perhaps before the command has looked at them.
    pub fn report_close(&self, arena: &Arena) {
        if !self.0.is_empty()
            && let Some(traffic) = Traffic::of(arena)
        {
            self.send(News::Carried, traffic.as_bytes(), &[]);
        }
    }

    /// News that is lost can only leave a requirement unmet.
    fn send(&self, news: News, body: &[u8], files: &[BorrowedFd<'_>]) {
        for name in &self.0 {
            let message = [&[news as u8], body].concat();
            let mut backoff = Backoff::default();
            let attempt = || LocalConnection::to(name)?.send(&message, files);
            (0..TRIES)
                .take_while(|_| matches!(attempt(), Err(Errno::AGAIN | Errno::TOOMANYREFS)))
                .for_each(|_| backoff.sleep());
        }
    }
}

pub use tally::Tally;

mod tally;
