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
}

#[derive(Clone, Copy)]
pub struct Core(pub usize);

impl Core {
    pub fn pin_this_thread(self) -> io::Result<()> {
        let mut set = CpuSet::new();
        set.set(self.0);
        Ok(sched_setaffinity(None, &set)?)
    }

    pub fn pin_command(self, command: &mut Command) {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || self.pin_this_thread()) };
    }

    fn siblings(self) -> Option<String> {
        let topology = format!("/sys/devices/system/cpu/cpu{}/topology", self.0);
        fs::read_to_string(topology + "/thread_siblings_list").ok()
    }
}
