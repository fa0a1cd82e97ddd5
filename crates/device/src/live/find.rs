//! Finding the open devices of this user's processes, with no help from them.
//!
//! Each has an engine, whose thread has a known name, and an arena, which `/proc` lets its user
//! open.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::arena::diagnostics::DeviceInfo;
use crate::arena::{Header, VERSION};
use softverbs_model::QpnBlock;
use softverbs_os::arena::Arena;
use softverbs_os::identity::ProcessTag;
use softverbs_os::procfs::ProcThread;

/// The name of an engine's thread, and of an arena's file.
const NAME: &str = "softverbs";

/// A device that a process has open.
#[derive(Debug)]
pub struct Found {
    pub task: ProcThread,
    pub(super) arena: Arena,
}

/// Why the devices of a process cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("/proc does not show its descriptors: it is not dumpable, or has more privileges")]
    Hidden,
    #[error("it runs another version of softverbs")]
    OtherVersion,
}

/// The devices that process `pid` has open. Another user's process seems to have none.
pub fn devices_of(pid: u32) -> Result<Vec<Found>, Unreadable> {
    let engines = ProcThread::named(pid, NAME);
    let Some(task) = engines.first() else {
        return Ok(Vec::new());
    };
    let files = match task.memfds(NAME) {
        Ok(files) => files,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(_) => return Err(Unreadable::Hidden),
    };
    let (own_pid, namespace) = (task.own_pid(), task.namespace("pid"));
    let (mut found, mut problem) = (Vec::<Found>::new(), None);
    // It holds the arenas of its peers too.
    for arena in files.filter_map(|file| Arena::attach(file).ok()) {
        let header = arena.header::<Header>();
        if ![0, VERSION].contains(&header.version.load(Acquire)) {
            problem = Some(Unreadable::OtherVersion);
            continue;
        }
        let is_own = header.about.pid.load(Acquire) == own_pid
            && [0, namespace].contains(&header.about.pid_namespace.load(Relaxed))
            && !header.liveness.is_dead();
        let task = task.clone();
        let device = Found { task, arena };
        if is_own && found.iter().all(|other| other.block() != device.block()) {
            found.push(device);
        }
        if found.len() == engines.len() {
            break;
        }
    }
    found.sort_by_key(Found::name);
    problem.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

impl Found {
    pub(super) fn about(&self) -> &DeviceInfo {
        &self.arena.header::<Header>().about
    }

    pub fn name(&self) -> String {
        self.about().device.get().unwrap_or_default()
    }

    pub fn fabric(&self) -> String {
        self.about().fabric.get().unwrap_or_default()
    }

    pub fn is_on(&self, fabric: &str) -> bool {
        self.fabric() == self.about().fabric.fitting(fabric)
    }

    pub(super) fn holder(&self) -> ProcessTag {
        ProcessTag(self.about().holder.load(Relaxed))
    }

    /// The block of its QP numbers, which also names its listening socket.
    pub fn block(&self) -> QpnBlock {
        self.holder().block()
    }
}
