//! Which processes this one shares its memory with.
//!
//! A process shares only while it is dumpable and acts as the user who opened the device, and only with
//! that user's other processes that share too. With all others it exchanges no descriptor: RC, UC and
//! XRC use [packets on a local socket](crate::link::udp), and datagrams and the connection manager use
//! messages on the peer's connection.
//!
//! Each end decides without waiting for the other, from names and credentials that the kernel keeps.
//! The two can disagree only if one has just changed its user or become undumpable. Then the one that
//! has offered its arena gets [`Message::Unshared`] in answer, and moves its
//! QPs to packets. No request has gone through memory by then, since that needs the other's arena.
//!
//! Processes that have exchanged arenas look once more, when the first QP is connected
//! ([`Peer::settle_on_memory`]). That outcome lasts for as long as both processes do.

use std::sync::Arc;

use rustix::io::Errno;
use softverbs_model::{QpnBlock, Result};
use softverbs_os::credentials::{self, Credentials};
use softverbs_os::socket::{self, Files, LocalListener, SocketName};
use softverbs_os::{Doing, Fd};

use super::{Message, Peer};
use crate::link::Links;

#[derive(Debug)]
pub(super) struct Sharing {
    /// The user who opened the device.
    user: u32,
    /// The user whom callers see in the credentials of our listener.
    listening_user: u32,
    is_willing: bool,
    /// The name that tells the user's other processes that this one is willing.
    name: Option<Fd>,
}

fn name(user: u32, block: QpnBlock) -> SocketName {
    SocketName::new(format_args!("shares/{user}/{}", block.0))
}

impl Sharing {
    pub fn new(links: &Links) -> Result<Self> {
        let user = socket::user();
        let is_willing = credentials::is_dumpable()
            && links.device.memory_grant.works()
            && Credentials::are_reported();
        let name = match is_willing.then(|| name(user, links.device.block()).claim()) {
            // The block's last owner may not have closed all its sockets yet.
            Some(Err(Errno::ADDRINUSE)) | None => None,
            Some(name) => Some(name.doing("announce the choice of link")?),
        };
        Ok(Self {
            user,
            listening_user: user,
            is_willing,
            name,
        })
    }

    /// Stops sharing with new peers, for good, if the program has changed its user or become
    /// undumpable.
    pub fn review(&mut self, listener: &LocalListener) {
        let user = socket::user();
        if user != self.user || !credentials::is_dumpable() {
            (self.is_willing, self.name) = (false, None);
        }
        if user != self.listening_user && listener.renew_credentials().is_ok() {
            self.listening_user = user;
        }
    }

    /// Whether the process with these credentials was of the user who opened the device.
    pub fn is_own_user(&self, peer: Credentials) -> bool {
        peer.were_of(self.user)
    }

    /// Whether to share with a new peer that has offered its arena.
    pub fn accepts(&self, peer: Credentials) -> bool {
        self.is_willing && self.is_own_user(peer) && !peer.are_outdated()
    }

    /// Whether to offer our arena to a new peer. Its name is only a hint, since anyone can claim one.
    pub fn offers(&self, links: &Links, block: QpnBlock, peer: Credentials) -> bool {
        self.accepts(peer)
            && links
                .device
                .identity
                .probe()
                .is_claimed(&name(self.user, block))
    }
}

impl Links {
    /// Acts on the few messages that are taken from any user, and drops all others.
    pub(super) fn receive_unshared(&self, from: &Arc<Peer>, message: Message) {
        match &message {
            Message::Datagram(datagram) if datagram.is_plausible(self) => {}
            Message::Service(_) => self.read_local_packets(),
            // The openers of an XRC domain tell each other of its events, even if they are undumpable.
            Message::TargetEvents { .. } if from.is_of_this_user() => {}
            Message::XrcServer { .. } => {}
            // It has worked on our arena before it changed its user.
            Message::Doorbell(_) if from.access().is_some() => {}
            _ => return,
        }
        self.with_handler(|handler| handler.receive(from, message, Files::new()));
    }
}
