//! The two cores that the benchmark runs on.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub struct Cores {
    pub server: Core,
    pub client: Core,
}

impl Cores {
    /// The first two CPUs that we may use and that are not threads of one core.
    pub fn choose() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cpus = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .map(Core);
        let server = cpus.next().context("no CPU")?;
        let others: Vec<Core> = cpus.collect();
        let apart = others
            .iter()
            .find(|other| other.siblings() != server.siblings());
        let client = *apart
            .or(others.first())
            .context("the benchmark needs two CPUs")?;
        Ok(Self { server, client })
    }

    /// Restricts a command to these two cores.
    pub fn confine(self, command: &mut Command) {
        confine(command, &[self.server, self.client]);
    }
}

#[derive(Clone, Copy)]
pub struct Core(pub usize);

impl Core {
    pub fn pin_this_thread(self) -> io::Result<()> {
        Ok(sched_setaffinity(None, &set_of(&[self]))?)
    }

    pub fn pin_command(self, command: &mut Command) {
        confine(command, &[self]);
    }

    fn siblings(self) -> Option<String> {
        let topology = format!("/sys/devices/system/cpu/cpu{}/topology", self.0);
        fs::read_to_string(topology + "/thread_siblings_list").ok()
    }
}

fn set_of(cores: &[Core]) -> CpuSet {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(core.0));
    set
}

fn confine(command: &mut Command, cores: &[Core]) {
    let set = set_of(cores);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &set)?)) };
}
