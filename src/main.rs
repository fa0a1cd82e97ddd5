//! The `softverbs` executable: the little that `cli` cannot do without `unsafe`.
//!
//! A command must inherit exactly what we did. Rust's own start-up would ignore `SIGPIPE` and
//! reopen closed standard descriptors, so this program goes without it.

#![no_main]

use std::ffi::c_int;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

// SAFETY: under `no_main`, nothing else defines this symbol.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    process::exit(softverbs::cli_main(exec))
}

/// [`CommandExt::exec`], except that an ignored `SIGPIPE` stays ignored.
fn exec(command: &mut Command) -> io::Error {
    // SAFETY: a fresh process has no handlers, so both dispositions are `SIG_DFL` or `SIG_IGN`. The
    // closure runs in this process, which has one thread.
    unsafe {
        let inherited = libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        command.pre_exec(move || {
            libc::signal(libc::SIGPIPE, inherited);
            Ok(())
        });
    }
    command.exec()
}
