//! Accepting connections to this process's block, and sorting them by their first message.
//!
//! Any user of the host can connect. Only a caller that we [share](super::sharing) with is believed
//! about which block it has.

use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use softverbs_model::QpnBlock;
use softverbs_os::identity::ProcessTag;
use softverbs_os::socket::{Files, LocalConnection};
use softverbs_os::{Doing, lock, log};

use super::message::{Hello, MAX_LEN};
use super::{ACCEPT_AGAIN, Fabric, Message, Peer, State};
use crate::link::Links;
use crate::runtime::engine::{Task, Watched};

/// How many connections of other users are turned away before the engine does other work.
const REFUSALS_AT_ONCE: usize = 1024;

/// How many connections other users may keep open to us. Each of their processes needs two, and
/// together they get at most a quarter of the program's descriptors.
fn most_foreign_connections() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 4).min(4 * u64::from(QpnBlock::COUNT)) as usize
}

impl Fabric {
    /// Accepts connections and reads their first messages, and nothing after those. Any thread may do it.
    pub(super) fn run_admission(self: &Arc<Self>) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        let state = &mut *lock(&self.state);
        if !self.accept_all(&links, state) {
            let again = Instant::now() + ACCEPT_AGAIN;
            (state.alarm).set(&links.device.engine, again, Arc::downgrade(self) as _);
        }
        for stranger in std::mem::take(&mut state.strangers) {
            // The buffer is on the heap, since this may be a thread of the program's with a small stack.
            let first = (stranger.receive(&mut vec![0; MAX_LEN]))
                .map(|(bytes, files)| (Message::decode(bytes), files));
            match first {
                Ok((Some(Message::Hello(hello)), files)) if hello.fabric == self.id => {
                    state.take_offer(&links, stranger, hello, files);
                }
                Ok((Some(Message::Unshared { fabric, block }), _)) if fabric == self.id => {
                    state.add_caller(&links, stranger, QpnBlock(block));
                }
                Ok((Some(Message::Packets { fabric }), _)) if fabric == self.id => {
                    state.packet_calls.push(Arc::clone(&stranger));
                    links.device.engine.soon(Arc::downgrade(self) as _);
                }
                // Another version learns of that from the number in front of the answer.
                Ok(_) => drop(stranger.send(&Message::OtherFabric.encode(), &[])),
                Err(Errno::AGAIN) => state.strangers.push(stranger),
                Err(Errno::PIPE) => {}
                Err(errno) => links.device.log().warn(
                    log::kind("greet"),
                    format_args!("cannot greet a peer: {errno}"),
                ),
            }
        }
    }

    /// Returns whether the listener's backlog is now empty.
    fn accept_all(self: &Arc<Self>, links: &Links, state: &mut State) -> bool {
        let Some((listener, sharing)) = &state.listening else {
            return true;
        };
        let warn = |error: softverbs_model::Error| {
            links.device.log().warn(log::kind(error.dedup_key()), error);
            false
        };
        let mut refusals = 0;
        while refusals < REFUSALS_AT_ONCE {
            let connection = match listener.accept_any_user().doing("accept a peer") {
                Ok(Some(connection)) => connection,
                Ok(None) => return true,
                Err(error) => return warn(error),
            };
            let waiting = state.strangers.len() + state.packet_calls.len();
            if !sharing.is_own_user(connection.credentials())
                && waiting + state.callers.len() + links.packet_connections()
                    >= most_foreign_connections()
            {
                let text = "a process of another user is turned away: such peers may take only a \
                            quarter of the descriptors that `ulimit -n` allows";
                links
                    .device
                    .log()
                    .warn(log::kind("foreign connections"), text);
                refusals += 1;
                continue;
            }
            match (links.device.engine).watch(Arc::new(connection), Arc::downgrade(self) as _) {
                Ok(watched) => state.strangers.push(watched),
                Err(error) => return warn(error),
            }
        }
        false
    }
}

impl State {
    /// Takes a call that has brought the caller's arena.
    fn take_offer(
        &mut self,
        links: &Links,
        connection: Watched<Arc<LocalConnection>>,
        hello: Hello,
        files: Files,
    ) {
        let (block, caller) = (ProcessTag(hello.holder).block(), connection.credentials());
        let known = self.known(block).filter(|peer| !peer.has_hung_up());
        let Some(sharing) = self.sharing() else {
            return;
        };
        let is_own_user = sharing.is_own_user(caller);
        match known {
            // The two calls have crossed, and we stand by our own offer.
            Some(peer) if is_own_user && !peer.is_unshared() => {
                peer.answer(links, connection, hello, files);
            }
            None if sharing.accepts(caller) => {
                let peer = Peer::new(links.this.clone(), block);
                let replaced = self.peers.insert(block, Arc::clone(&peer));
                self.departing.extend(replaced);
                peer.answer(links, connection, hello, files);
            }
            _ => {
                self.add_caller(links, connection, block);
                // A caller that changes back to our user must not get an offer after this refusal.
                if is_own_user && block != links.device.block() && self.known(block).is_none() {
                    self.call(links, block, |_, _| false);
                }
            }
        }
    }

    /// Takes a call on which no descriptors will pass. The caller says that it has `block`.
    fn add_caller(
        &mut self,
        links: &Links,
        connection: Watched<Arc<LocalConnection>>,
        block: QpnBlock,
    ) {
        if block != links.device.block() && (1..=QpnBlock::COUNT).contains(&block.0) {
            let caller = Peer::new(links.this.clone(), block);
            caller.answer_unshared(links, connection);
            self.callers.push(caller);
        }
    }
}

/// Runs when the listener or a new connection has input, and after a `setuid`.
impl Task for Fabric {
    fn run(&self) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        let mut state = lock(&self.state);
        state.alarm.rang();
        state.sharing();
        drop(state);
        links.fabric.run_admission();

        let mut state = lock(&self.state);
        let calls = std::mem::take(&mut state.packet_calls);
        if calls.is_empty() {
            return;
        }
        // A caller may have refused our arena. Our QPs must move to packets before its first is read.
        let undecided = state.peers.values().filter(|peer| peer.is_awaited());
        let undecided = Vec::from_iter(undecided.cloned());
        drop(state);
        undecided.iter().for_each(|peer| peer.run());
        (calls.into_iter()).for_each(|connection| links.receive_packets_from(connection));
    }
}
