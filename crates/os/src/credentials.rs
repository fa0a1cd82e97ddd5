//! Who is at the other end of a Unix socket, and whether this process may show its memory to others.

use std::os::fd::AsFd;

use rustix::io::Result;
use rustix::process::{DumpableBehavior, Pid};

use crate::{Fd, read_file, socket};

/// The id that stands for every user whom this user namespace does not map. See user_namespaces(7).
const OVERFLOW_USER: u32 = 65534;

/// The other end of a connection, as it was when it called `connect` or `listen` (`SO_PEERCRED`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// It is 0 if this PID namespace cannot see the process.
    pub pid: libc::pid_t,
    /// The effective user id.
    pub user: u32,
}

impl Credentials {
    pub(crate) fn of_peer(socket: impl AsFd) -> Result<Self> {
        // The value is a `struct ucred`. rustix's type for it cannot hold the process id 0.
        let [pid, user, _group]: [u32; 3] = socket::get_option(socket, libc::SO_PEERCRED)?;
        let pid = pid as libc::pid_t;
        Ok(Self { pid, user })
    }

    /// Whether the kernel reports the peer's credentials at all. gVisor reports the caller's own, even
    /// for a socket that has no peer.
    pub fn are_reported() -> bool {
        let unconnected = Fd::open_low(socket::datagram);
        unconnected.is_ok_and(|socket| !Self::of_peer(&socket).is_ok_and(|peer| peer.pid != 0))
    }

    /// Whether the process acted as `user` when the credentials were taken.
    pub fn were_of(self, user: u32) -> bool {
        // Without privileges, a process can signal only those of its own user.
        let can_signal = || {
            Pid::from_raw(self.pid)
                .is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok())
        };
        self.user == user && (user != OVERFLOW_USER || can_signal() || are_all_users_mapped())
    }

    /// Whether `/proc` shows that the process has called `setuid` since.
    pub fn are_outdated(self) -> bool {
        // The kernel gives a process's directory its effective user id.
        let found = rustix::fs::stat(format!("/proc/{}", self.pid));
        found.is_ok_and(|found| found.st_uid != self.user) && is_proc_of_this_namespace()
    }

    /// Whether both are those of one user, or of one process that has changed its user in between.
    pub fn is_same_party(self, other: Self) -> bool {
        self.user == other.user || self.pid != 0 && self.pid == other.pid
    }
}

fn are_all_users_mapped() -> bool {
    let map = read_file("/proc/self/uid_map").unwrap_or_default();
    map.trim_ascii_end().ends_with(b" 4294967295")
}

/// A `/proc` that was mounted in an outer PID namespace gives the same ids to other processes.
fn is_proc_of_this_namespace() -> bool {
    let own = rustix::process::getpid().as_raw_nonzero().to_string();
    rustix::fs::readlink("/proc/self", Vec::new()).is_ok_and(|to| to.as_bytes() == own.as_bytes())
}

/// Whether the kernel lets this user's other processes debug this one. `setuid` switches that off, and
/// so do programs that hold secrets. See `PR_SET_DUMPABLE` in prctl(2).
pub fn is_dumpable() -> bool {
    rustix::process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_known_by_its_user_or_by_a_visible_id() {
        let of = |pid, user| Credentials { pid, user };
        assert!(of(7, 0).is_same_party(of(8, 0)));
        assert!(of(7, 0).is_same_party(of(7, 1000)));
        assert!(!of(7, 0).is_same_party(of(8, 1000)));
        assert!(!of(0, 0).is_same_party(of(0, 1000)));
    }

    #[test]
    fn credentials_of_an_earlier_user_are_outdated() {
        let (pid, user) = (std::process::id() as libc::pid_t, socket::user());
        assert!(!Credentials { pid, user }.are_outdated());
        let user = user + 1;
        assert!(Credentials { pid, user }.are_outdated());
    }
}
