//! Finding out that a process on the wire has died, and answering probes for one of this host that has.

use std::sync::{Arc, Weak};

use softverbs_model::{Gid, Qpn};
use softverbs_os::Fd;
use softverbs_os::socket::SocketName;
use softverbs_roce::cm::Mad;
use softverbs_roce::packet::Packet;

use super::datagram::GENERAL_SERVICES;
use crate::link::Links;

/// What an ICMP "port unreachable" error was about.
#[derive(Debug)]
pub enum Bounce<'a> {
    Message(&'a Mad),
    /// A packet for this QP.
    Packet(Qpn),
}

/// The connection manager, which is told of possible deaths on the engine's thread.
pub trait PeerDeathHandler: Send + Sync {
    /// No process at `remote` has the port open.
    fn bounced(&self, local: Gid, remote: Gid, bounce: Bounce<'_>);
    /// A process of this host has left a port that we share.
    fn departed(&self);
}

fn name_of(guid: u64) -> SocketName {
    SocketName::new(format_args!("guid/{guid:x}"))
}

impl Links {
    pub(crate) fn set_death_handler(&self, watch: Weak<dyn PeerDeathHandler>) {
        self.wire.death_handler.get_or_init(|| watch);
    }

    /// Shows this host's processes that the connection manager with this GUID lives, even while it is
    /// stopped, until the result is dropped.
    pub(crate) fn claim_guid(guid: u64) -> Option<Fd> {
        name_of(guid).claim().ok()
    }

    /// Rejects a probe for a connection manager that is gone. Any process on the port may get the probe.
    pub(super) fn answer_probe(&self, local: Gid, remote: Gid, probe: &Mad, guid: u64) {
        if !self.device.identity.probe().is_claimed(&name_of(guid))
            && let Some(refusal) = probe.rejection()
        {
            self.send_mad(local, remote, &refusal);
        }
    }

    /// Takes the start of a datagram that an ICMP error has brought back.
    pub(super) fn report_icmp_error(&self, local: Gid, remote: Gid, quoted: &[u8]) {
        // The quote may end anywhere, and a packet ends on a word.
        let quoted = &quoted[..quoted.len() / 4 * 4];
        let (Some(watch), Ok(packet)) = (self.death_handler(), Packet::parse(quoted)) else {
            return;
        };
        if packet.header.destination != GENERAL_SERVICES {
            watch.bounced(local, remote, Bounce::Packet(packet.header.destination));
        } else if let Ok(mad) = Mad::parse(packet.payload) {
            watch.bounced(local, remote, Bounce::Message(&mad));
        }
    }

    pub(super) fn report_departure(&self) {
        self.death_handler().inspect(|watch| watch.departed());
    }

    fn death_handler(&self) -> Option<Arc<dyn PeerDeathHandler>> {
        self.wire.death_handler.get()?.upgrade()
    }
}
