//! The user, mount and PID namespaces that hold a whole cluster, and what to do when they are forbidden.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

use super::{Step, mount};
use crate::Failure;

/// What the manager needs: to make and enter namespaces, to set up their networks, and to find the
/// processes in them.
const CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::SYS_PTRACE);

/// The settings with which distributions forbid user namespaces: the name, the value that forbids
/// them, and one that allows them.
const SWITCHES: [(&str, &str, &str); 3] = [
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "10000"),
];

/// Moves this process into the sandbox. `init` will be process 1, and will have the capabilities.
#[allow(unsafe_code)]
pub fn enter(init: &mut Command) -> Result<(), Failure> {
    open_standard_descriptors().step("open /dev/null")?;
    let own = thread::capabilities(None).step("read our capabilities")?;
    if !(geteuid().is_root() && own.effective.contains(CAPABILITIES)) {
        let entered = enter_user_namespace().step("make a user namespace");
        entered.map_err(explain)?;
    }
    let entered =
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID).and_then(|()| mount::make_private());
    (entered.step("make mount and PID namespaces")).map_err(explain)?;

    // Only a process of the new PID namespace can mount that namespace's `/proc`.
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { init.pre_exec(mount::proc) };
    Ok(())
}

/// Moves this process into new namespaces of these kinds.
#[allow(unsafe_code)]
pub fn unshare(kinds: UnshareFlags) -> io::Result<()> {
    assert!(!kinds.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table can break Rust's rules.
    Ok(unsafe { thread::unshare_unsafe(kinds) }?)
}

/// The user keeps their own ids, so that programs behave as they do outside. `exec` then drops all
/// capabilities but the ambient ones.
fn enter_user_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    set_inheritable(CAPABILITIES)?;
    for capability in CAPABILITIES {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}

/// Sets the capabilities that may be passed on. The kernel removes all others from the ambient set.
pub fn set_inheritable(capabilities: CapabilitySet) -> io::Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable = capabilities;
    Ok(thread::set_capabilities(None, sets)?)
}

/// Opens `/dev/null` in place of a closed stdin, stdout or stderr, so that none of the cluster's own
/// descriptors gets that number.
fn open_standard_descriptors() -> io::Result<()> {
    loop {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(());
        }
        rustix::io::fcntl_setfd(&null, rustix::io::FdFlags::empty())?;
        let _ = null.into_raw_fd();
    }
}

/// Adds the remedy to a failure that the machine's policy has caused.
pub fn explain(failure: Failure) -> Failure {
    let Failure::Cluster(step, error) = failure else {
        return failure;
    };
    // A limit on namespaces gives `ENOSPC`.
    if !matches!(
        error.kind(),
        ErrorKind::PermissionDenied | ErrorKind::StorageFull
    ) {
        return Failure::Cluster(step, error);
    }
    let read = |name: &str| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    let text = format!("{error}\n{}", remedy(|name| read(name).ok()));
    Failure::Cluster(step, io::Error::other(text))
}

fn remedy(setting: impl Fn(&str) -> Option<String>) -> String {
    let is_set = |name, value| setting(name).is_some_and(|found| found.trim() == value);
    match SWITCHES.iter().find(|(name, bad, _)| is_set(name, *bad)) {
        Some((name, bad, good)) => format!(
            "  This machine forbids user namespaces to ordinary users: {name} is {bad}.\n  \
             help: run `sudo sysctl -w {name}={good}`, or run the cluster as root"
        ),
        None => {
            "  A container or a security policy forbids the namespaces that a cluster needs.\n  \
             help: start the container with --privileged, or run the cluster outside it"
                .into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ubuntu_is_told_its_own_setting() {
        let ubuntu = |name: &str| match name {
            "user.max_user_namespaces" => Some("63000\n".into()),
            _ => Some("1\n".into()),
        };
        let wanted = "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0";
        assert!(remedy(ubuntu).contains(wanted));
        assert!(remedy(|_| None).contains("--privileged"));
    }
}
