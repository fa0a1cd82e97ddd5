//! A virtual machine with the kernel's Soft-RoCE, on the same link as a host of ours.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::common::{Host, Process, Run};

pub const IPV4: &str = "192.0.2.2";
pub const IPV6: &str = "2001:db8::2";

pub struct Guest {
    machine: Process,
    /// The namespace in which the machine's tap device is bridged to the cluster's network.
    switch: Host,
    jobs: usize,
}

/// A command that the guest runs.
pub struct Job<'a> {
    guest: &'a Guest,
    line: String,
    files: PathBuf,
}

impl Guest {
    /// Takes the place of `switch`, the second of a pair of hosts.
    pub fn boot(switch: Host) -> Self {
        for step in [
            "address flush dev eth0",
            "tuntap add tap0 mode tap",
            "link add bridge0 type bridge mcast_snooping 0",
            "link set eth0 master bridge0",
            "link set tap0 master bridge0 up",
            "link set bridge0 up",
        ] {
            switch.ip(step);
        }
        fs::write(switch.home().join("agent.sh"), include_str!("agent.sh")).expect("the agent");
        let home = env::home_dir().expect("a home directory");
        let cache = env::var_os("XDG_CACHE_HOME").map_or(home.join(".cache"), PathBuf::from);
        let mut machine =
            switch.command(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/rxe-vm"));
        machine
            .env("XDG_CACHE_HOME", cache)
            // It is killed, and so cannot remove its own files.
            .env("TMPDIR", switch.home())
            .env("RXE_VM_TIMEOUT", "3600");
        machine.args(["--tap", "tap0", "--addr", &format!("{IPV4}/24")]);
        let machine = machine.args(["--", "bash", "agent.sh"]).start();
        let mut guest = Self {
            machine,
            switch,
            jobs: 0,
        };
        let set_up = format!("ip address add {IPV6}/64 dev eth0; ip route add default dev eth0");
        guest.start(&set_up, false).succeeds();
        guest
    }

    /// The guest's working directory, which the host can read and write too.
    pub fn home(&self) -> &Path {
        self.switch.home()
    }

    /// Starts a shell command. For a server, this returns once it listens.
    pub fn start(&mut self, line: &str, is_server: bool) -> Job<'_> {
        let files = self.switch.home().join(self.jobs.to_string());
        self.jobs += 1;
        let job = Job {
            guest: self,
            line: line.into(),
            files,
        };
        if is_server {
            fs::write(job.file("serves"), "").expect("a mark");
        }
        fs::write(job.file("draft"), line).expect("a job");
        fs::rename(job.file("draft"), job.file("job")).expect("a job");
        if is_server {
            job.wait_for("ready");
        }
        job
    }
}

impl Job<'_> {
    /// Waits for its end, fails the test unless it exits with 0, and returns its output.
    pub fn succeeds(self) -> String {
        self.wait_for("status");
        let read = |kind| fs::read_to_string(self.file(kind)).expect("the job's file");
        let (status, output) = (read("status"), read("out"));
        assert!(
            status == "0\n",
            "in the guest, `{}` ended with {status}{output}",
            self.line
        );
        output
    }

    fn file(&self, kind: &str) -> PathBuf {
        self.files.with_extension(kind)
    }

    fn wait_for(&self, kind: &str) {
        let what = format!("the guest writes the {kind} file of `{}`", self.line);
        self.guest
            .machine
            .wait_until(&what, || self.file(kind).exists());
    }
}
