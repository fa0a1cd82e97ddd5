//! Whether this process has the descriptors and the address space for another peer. Those are needed
//! later, when there is no call to fail, so the call that names the peer checks first.

use softverbs_model::{AddressVector, DropReason, Qpn, QpnBlock, Result};
use softverbs_os::arena::Arena;
use softverbs_os::{Doing, lock};

use super::{Fabric, PeerState};
use crate::link::Links;

/// A peer's socket, its arena and the three files of its grant, and a socket and an arena for a call
/// of its own that crosses ours.
const DESCRIPTORS: usize = 7;

impl Fabric {
    /// Fails if there are no descriptors or address space for the process that has `block`.
    pub fn check_room(&self, block: QpnBlock) -> Result<()> {
        let Some(links) = self.links.upgrade().filter(|_| block != self.own.block()) else {
            return Ok(());
        };
        let known = lock(&self.state).known(block);
        match known
            .as_ref()
            .map(|peer| peer.state_for(&links.device.identity))
        {
            Some(PeerState::Here(view)) => view.arena.map_all(),
            _ => links.check_descriptors().and_then(|()| Arena::check_room()),
        }
    }
}

impl Links {
    /// As [`Fabric::check_room`], for a QP on either link.
    pub(crate) fn check_room(&self, address: &AddressVector, qpn: Qpn) -> Result<()> {
        match self.choose_link(address, qpn) {
            Ok(None) => self.fabric.check_room(qpn.block()),
            Err(DropReason::NoSocket(_)) => self.check_descriptors(),
            _ => Ok(()),
        }
    }

    fn check_descriptors(&self) -> Result<()> {
        let copies = (0..DESCRIPTORS).map(|_| self.device.arena.file().duplicate());
        let all: rustix::io::Result<Vec<_>> = copies.collect();
        all.map(drop).doing("open the descriptors for a peer")
    }
}
