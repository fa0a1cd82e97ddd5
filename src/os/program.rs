//! What this process is called.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::read_file;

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
