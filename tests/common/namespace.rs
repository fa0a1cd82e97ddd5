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
pub struct Namespaces {
    files: Vec<Arc<File>>,
    /// The `softverbs cluster` whose bridge joins this network to others.
    _cluster: Option<Arc<Process>>,
}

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

    /// Starts a cluster of two hosts, and adds the network of each with a `/sys` that shows it.
    /// `softverbs` is that command, with no arguments yet. The cluster ends with the calling thread.
    pub fn with_cluster(&self, mut softverbs: Command) -> [Self; 2] {
        self.enter(&mut softverbs);
        softverbs.args(["cluster", "--hosts=2", "--each", "--", "sh", "-c"]);
        let cluster = softverbs.arg("echo $$; exec sleep infinity").start();
        cluster.wait_until("both hosts are up", || {
            cluster.stdout().matches('\n').count() == 2
        });
        let (printed, cluster) = (cluster.stdout(), Arc::new(cluster));
        ["[host1] ", "[host2] "].map(|label| {
            let pid = printed.lines().find_map(|line| line.strip_prefix(label));
            // That id has a meaning only in the cluster's own `/proc`.
            let process = format!("/proc/{}/root/proc/{}", cluster.id(), pid.expect("an id"));
            let network = File::open(process + "/ns/net").expect("a namespace");
            let host = Self {
                files: [&self.files[..], &[Arc::new(network)]].concat(),
                _cluster: Some(cluster.clone()),
            };
            host.nest(&["--mount"], "mount -t sysfs sysfs /sys", &["mnt"])
        })
    }

    /// Adds a user namespace in which we have this user and group id, and no privileges.
    pub fn with_user(&self, id: u32) -> Self {
        let (user, group) = (format!("--map-user={id}"), format!("--map-group={id}"));
        self.nest(&["--user", &user, &group], "true", &["user"])
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Makes the command start in the namespaces, in the working directory that it would have had outside.
    pub fn enter(&self, command: &mut Command) {
        if self.is_empty() {
            return;
        }
        let namespaces = self.files.clone();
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
            nested.files.push(Arc::new(file.expect("a namespace")));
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
