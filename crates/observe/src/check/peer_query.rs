//! The socket protocol by which checked processes on one host ask each other for evidence.
//!
//! On our device a QP number says which process has the QP, and each process listens under its blocks of
//! numbers. On the system's adapters it does not, so each listens under a name of its own and all are asked.
//! A query is one message on a new connection, and the answer is one message back.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::finding::Stack;
use super::peer_evidence::{PeerEvidence, PeerQuery};
use softverbs_model::QpnBlock;
use softverbs_os::poller::Poller;
use softverbs_os::socket::{LocalConnection, LocalListener, SocketName};
use softverbs_os::{inspect, lock};

/// How long to wait for the other process, which may have much debug information to read.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How often to check, while waiting, whether the other process has been stopped by a signal.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The longest message, in bytes.
const MAX_LEN: usize = 128 << 10;

/// Where a process takes queries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Block(QpnBlock),
    System,
}

const PREFIX: &str = concat!("check/", env!("CARGO_PKG_VERSION"), "/");

/// The evidence, if the process has or had the QP, and whether the QP is live.
pub type Reply = Option<(PeerEvidence<Stack>, bool)>;

fn ask_at(name: &SocketName, query: &PeerQuery) -> Reply {
    let connection = LocalConnection::to(name).ok()?;
    send(&connection, query)?;
    receive(&connection)?
}

/// Asks the process that has the QP's block. There is no reply if that is not being checked, has exited or
/// is stopped.
pub fn ask_block(query: &PeerQuery) -> Reply {
    ask_at(
        &SocketName::new(format_args!("{PREFIX}{}", query.qpn().block().0)),
        query,
    )
}

/// Asks the other processes that are checked on the system's adapters, one at a time.
pub fn ask_system(query: &PeerQuery, listener: &QueryListener) -> impl Iterator<Item = Reply> {
    let own = listener.tag.to_string();
    let tags = SocketName::all_under(&format!("{PREFIX}system/")).into_iter();
    let others = tags.filter(move |tag| *tag != own);
    others.map(|tag| {
        ask_at(
            &SocketName::new(format_args!("{PREFIX}system/{tag}")),
            query,
        )
    })
}

fn send(connection: &LocalConnection, message: &impl Serialize) -> Option<()> {
    connection
        .send(&postcard::to_stdvec(message).ok()?, &[])
        .ok()
}

fn receive<T: DeserializeOwned>(connection: &LocalConnection) -> Option<T> {
    let (deadline, mut buffer) = (Instant::now() + TIMEOUT, vec![0; MAX_LEN]);
    loop {
        connection.wait_until(Instant::now() + STOP_CHECK_INTERVAL);
        match connection.receive(&mut buffer) {
            Err(Errno::AGAIN)
                if Instant::now() < deadline && !inspect::is_stopped(connection.pid()) => {}
            received => return postcard::from_bytes(received.ok()?.0).ok(),
        }
    }
}

/// The sockets on which this process accepts queries.
pub struct QueryListener {
    listeners: Mutex<Vec<(Place, LocalListener)>>,
    /// Names this process on the system's adapters. Its id would not, since containers share a network.
    tag: u64,
}

impl QueryListener {
    pub fn new() -> Self {
        Self {
            listeners: Mutex::default(),
            tag: softverbs_os::random(),
        }
    }

    pub fn open(&self, place: Place, poller: &Poller) {
        let mut listeners = lock(&self.listeners);
        if listeners.iter().all(|(open, _)| *open != place) {
            let name = match place {
                Place::Block(block) => SocketName::new(format_args!("{PREFIX}{}", block.0)),
                Place::System => SocketName::new(format_args!("{PREFIX}system/{}", self.tag)),
            };
            let listener = LocalListener::bind(&name).ok();
            let listener = listener.filter(|new| poller.add(new, 0).is_ok());
            listeners.extend(listener.map(|new| (place, new)));
        }
    }

    /// Closes the sockets, because other processes may now be given the same QP numbers.
    pub fn close(&self) {
        lock(&self.listeners).clear();
    }

    /// Answers every query that is waiting.
    pub fn serve(&self, answer: impl Fn(&PeerQuery) -> Reply) {
        let next = || {
            lock(&self.listeners)
                .iter()
                .find_map(|(_, at)| at.accept().ok()?)
        };
        while let Some(connection) = next() {
            receive(&connection).and_then(|query| send(&connection, &answer(&query)));
        }
    }
}
