//! The program that we are a guest in: its name, and how it has loaded us.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::read_file;

static IS_LINKED_IN: AtomicBool = AtomicBool::new(false);

/// Whether this copy of the code is part of a Rust program, and not the shared object.
pub fn is_linked_in() -> bool {
    IS_LINKED_IN.load(Relaxed)
}

/// The Rust API calls this before it makes a device.
pub fn set_linked_in() {
    IS_LINKED_IN.store(true, Relaxed);
}

/// Whether `name` is that of the executable, the one that it was started by, or, for a script that
/// was started by its own name, the script's.
pub fn is_named(name: &str) -> bool {
    let ends_in_name = |path: &[u8]| Path::new(OsStr::from_bytes(path)).ends_with(name);
    let executable = rustix::fs::readlink("/proc/self/exe", Vec::new()).unwrap_or_default();
    let arguments = read_file("/proc/self/cmdline").unwrap_or_default();
    let mut arguments = arguments.split(|byte| *byte == 0);
    // The kernel keeps only the start of a script's name, but gives its path to the interpreter.
    let task = read_file("/proc/self/comm").unwrap_or_default();
    let task = task.strip_suffix(b"\n").unwrap_or(&task);
    ends_in_name(executable.as_bytes())
        || arguments.next().is_some_and(ends_in_name)
        || !task.is_empty() && name.as_bytes().starts_with(task) && arguments.any(ends_in_name)
}
