//! How checked processes of one host ask each other for their side of a finding.
//!
//! Each listens under the block of its QP numbers. A question is one message on a new connection, and
//! so is its answer.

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

/// How long the other end may take. It may have much debug information to read.
const PATIENCE: Duration = Duration::from_secs(10);
/// How soon it is noticed that the other end is stopped.
const GLANCE: Duration = Duration::from_millis(20);
const MAX_LEN: usize = 128 << 10;

fn name(block: QpnBlock) -> Name {
    Name::new(format_args!(
        "check/{}/{}",
        env!("CARGO_PKG_VERSION"),
        block.0
    ))
}

/// Gives nothing if the process is not checked, is gone, or is stopped.
pub fn ask(question: &PeerQuery) -> Option<PeerEvidence<Stack>> {
    let connection = Connection::to(&name(question.qpn().block())).ok()?;
    send(&connection, question)?;
    receive(&connection)
}

fn send(connection: &Connection, message: &impl Serialize) -> Option<()> {
    connection
        .send(&postcard::to_stdvec(message).ok()?, &[])
        .ok()
}

fn receive<T: DeserializeOwned>(connection: &Connection) -> Option<T> {
    let (deadline, mut buffer) = (Instant::now() + PATIENCE, vec![0; MAX_LEN]);
    loop {
        connection.wait_until(Instant::now() + GLANCE);
        match connection.receive(&mut buffer) {
            Err(Errno::AGAIN)
                if Instant::now() < deadline && !inspect::is_stopped(connection.pid()) => {}
            received => return postcard::from_bytes(received.ok()?.0).ok(),
        }
    }
}

/// The place where this process takes questions, for each of its devices.
#[derive(Default)]
pub struct QueryListener(Mutex<Vec<(QpnBlock, Listener)>>);

impl QueryListener {
    pub fn open(&self, block: QpnBlock, poller: &Poller) {
        let mut desk = lock(&self.0);
        if desk.iter().all(|(open, _)| *open != block) {
            let listener = Listener::bind(&name(block)).ok();
            let listener = listener.filter(|new| poller.add(new, 0).is_ok());
            desk.extend(listener.map(|new| (block, new)));
        }
    }

    /// The blocks may now go to other processes.
    pub fn close(&self) {
        lock(&self.0).clear();
    }

    /// Answers all who wait.
    pub fn serve(&self, answer: impl Fn(&PeerQuery) -> PeerEvidence<Stack>) {
        let next = || lock(&self.0).iter().find_map(|(_, at)| at.accept().ok()?);
        while let Some(connection) = next() {
            receive(&connection).and_then(|question| send(&connection, &answer(&question)));
        }
    }
}
