//! Finding the other processes of this host, with no daemon and no files.
//!
//! A process claims a block of QP numbers by listening on an abstract socket named after it. So a QP
//! number says whom to call, and the name is free again the moment its process dies.

mod assist;
mod message;
mod peer;
mod room;
pub mod staging;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use assist::Assisting;
pub use message::{Attend, Message};
pub use peer::{Enclosure, Peer, Presence};

use self::message::{Hello, MAX_LEN};
use crate::Device;
use crate::engine::{Alarm, Engine, Task, Watched};
use softverbs_model::{Error, Gid, QpnBlock, Result};
use softverbs_os::identity::ProcessTag;
use softverbs_os::socket::{self, Connection, Files, Listener, Name};
use softverbs_os::{Doing, lock, log, random, stable_hash};
use softverbs_roce::cm::Mad;

/// How soon to accept again after running out of descriptors.
pub const ACCEPT_AGAIN: Duration = Duration::from_millis(50);

/// Something that takes [`Message::Service`], on the engine's thread.
pub trait Service: Send + Sync {
    fn receive(&self, from: &Arc<Peer>, bytes: &[u8]);
    /// The peer has died or closed the device. All its messages have been received.
    fn peer_gone(&self, peer: &Arc<Peer>);
    /// Takes a management datagram that came to QP 1 on the wire.
    fn receive_from_host(&self, local: Gid, remote: Gid, mad: Mad);
}

fn block_name(block: QpnBlock) -> Name {
    Name::new(format_args!("block/{}", block.0))
}

/// Claims a free block. It is a random one, so that a dead process's QP numbers stay dead for long.
pub fn claim_block() -> Result<(QpnBlock, Listener)> {
    let first = random() as usize % usize::from(QpnBlock::COUNT);
    for block in QpnBlock::all()
        .skip(first)
        .chain(QpnBlock::all().take(first))
    {
        match Listener::bind(&block_name(block)) {
            Err(Errno::ADDRINUSE) => {}
            other => return Ok((block, other.doing("listen on a socket")?)),
        }
    }
    Err(Error::Exhausted {
        what: "open devices and XRC domains on a host",
        limit: QpnBlock::COUNT.into(),
    })
}

/// This process's connections to the others.
#[derive(Debug)]
pub struct Fabric {
    device: Weak<Device>,
    /// A hash of the fabric's name.
    id: u64,
    own: Arc<Peer>,
    /// Whether peers need to keep our page file.
    shares_pages: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    listener: Option<Watched<Listener>>,
    /// Accepted connections that have not said hello yet.
    strangers: Vec<Watched<Connection>>,
    peers: HashMap<QpnBlock, Arc<Peer>>,
    /// Peers whose block has a new owner, until their last messages have been read.
    departing: Vec<Arc<Peer>>,
    alarm: Alarm,
}

impl Fabric {
    pub fn new(device: Weak<Device>, name: &str, own: Arc<Peer>) -> Arc<Self> {
        Arc::new(Self {
            device,
            id: stable_hash(name),
            own,
            shares_pages: false.into(),
            state: Mutex::default(),
        })
    }

    pub fn listen(self: &Arc<Self>, engine: &Engine, listener: Listener) -> Result<()> {
        let mut state = lock(&self.state);
        state.listener = Some(engine.watch(listener, Arc::downgrade(self) as _)?);
        Ok(())
    }

    /// Hangs up on everybody, and frees the block.
    pub fn leave(&self) {
        let state = std::mem::take(&mut *lock(&self.state));
        state.peers.values().for_each(|peer| peer.hang_up());
    }

    /// A name that only this user's processes on this fabric use.
    pub fn name(&self, name: fmt::Arguments<'_>) -> Name {
        Name::new(format_args!("{}/{:016x}/{name}", socket::user(), self.id))
    }

    /// The process that has `block`. A new one is sent our arena; nothing waits for its answer.
    ///
    /// If there is none, or it cannot be called, the peer is [`Presence::Gone`] from the start.
    pub fn peer(&self, block: QpnBlock) -> Arc<Peer> {
        if block == self.own.block() {
            return Arc::clone(&self.own);
        }
        let mut state = lock(&self.state);
        if let Some(peer) = state.known(block) {
            return peer;
        }
        let peer = Peer::new(self.device.clone(), block);
        if let Some(device) = self.device.upgrade()
            && peer.call(&device, &block_name(block))
        {
            state.peers.insert(block, Arc::clone(&peer));
        }
        peer
    }

