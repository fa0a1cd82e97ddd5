//! Keeping valgrind from blaming a program for what the device does.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use softverbs_model::MAX_SGE;

/// The suppressions, which are unpacked beside the libraries.
pub const FILE: &str = "softverbs-valgrind.supp";

pub fn suppressions() -> String {
    // An adapter sends uninitialised bytes, such as a structure's padding, without looking at them.
    let calls = [
        "process_vm_writev(lvec[...])",
        "pwrite64(buf)",
        "sendmsg(msg.msg_iov[0])",
        // The steering program's `struct sock_fprog` has padding itself.
        "socketcall.setsockopt(optval)",
    ];
    let vectors = (0..MAX_SGE + 2).map(|index| format!("pwritev(vector[{index}])"));
    let parameters = calls.map(String::from).into_iter().chain(vectors);
    // Hash tables and C objects point into their blocks, and a forked child lacks our thread.
    let kinds = (parameters.map(|name| format!("Param\n{name}"))).chain(["Leak".into()]);
    let suppress =
        |kind| format!("{{\nsoftverbs\nMemcheck:{kind}\n...\nobj:*/libibverbs.so.1\n}}\n");
    kinds.map(suppress).collect()
}

/// `VALGRIND_OPTS`, with the suppressions in `directory` in place of those of an outer run.
pub fn options(inherited: &OsStr, directory: &Path) -> OsString {
    let file = directory.join(FILE);
    let ours = [b"--suppressions=", file.as_os_str().as_bytes()].concat();
    let words = inherited.as_bytes().split(|byte| *byte == b' ');
    let theirs = words.filter(|word| !word.is_empty() && !word.ends_with(FILE.as_bytes()));
    OsString::from_vec(Vec::from_iter(theirs.chain([&ours[..]])).join(&b' '))
}
