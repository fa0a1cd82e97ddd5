//! One look at the devices of this user's processes.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use super::Filter;
use crate::Failure;
use softverbs_device::live::{self, Device, Qp, Unreadable};
use softverbs_model::{Qpn, QpnBlock};
use softverbs_os::identity::{ProcessIdentity, ProcessTag};
use softverbs_os::procfs::{self, RunState};

/// A device, and the process that has it open.
pub struct Seen {
    pub pid: u32,
    pub name: String,
    pub activity: RunState,
    pub device: Device,
    /// Its network namespace, in which its QP numbers mean something.
    network: u64,
}

pub struct Look {
    pub time: Instant,
    /// Those that the filter takes, and all that could be their peers.
    pub seen: Vec<Seen>,
    pub unreadable: Vec<(u32, Unreadable)>,
    by_block: HashMap<(u64, QpnBlock), usize>,
    /// The blocks that are claimed in each network namespace, by anyone.
    claimed: HashMap<u64, HashSet<String>>,
}

/// What has become of a QP number of this host.
pub enum Whereabouts<'a> {
    /// Its process is out of sight, or it belongs to an XRC domain.
    Unknown,
    NoProcess,
    NoQp(&'a Seen),
    At(&'a Seen, &'a Qp),
}

impl Look {
    pub fn take(filter: &Filter) -> Result<Self, Failure> {
        let cannot = |why: &dyn std::fmt::Display| Failure::Look(why.to_string());
        let me = ProcessIdentity::new(QpnBlock(0)).map_err(|error| cannot(&error))?;
        let mut look = Self {
            time: Instant::now(),
            seen: Vec::new(),
            unreadable: Vec::new(),
            by_block: HashMap::new(),
            claimed: HashMap::new(),
        };
        for pid in procfs::pids().map_err(|error| cannot(&format!("/proc: {error}")))? {
            let devices = live::devices_of(pid).unwrap_or_else(|why| {
                look.unreadable.push((pid, why));
                Vec::new()
            });
            for found in devices {
                if filter.fabric().is_some_and(|fabric| !found.is_on(fabric)) {
                    continue;
                }
                let (task, network) = (&found.task, found.task.namespace("net"));
                let claimed = look.claimed.entry(network).or_default();
                // A table that lacks its own block was read too early, or through a dying process.
                if !claimed.contains(&found.block().0.to_string()) {
                    claimed.extend(task.socket_names("block/"));
                }
                (look.by_block).insert((network, found.block()), look.seen.len());
                look.seen.push(Seen {
                    pid,
                    name: task.name(),
                    activity: task.activity(),
                    device: found.read(&me),
                    network,
                });
            }
        }
        Ok(look)
    }

    /// Finds a QP of the host that `from` is on.
    pub fn find(&self, from: &Seen, qpn: Qpn) -> Whereabouts<'_> {
        let Some(seen) = self.by_block(from, qpn.block()) else {
            let is_claimed =
                |block: QpnBlock| self.claimed[&from.network].contains(&block.0.to_string());
            return match is_claimed(from.device.holder.block()) && !is_claimed(qpn.block()) {
                true => Whereabouts::NoProcess,
                false => Whereabouts::Unknown,
            };
        };
        (seen.qp(qpn)).map_or(Whereabouts::NoQp(seen), |qp| Whereabouts::At(seen, qp))
    }

    /// Finds a device of the host that `from` is on.
    pub fn holder(&self, from: &Seen, holder: ProcessTag) -> Option<&Seen> {
        (self.by_block(from, holder.block())).filter(|seen| seen.device.holder == holder)
    }

    fn by_block(&self, from: &Seen, block: QpnBlock) -> Option<&Seen> {
        Some(&self.seen[*self.by_block.get(&(from.network, block))?])
    }
}

impl Seen {
    pub fn qp(&self, qpn: Qpn) -> Option<&Qp> {
        let qps = &self.device.qps;
        Some(&qps[qps.binary_search_by_key(&qpn, |qp| qp.qpn).ok()?])
    }

    pub fn is_stopped(&self) -> bool {
        self.activity != RunState::Running
    }
}
