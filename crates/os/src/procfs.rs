//! What `/proc` says of this user's processes.
//!
//! Nothing here attaches to a process or makes it run. So it works on one that is stopped, and at
//! every level of Yama, which guards only attaching.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

use super::{Fd, socket};

/// A process, seen through one of its threads: its main thread may have exited.
#[derive(Clone, Debug)]
pub struct ProcThread {
    pub pid: u32,
    directory: PathBuf,
}

/// Whether a process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    Stopped,
    /// Stopped by a debugger.
    Traced,
}

/// The numbered entries of a directory.
fn numbers(directory: &Path) -> io::Result<impl Iterator<Item = u32> + use<>> {
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// The ids of all processes, in order. Fails if `/proc` is not mounted.
pub fn pids() -> io::Result<Vec<u32>> {
    fs::metadata("/proc/self")?;
    let mut pids: Vec<_> = numbers("/proc".as_ref())?.collect();
    pids.sort_unstable();
    Ok(pids)
}

/// The living descendants of process `root`, parents first. The processes in `except` are left out, and
/// so are their descendants.
pub fn descendants(root: u32, except: &[u32]) -> Vec<u32> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for pid in pids().unwrap_or_default() {
        let status = text(format!("/proc/{pid}/status"));
        let first = |name| field(&status, name).next();
        // A process whose main thread has exited is shown as a zombie, with its other threads counted.
        let is_dead = first("State") == Some("Z") && first("Threads") == Some("1");
        if let Some(Ok(parent)) = first("PPid").map(str::parse)
            && !is_dead
            && !except.contains(&pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut next) = (children.remove(&root).unwrap_or_default(), 0);
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// The words after `name` in the text of a `status` file.
fn field<'a>(status: &'a str, name: &str) -> impl Iterator<Item = &'a str> {
    let mut lines = status.lines();
    let line = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.unwrap_or_default().split_whitespace()
}

fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// A number of this process's own `status` file.
pub fn own_status(name: &str) -> Option<u32> {
    field(&text("/proc/self/status"), name).next()?.parse().ok()
}

impl ProcThread {
    /// The threads of process `pid` that have this name, if it is ours. The main thread is left out.
    pub fn named(pid: u32, name: &str) -> Vec<Self> {
        let threads = numbers(format!("/proc/{pid}/task").as_ref())
            .into_iter()
            .flatten();
        let tasks = threads.filter(|tid| *tid != pid).map(|tid| Self {
            pid,
            directory: format!("/proc/{pid}/task/{tid}").into(),
        });
        let is_named = |task: &Self| task.text("comm").strip_suffix('\n') == Some(name);
        tasks.filter(is_named).filter(Self::is_ours).collect()
    }

    fn text(&self, file: &str) -> String {
        text(self.directory.join(file))
    }

    fn is_ours(&self) -> bool {
        field(&self.text("status"), "Uid").nth(1) == Some(&socket::user().to_string())
    }

    /// The id by which the process knows itself.
    pub fn own_pid(&self) -> u32 {
        let innermost = field(&self.text("status"), "NStgid").last().map(str::parse);
        innermost.and_then(Result::ok).unwrap_or(self.pid)
    }

    /// Tells its namespace of this `kind` from others.
    pub fn namespace(&self, kind: &str) -> u64 {
        fs::metadata(self.directory.join("ns").join(kind)).map_or(0, |found| found.ino())
    }

    /// That of its main thread, or if that has exited, of this one.
    pub fn activity(&self) -> RunState {
        let statuses = [
            text(format!("/proc/{}/status", self.pid)),
            self.text("status"),
        ];
        let stop = statuses
            .iter()
            .find_map(|status| match field(status, "State").next()? {
                "T" => Some(RunState::Stopped),
                "t" => Some(RunState::Traced),
                "Z" => None,
                _ => Some(RunState::Running),
            });
        stop.unwrap_or(RunState::Running)
    }

    /// The process's name. The program chooses it, so it can hold anything.
    pub fn name(&self) -> String {
        let name = text(format!("/proc/{}/comm", self.pid));
        name.strip_suffix('\n').unwrap_or(&name).into()
    }

    /// Opens, one by one, the memfds with this name that it has open.
    pub fn memfds(&self, name: &str) -> io::Result<impl Iterator<Item = Fd> + use<>> {
        let (directory, wanted) = (
            self.directory.join("fd"),
            format!("/memfd:{name} (deleted)"),
        );
        let paths = numbers(&directory)?.map(move |number| directory.join(number.to_string()));
        // The number may have come to mean another file, and opening that must have no effect.
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        Ok(paths
            .filter(move |path| fs::read_link(path).is_ok_and(|to| to == Path::new(&wanted)))
            .filter_map(move |path| {
                Fd::open_low(|| rustix::fs::open(&path, flags, Mode::empty())).ok()
            }))
    }

    /// As [`socket_names`], in its network namespace.
    pub fn socket_names(&self, prefix: &str) -> HashSet<String> {
        socket_names(&self.directory, prefix)
    }
}

/// What follows `prefix` in the names of our abstract sockets, as the process with this directory
/// sees them.
pub fn socket_names(process: &Path, prefix: &str) -> HashSet<String> {
    let (table, prefix) = (
        text(process.join("net/unix")),
        format!("@softverbs/{prefix}"),
    );
    let names = table.split_whitespace();
    let names = names.filter_map(|name| name.strip_prefix(&prefix));
    names.map(String::from).collect()
}
