//! Signs that a process on the wire has died: those that we get, and the one that we give for others.

use std::sync::{Arc, Weak};

use softverbs_model::{Gid, Qpn};
use softverbs_os::Fd;
use softverbs_os::socket::Name;
use softverbs_roce::cm::Mad;
use softverbs_roce::packet::Packet;

use super::datagram::GENERAL_SERVICES;
use crate::link::Links;

/// What found the port closed.
#[derive(Debug)]
pub enum Bounce<'a> {
    Message(&'a Mad),
    /// A packet for this QP.
    Packet(Qpn),
}

/// Takes the signs, on the engine's thread. It is the connection manager.
pub trait DeathWatch: Send + Sync {
    /// No process at `remote` has the port open.
    fn bounced(&self, local: Gid, remote: Gid, bounce: Bounce<'_>);
    /// A process of this host has left a port that we share.
    fn departed(&self);
}

fn name_of(guid: u64) -> Name {
    Name::new(format_args!("guid/{guid:x}"))
}

impl Links {
    pub(crate) fn watch_deaths(&self, watch: Weak<dyn DeathWatch>) {
        self.wire.death_watch.get_or_init(|| watch);
    }

    /// Shows this host's processes that the connection manager with this GUID lives, even while it is
    /// stopped, until the result is dropped.
    pub(crate) fn claim_guid(guid: u64) -> Option<Fd> {
        name_of(guid).claim().ok()
    }

    /// Any process on the port may get a probe, and speaks for one that is gone.
    pub(super) fn answer_probe(&self, local: Gid, remote: Gid, probe: &Mad, guid: u64) {
        if !self.device.identity.probe().is_claimed(&name_of(guid))
            && let Some(refusal) = probe.rejection()
        {
            self.send_mad(local, remote, &refusal);
        }
    }

    /// Takes the start of a datagram that an ICMP error has brought back.
    pub(super) fn report_bounce(&self, local: Gid, remote: Gid, quoted: &[u8]) {
        // The quote may end anywhere, and a packet ends on a word.
        let quoted = &quoted[..quoted.len() / 4 * 4];
        let (Some(watch), Ok(packet)) = (self.death_watch(), Packet::parse(quoted)) else {
            return;
        };
        if packet.header.destination != GENERAL_SERVICES {
            watch.bounced(local, remote, Bounce::Packet(packet.header.destination));
        } else if let Ok(mad) = Mad::parse(packet.payload) {
            watch.bounced(local, remote, Bounce::Message(&mad));
        }
    }

    pub(super) fn report_departure(&self) {
        self.death_watch().inspect(|watch| watch.departed());
    }

    fn death_watch(&self) -> Option<Arc<dyn DeathWatch>> {
        self.wire.death_watch.get()?.upgrade()
    }
}
