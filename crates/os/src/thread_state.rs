//! Whether a thread of another process is stopped: by a signal, a debugger or the cgroup freezer.
//!
//! A thread stops only in user mode or on entry to or return from a system call, never in the middle of
//! a copy that the kernel makes for it.

use std::cell::Cell;
use std::time::Duration;

use super::{ForkGeneration, procfs, read_file};

/// A thread that makes no progress for this long counts as stopped, unless `/proc` shows that it waits
/// for a CPU or a disk. That covers a thread in another container, and one that sleeps in a signal
/// handler.
const UNSEEN_STOP: Duration = Duration::from_millis(400);

/// Identifies a thread across processes. The upper half is the device number of its `/proc` mount, and
/// the lower half is its id in that mount. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(pub u64);

/// Caches the id of the thread that uses it. The id is looked up again after a fork.
pub struct CachedThreadId(Cell<(ForkGeneration, ThreadId)>);

impl CachedThreadId {
    pub const fn new() -> Self {
        Self(Cell::new((ForkGeneration::NONE, ThreadId::UNKNOWN)))
    }

    #[inline(always)]
    pub fn get(&self) -> ThreadId {
        if !self.0.get().0.is_current() {
            self.look_up();
        }
        self.0.get().1
    }

    #[cold]
    fn look_up(&self) {
        self.0.set((
            ForkGeneration::current(),
            ThreadId::look_up().unwrap_or(ThreadId::UNKNOWN),
        ));
    }
}

impl ThreadId {
    /// The id of a thread that has no `/proc`.
    const UNKNOWN: Self = Self(u64::MAX);

    #[inline]
    pub fn current() -> Self {
        thread_local!(static KNOWN: CachedThreadId = const { CachedThreadId::new() });
        KNOWN.with(CachedThreadId::get)
    }

    #[cold]
    fn look_up() -> Option<Self> {
        let link = rustix::fs::readlink("/proc/thread-self", Vec::new()).ok()?;
        let tid: u32 = link.to_str().ok()?.rsplit('/').next()?.parse().ok()?;
        Some(Self(
            rustix::fs::stat("/proc").ok()?.st_dev << 32 | u64::from(tid),
        ))
    }

    /// Whether the thread is stopped. `stalled` is how long the caller has seen it make no progress.
    #[cold]
    pub fn is_stopped(self, stalled: Duration) -> bool {
        let is_frozen = || {
            let place = self.read("wchan").unwrap_or_default();
            place.contains("freezer") || place.contains("refrigerator")
        };
        let stat = self.read("stat").unwrap_or_default();
        match procfs::stat_fields(stat.as_bytes()).next() {
            Some("T" | "t") => true,
            Some("R") => false,
            Some("D") => is_frozen(),
            _ => stalled >= UNSEEN_STOP || is_frozen(),
        }
    }

    /// The path of one of the thread's files in `/proc`, if it uses the same mount as the caller.
    pub(super) fn path(self, file: &str) -> Option<String> {
        let is_visible = self != Self::UNKNOWN && self.0 >> 32 == Self::current().0 >> 32;
        is_visible.then(|| format!("/proc/{}/{file}", self.0 as u32))
    }

    fn read(self, file: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&read_file(&self.path(file)?).ok()?).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

    use super::*;

    #[test]
    fn a_stopped_thread_is_told_from_a_running_one() {
        assert!(!ThreadId::current().is_stopped(Duration::MAX));
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let thread = ThreadId(ThreadId::current().0 >> 32 << 32 | u64::from(child.id()));
        assert!(!thread.is_stopped(Duration::ZERO));
        let pid = Pid::from_child(&child);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        assert!(thread.is_stopped(Duration::ZERO));
        child.kill().unwrap();
        child.wait().unwrap();
    }

    #[test]
    fn a_thread_that_cannot_be_seen_counts_as_stopped_after_a_while() {
        let verdicts =
            [Duration::ZERO, UNSEEN_STOP].map(|stalled| ThreadId::UNKNOWN.is_stopped(stalled));
        assert_eq!(verdicts, [false, true]);
    }
}
