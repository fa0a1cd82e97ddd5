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

use crate::arena::counters::Counters;

/// Holds the paths of the commands' sockets, as `PATH` would: one run may be inside another.
pub const VARIABLE: &str = "SOFTVERBS_INTERNAL_JOB";

/// How often a command whose backlog is full is tried.
const TRIES: usize = 100;

/// The first byte of a message. The spec of a fault follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Armed = 1,
    Fired,
    Opened,
    Carried,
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
        self.send(news, &injection.to_string(), &[]);
    }

    pub fn show(&self, arena: &Arena) {
        self.send(News::Opened, "", &[arena.file().as_fd()]);
    }

    /// Closing a device wipes its counters, perhaps before the command has looked at them.
    pub fn report_close(&self, arena: &Arena) {
        if !self.0.is_empty() && Counters::of(arena).has_carried() {
            self.send(News::Carried, "", &[]);
        }
    }

    /// News that is lost can only leave a requirement unmet.
    fn send(&self, news: News, text: &str, files: &[BorrowedFd<'_>]) {
        for name in &self.0 {
            let message = [&[news as u8], text.as_bytes()].concat();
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
