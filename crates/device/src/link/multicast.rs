//! Multicast groups on one host.
//!
//! The processes that use multicast at all find and call each other. A sender then looks in each
//! one's arena for the QPs that are attached to the group.

use std::collections::HashSet;
use std::sync::{Mutex, OnceLock};

use softverbs_model::profile::require;
use softverbs_model::{Error, Gid, Qpn, QpnBlock, Result};
use softverbs_os::socket::SocketName;
use softverbs_os::{Doing, Fd, lock};

use super::Links;

#[derive(Debug, Default)]
pub(crate) struct Multicast {
    /// An abstract socket name, which tells later users of multicast to connect to this process.
    marker: OnceLock<Fd>,
    changing: Mutex<()>,
}

impl Links {
    fn multicast_name(&self, block: QpnBlock) -> SocketName {
        self.fabric.name(format_args!("multicast/{}", block.0))
    }

    /// Whether the process that has `block` has joined or sent to any group.
    pub(crate) fn uses_multicast(&self, block: QpnBlock) -> bool {
        self.device
            .identity
            .probe()
            .is_claimed(&self.multicast_name(block))
    }

    /// Connects to the other users of multicast. Each claims its name before it looks for theirs, so of
    /// any two at least one finds the other.
    pub(crate) fn meet_multicast_users(&self) -> Result<()> {
        if self.multicast.marker.get().is_some() {
            return Ok(());
        }
        let _changing = lock(&self.multicast.changing);
        if self.multicast.marker.get().is_none() {
            let marker = self
                .multicast_name(self.device.block())
                .claim()
                .doing("join the users of multicast")?;
            for block in QpnBlock::all().filter(|block| self.uses_multicast(*block)) {
                self.fabric.peer(block);
            }
            self.multicast.marker.get_or_init(|| marker);
        }
        Ok(())
    }

    pub(crate) fn attach(&self, group: Gid, qpn: Qpn) -> Result<()> {
        require!(self.device.limits().max_mcast_grp > 0, "multicast")?;
        if !self.is_wire_only() {
            self.meet_multicast_users()?;
        }
        let _changing = lock(&self.multicast.changing);
        let (groups, limits) = (&self.device.view().header().groups, self.device.limits());
        let others: HashSet<_> = groups
            .all()
            .map(|(gid, _)| gid)
            .filter(|gid| *gid != group)
            .collect();
        for (what, count, limit) in [
            ("multicast groups", others.len(), limits.max_mcast_grp),
            (
                "QPs in a multicast group",
                groups.members(group).count(),
                limits.max_mcast_qp_attach,
            ),
            (
                "multicast attachments",
                groups.all().count(),
                limits.max_total_mcast_qp_attach,
            ),
        ] {
            if count >= limit as usize {
                return Err(Error::Exhausted {
                    what,
                    limit: limit.into(),
                });
            }
        }
        groups.attach(group, qpn);
        self.join_on_wire(group);
        Ok(())
    }

    pub(crate) fn detach(&self, group: Gid, qpn: Qpn) {
        let _changing = lock(&self.multicast.changing);
        let groups = &self.device.view().header().groups;
        groups.detach(group, qpn);
        if groups.members(group).next().is_none() {
            self.leave_on_wire(group);
        }
    }
}
