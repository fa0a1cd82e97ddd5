//! The hosts: their namespaces, how a command starts in them, and how all their processes are killed.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{ffi, io};

use rustix::process::{Pid, Signal, chdir, kill_process};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use super::network::Bridge;
use super::{Step, files, sandbox};
use crate::Failure;
use softverbs_model::injection::HostId;
use softverbs_os::procfs;

/// The namespaces that make a host. The IPC namespace tells UCX that other hosts share no memory.
struct Namespaces {
    network: File,
    mount: File,
    ipc: File,
    uts: File,
}

impl Namespaces {
    /// Moves this process into new ones.
    fn create() -> io::Result<Self> {
        use UnshareFlags as Kind;
        sandbox::unshare(Kind::NEWNET | Kind::NEWNS | Kind::NEWIPC | Kind::NEWUTS)?;
        let open = |kind| File::open(format!("/proc/self/ns/{kind}"));
        Ok(Self {
            network: open("net")?,
            mount: open("mnt")?,
            ipc: open("ipc")?,
            uts: open("uts")?,
        })
    }

    /// This takes a process with one thread, and moves it to the root directory.
    fn enter(&self) -> io::Result<()> {
        for namespace in [&self.network, &self.mount, &self.ipc, &self.uts] {
            move_into_link_name_space(namespace.as_fd(), None)?;
        }
        Ok(())
    }
}

pub struct Host {
    pub id: HostId,
    namespaces: Arc<Namespaces>,
    /// The inode of its UTS namespace, by which its processes are recognised.
    uts_inode: u64,
    /// Whether its port is on the bridge.
    pub is_connected: bool,
}

pub struct Hosts {
    all: Vec<Host>,
    bridge: Bridge,
}

impl Hosts {
    /// This process must have one thread. It ends up in the bridge's namespaces.
    pub fn create(count: u8) -> Result<Self, Failure> {
        let home = Namespaces::create().step("make a network namespace")?;
        let bridge = Bridge::create().step("make a bridge (with the kernel module `bridge`)")?;
        let create = |id: HostId| {
            let namespaces = Namespaces::create().step("make a host's namespaces")?;
            set_hostname(&id.to_string()).step("name a host")?;
            files::mount_for(id).step("mount a host's /sys and /dev/shm")?;
            (bridge.add_host(id, count, namespaces.network.as_fd()))
                .step("connect a host (with the kernel module `veth`)")?;
            home.enter().step("leave a host's namespaces")?;
            Ok(Host {
                id,
                uts_inode: namespaces.uts.metadata().step("name a host")?.ino(),
                namespaces: Arc::new(namespaces),
                is_connected: true,
            })
        };
        let all = HostId::all(count).map(create);
        let all = all.collect::<Result<_, Failure>>()?;
        Ok(Self { all, bridge })
    }

    pub fn all(&self) -> &[Host] {
        &self.all
    }

    pub fn count(&self) -> u8 {
        self.all.len() as u8
    }

    pub fn get(&self, id: HostId) -> Option<&Host> {
        self.all.get(id.index())
    }

    /// The host that process `pid` runs on.
    pub fn of_process(&self, pid: u32) -> Option<&Host> {
        self.all.iter().find(|host| host.runs(pid))
    }

    pub fn set_connected(&mut self, id: HostId, is_connected: bool) -> io::Result<()> {
        self.bridge.set_connected(id, is_connected)?;
        self.all[id.index()].is_connected = is_connected;
        Ok(())
    }
}

impl Host {
    /// Makes `command` start on this host, in `directory`.
    #[allow(unsafe_code)]
    pub fn prepare(&self, command: &mut Command, directory: &Path) -> io::Result<()> {
        let namespaces = self.namespaces.clone();
        let directory = ffi::CString::new(directory.as_os_str().as_encoded_bytes())?;
        let enter = move || namespaces.enter().and_then(|()| Ok(chdir(&*directory)?));
        // SAFETY: the closure makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        command.env("HOSTNAME", self.id.to_string());
        Ok(())
    }

    /// Every thread is looked at, because a main thread that has exited has no namespaces.
    fn runs(&self, pid: u32) -> bool {
        let threads = fs::read_dir(format!("/proc/{pid}/task"));
        let mut namespaces = (threads.into_iter().flatten().flatten())
            .filter_map(|thread| fs::metadata(thread.path().join("ns/uts")).ok());
        (namespaces.next()).is_some_and(|namespace| namespace.ino() == self.uts_inode)
    }

    /// Sends `SIGKILL` to all of its processes, including those that are forked meanwhile.
    pub fn kill(&self) {
        let mut killed = HashSet::new();
        loop {
            let mut pids = procfs::pids().unwrap_or_default();
            pids.retain(|pid| self.runs(*pid) && killed.insert(*pid));
            if pids.is_empty() {
                return;
            }
            kill_all(&pids);
        }
    }
}

#[allow(unsafe_code)]
fn set_hostname(name: &str) -> io::Result<()> {
    // SAFETY: the kernel reads only the stated number of bytes.
    match unsafe { libc::sethostname(name.as_ptr().cast(), name.len()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn kill_all(pids: &[u32]) {
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
        let _ = kill_process(pid, Signal::KILL);
    }
}
