//! The program that has loaded this library: its name, and whether it has linked the library
//! statically.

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

/// Whether the program is called `name`. That is compared with the executable, with `argv[0]`, and, for
/// a script that was started through its `#!` line, with the script.
pub fn is_named(name: &str) -> bool {
    let ends_in_name = |path: &[u8]| Path::new(OsStr::from_bytes(path)).ends_with(name);
    let executable = rustix::fs::readlink("/proc/self/exe", Vec::new()).unwrap_or_default();
    let arguments = read_file("/proc/self/cmdline").unwrap_or_default();
    let mut arguments = arguments.split(|byte| *byte == 0);
    // `comm` holds only the first 15 bytes of a script's name. Its full path is among the arguments.
    let task = read_file("/proc/self/comm").unwrap_or_default();
    let task = task.strip_suffix(b"\n").unwrap_or(&task);
    ends_in_name(executable.as_bytes())
        || arguments.next().is_some_and(ends_in_name)
        || !task.is_empty() && name.as_bytes().starts_with(task) && arguments.any(ends_in_name)
}
