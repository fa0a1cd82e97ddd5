//! The socket protocol by which checked processes on one host ask each other for evidence.
//!
//! Each process listens on a socket that is named after its QP number block. A query is one message
//! on a new connection, and the answer is one message back.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::finding::Stack;
use super::peer_evidence::{PeerEvidence, PeerQuery};
use softverbs_model::QpnBlock;
use softverbs_os::poller::Poller;
use softverbs_os::socket::{Connection, Listener, Name};
use softverbs_os::{inspect, lock};

/// How long to wait for the other process, which may have much debug information to read.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How often to check, while waiting, whether the other process has been stopped by a signal.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The longest message, in bytes.
const MAX_LEN: usize = 128 << 10;

fn name(block: QpnBlock) -> Name {
    Name::new(format_args!(
        "check/{}/{}",
        env!("CARGO_PKG_VERSION"),
        block.0
    ))
}

/// Sends a query and waits for the answer. Returns `None` if the QP's process is not being checked,
/// has exited or is stopped.
pub fn ask(query: &PeerQuery) -> Option<PeerEvidence<Stack>> {
    let connection = Connection::to(&name(query.qpn().block())).ok()?;
    send(&connection, query)?;
    receive(&connection)
}

fn send(connection: &Connection, message: &impl Serialize) -> Option<()> {
    connection
        .send(&postcard::to_stdvec(message).ok()?, &[])
        .ok()
}

fn receive<T: DeserializeOwned>(connection: &Connection) -> Option<T> {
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

/// The sockets on which this process accepts queries, one for each of its QP number blocks.
#[derive(Default)]
pub struct QueryListener(Mutex<Vec<(QpnBlock, Listener)>>);

impl QueryListener {
    pub fn open(&self, block: QpnBlock, poller: &Poller) {
        let mut listeners = lock(&self.0);
        if listeners.iter().all(|(open, _)| *open != block) {
            let listener = Listener::bind(&name(block)).ok();
            let listener = listener.filter(|new| poller.add(new, 0).is_ok());
            listeners.extend(listener.map(|new| (block, new)));
        }
    }

    /// Closes the sockets, because other processes may now be given the same blocks.
    pub fn close(&self) {
        lock(&self.0).clear();
    }

    /// Answers every query that is waiting.
    pub fn serve(&self, answer: impl Fn(&PeerQuery) -> PeerEvidence<Stack>) {
        let next = || lock(&self.0).iter().find_map(|(_, at)| at.accept().ok()?);
        while let Some(connection) = next() {
            receive(&connection).and_then(|query| send(&connection, &answer(&query)));
        }
    }
}