    /// This process and every one that has called it or been called.
    pub fn peers(self: &Arc<Self>) -> Vec<Arc<Peer>> {
        self.run_admission();
        lock(&self.state)
            .peers
            .values()
            .chain([&self.own])
            .cloned()
            .collect()
    }

    /// Tells connected peers that a region may lie on shared pages from now on.
    pub fn begin_sharing(&self) {
        if !self.shares_pages.swap(true, SeqCst) {
            let peers = Vec::from_iter(lock(&self.state).peers.values().cloned());
            peers.iter().for_each(|peer| peer.send_grant());
        }
    }

    /// Names a lock's holder for a message.
    pub fn describe(&self, holder: ProcessTag) -> String {
        match lock(&self.state)
            .peers
            .get(&holder.block())
            .and_then(|peer| peer.pid())
        {
            Some(pid) => format!("process {pid}"),
            None => format!("the process that has QP {}", holder.block().qpn(0)),
        }
    }

    fn forget(&self, peer: &Arc<Peer>) {
        let mut state = lock(&self.state);
        state.departing.retain(|other| !Arc::ptr_eq(other, peer));
        if state
            .peers
            .get(&peer.block())
            .is_some_and(|other| Arc::ptr_eq(other, peer))
        {
            state.peers.remove(&peer.block());
        }
    }

    fn hello(&self, device: &Device) -> Message {
        Message::Hello(Hello {
            fabric: self.id,
            holder: device.identity.tag().0,
            guard: device.door.guard(),
        })
    }

    /// Accepts connections and reads their hellos, and nothing after those. Any thread may do it.
    fn run_admission(self: &Arc<Self>) {
        let Some(device) = self.device.upgrade() else {
            return;
        };
        let state = &mut *lock(&self.state);
        while let Some(listener) = &state.listener {
            let accepted = listener
                .accept()
                .doing("accept a peer")
                .and_then(|connection| {
                    connection
                        .map(|connection| {
                            device.engine.watch(connection, Arc::downgrade(self) as _)
                        })
                        .transpose()
                });
            match accepted {
                Ok(Some(connection)) => state.strangers.push(connection),
                Ok(None) => break,
                Err(error) => {
                    device.log().warn(log::kind(error.dedup_key()), error);
                    state.alarm.set(
                        &device.engine,
                        Instant::now() + ACCEPT_AGAIN,
                        Arc::downgrade(self) as _,
                    );
                    break;
                }
            }
        }
        for stranger in std::mem::take(&mut state.strangers) {
            match stranger
                .receive(&mut [0; MAX_LEN])
                .map(|(bytes, files)| (Message::decode(bytes), files))
            {
                Ok((Some(Message::Hello(hello)), files)) if hello.fabric == self.id => {
                    self.admit(&device, state, stranger, hello, files);
                }
                // Another version learns of that from the number in front of the answer.
                Ok(_) => drop(stranger.send(&Message::OtherFabric.encode(), &[])),
                Err(Errno::AGAIN) => state.strangers.push(stranger),
                Err(Errno::PIPE) => {}
                Err(errno) => device.log().warn(
                    log::kind("greet"),
                    format_args!("cannot greet a peer: {errno}"),
                ),
            }
        }
    }

    fn admit(
        &self,
        device: &Device,
        state: &mut State,
        connection: Watched<Connection>,
        hello: Hello,
        files: Files,
    ) {
        let block = ProcessTag(hello.holder).block();
        let peer = state
            .known(block)
            .filter(|peer| !peer.has_hung_up())
            .unwrap_or_else(|| {
                let peer = Peer::new(self.device.clone(), block);
                state
                    .departing
                    .extend(state.peers.insert(block, Arc::clone(&peer)));
                peer
            });
        peer.answer(device, connection, hello, files);
    }
}

impl State {
    /// The peer for `block`, unless it has died.
    fn known(&mut self, block: QpnBlock) -> Option<Arc<Peer>> {
        let peer = self.peers.get(&block)?;
        if !peer.is_gone() {
            return Some(Arc::clone(peer));
        }
        self.departing.extend(self.peers.remove(&block));
        None
    }
}

impl Task for Fabric {
    fn run(&self) {
        if let Some(device) = self.device.upgrade() {
            lock(&self.state).alarm.rang();
            device.fabric.run_admission();
        }
    }
}
