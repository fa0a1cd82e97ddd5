//! Private namespaces. Root makes them directly, and anyone else inside a user namespace.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::process::{chdir, geteuid};
use rustix::thread::move_into_link_name_space;

use super::process::{Process, Run};

/// Namespaces to enter, in order. They last as long as a clone of this, or a process in them.
#[derive(Clone, Default)]
pub struct Namespaces(Vec<Arc<File>>);

impl Namespaces {
    /// Namespaces in which we are root: none, if we are root already.
    pub fn with_root() -> Self {
        if geteuid().is_root() {
            return Self::default();
        }
        Self::default().nest(&["--user", "--map-root-user"], "true", &["user"])
    }

    /// Adds a network namespace, and a `/sys` that shows its interfaces.
    pub fn with_network(&self) -> Self {
        // Without duplicate address detection, IPv6 addresses are usable at once.
        let set_up = "mount -t sysfs sysfs /sys
            dad=/proc/sys/net/ipv6/conf/default/accept_dad
            if [ -e $dad ]; then echo 0 >$dad; fi";
        self.nest(&["--net", "--mount"], set_up, &["net", "mnt"])
    }

    /// Adds a user namespace in which we have this user and group id, and no privileges.
    pub fn with_user(&self, id: u32) -> Self {
        let (user, group) = (format!("--map-user={id}"), format!("--map-group={id}"));
        self.nest(&["--user", &user, &group], "true", &["user"])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the command start in the namespaces, in the working directory that it would have had outside.
    pub fn enter(&self, command: &mut Command) {
        if self.is_empty() {
            return;
        }
        let namespaces = self.0.clone();
        let enter = move || {
            // Entering a mount namespace moves a process to its root directory.
            let mut directory = [0; libc::PATH_MAX as usize];
            // SAFETY: the buffer is as long as stated.
            if unsafe { libc::getcwd(directory.as_mut_ptr(), directory.len()) }.is_null() {
                return Err(io::Error::last_os_error());
            }
            for namespace in &namespaces {
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            // SAFETY: `getcwd` wrote a string with its terminator.
            Ok(chdir(unsafe { CStr::from_ptr(directory.as_ptr()) })?)
        };
        // SAFETY: the closure makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
    }

    /// Starts a process that stays in the namespaces, for tools that name a namespace by a process id.
    pub fn start_inside(&self) -> Process {
        self.hold(&[], "true")
    }

    fn nest(&self, options: &[&str], set_up: &str, kinds: &[&str]) -> Self {
        let holder = self.hold(options, set_up);
        let mut nested = self.clone();
        for kind in kinds {
            let file = File::open(format!("/proc/{}/ns/{kind}", holder.id()));
            nested.0.push(Arc::new(file.expect("a namespace")));
        }
        nested
    }

    fn hold(&self, options: &[&str], set_up: &str) -> Process {
        let mut unshare = Command::new("unshare");
        self.enter(&mut unshare);
        let script = format!("{set_up}\necho ready; exec cat");
        unshare.args(options).args(["sh", "-ec", &script]);
        let holder = unshare.stdin(Stdio::piped()).start();
        let what = "it has namespaces (which takes root, or unprivileged user namespaces)";
        holder.wait_until(what, || holder.stdout().contains("ready"));
        holder
    }
}
