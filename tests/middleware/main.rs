//! Unmodified middleware runs on the device. Each test leaves its program no other transport, and
//! finds in the device's log that the bytes went through QPs of the expected type.
//!
//! Programs are taken from the `PATH`, so `cargo xtask compat` runs the same tests on newer releases.

#[path = "../common/mod.rs"]
mod common;

mod ceph;
mod fio;
mod gloo;
mod libfabric;
mod mooncake;
mod mpi;
mod nixl;
mod profiles;
mod pyverbs;
mod ucx;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use common::{Host, Outcome};

/// `softverbs run`, with the log that [`assert_moved`] reads. `arguments` are separated by spaces.
fn logged(host: &Host, program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = host.run(program);
    command.args(arguments.split_whitespace());
    command.env("SOFTVERBS_LOG", "debug");
    command
}

/// `softverbs cluster --rdma-only --check`, with the same log. It fails if the checker finds an error.
fn checked_cluster(machine: &Host, arguments: &str) -> Command {
    let mut command = machine.softverbs();
    command.args("cluster --rdma-only --check --log debug".split(' '));
    command.args(arguments.split_whitespace());
    command
}

/// Checks that at least so many bytes passed, in or out, through the program's QPs of this type.
#[track_caller]
fn assert_moved(outcome: &Outcome, qp_type: &str, least: usize) {
    let before = format!("destroyed; {qp_type} moved ");
    let reports = (outcome.stderr.lines()).filter_map(|line| line.split_once(&before));
    let words = reports.flat_map(|(_, counts)| counts.split(' '));
    let moved: usize = words.filter_map(|word| word.parse::<usize>().ok()).sum();
    assert!(
        moved >= least,
        "{qp_type} QPs moved {moved} bytes, not {least}: {outcome}"
    );
}

/// A file of this directory.
fn source(name: &str) -> impl AsRef<OsStr> {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/middleware")).join(name)
}
