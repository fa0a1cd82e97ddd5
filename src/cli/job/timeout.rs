//! `--timeout`: a job that hangs is explained, and then ended.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};

use crate::live::ps;
use crate::{Failure, say};
use softverbs_os::procfs;

/// How long the job has between `SIGTERM` and `SIGKILL`. A launcher uses it to end its remote ranks.
const GRACE: Duration = Duration::from_secs(2);
/// How often the job is looked at while it ends.
const POLL: Duration = Duration::from_millis(20);

pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    (duration.filter(|duration| !duration.is_zero()))
        .ok_or("it must be a number of seconds above 0")
}

pub struct Deadline {
    start: Instant,
    timeout: Duration,
    /// The children that we inherited from a shell that `exec`ed us. They are no part of the job.
    inherited: Vec<u32>,
}

impl Deadline {
    /// Call this before the job starts. Its orphans then become our children, so that none escapes.
    pub fn start(timeout: Duration) -> Result<Self, Failure> {
        set_child_subreaper(Some(getpid())).map_err(|error| Failure::Watch(error.into()))?;
        Ok(Self {
            start: Instant::now(),
            timeout,
            inherited: procfs::descendants(std::process::id(), &[]),
        })
    }

    pub fn has_passed(&self) -> bool {
        self.start.elapsed() >= self.timeout
    }

    fn processes(&self) -> Vec<u32> {
        procfs::descendants(std::process::id(), &self.inherited)
    }

    /// Prints what `ps` says of the job's processes.
    pub fn explain(&self) {
        let seconds = self.timeout.as_secs_f64();
        say(format_args!(
            "--timeout: the job is still running after {seconds} s"
        ));
        match ps::of_job(self.processes()) {
            Ok(text) => _ = io::stderr().write_all(text.as_bytes()),
            Err(failure) => say(failure),
        }
    }

    /// Returns when the job's processes are gone, or have been sent `SIGKILL` for a while.
    pub fn end_job(&self) {
        let signal_all = |signal| {
            let all = self.processes();
            for pid in all.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
                let _ = kill_process(pid, signal);
            }
            !all.is_empty()
        };
        let wait_while = |is_left: &dyn Fn() -> bool| {
            let start = Instant::now();
            while is_left() && start.elapsed() < GRACE {
                std::thread::sleep(POLL);
            }
        };
        signal_all(Signal::TERM);
        signal_all(Signal::CONT);
        wait_while(&|| !self.processes().is_empty());
        wait_while(&|| signal_all(Signal::KILL));
    }
}
