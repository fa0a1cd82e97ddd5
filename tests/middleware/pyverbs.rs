//! rdma-core's own test suite, without the tests for one vendor's hardware.

use std::collections::BTreeSet;
use std::fs;

use crate::common::{Host, Run};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const FOR_A_VENDOR: [&str; 3] = ["test_cuda", "test_efa", "test_mlx5"];

/// Some tests draw their sizes at random, and rare draws make them fail on any device.
const SEEDED: &str = "import random, runpy; random.seed(1); runpy.run_path('./run_tests.py')";

#[test]
fn none_fails_and_none_is_newly_skipped() {
    let host = Host::isolated();
    host.command("cp").args(["-rL", SUITE, "."]).succeeds();
    host.command("gunzip").args(["-r", "tests"]).succeeds();
    let directory = host.home().join("tests");
    let modules = (fs::read_dir(&directory).expect("the suite").flatten())
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".py")?.to_owned()))
        .filter(|name| name.starts_with("test_"))
        .filter(|name| !FOR_A_VENDOR.iter().any(|vendor| name.starts_with(vendor)))
        .map(|name| format!("tests.{name}"));

    // Another Python would not find Debian's modules.
    let mut python = host.run("/usr/bin/python3");
    python.args(["-W", "ignore", "-c", SEEDED, "--dev", "softverbs0", "-v"]);
    python.args(modules.collect::<BTreeSet<_>>());
    python.current_dir(directory).env("SOFTVERBS_LOG", "off");
    let outcome = python.succeeds();

    let passed = passed(&outcome.stderr);
    let missing: Vec<&str> = (include_str!("pyverbs.txt").lines())
        .filter(|name| !name.starts_with('#') && !passed.contains(name))
        .collect();
    assert!(missing.is_empty(), "{missing:#?} did not pass: {outcome}");
}

/// Each test's report is `method (full name)`, perhaps a line of description, and ` ... verdict`.
fn passed(report: &str) -> BTreeSet<&str> {
    let (mut current, mut passed) = (None, BTreeSet::new());
    for line in report.lines() {
        if line.starts_with("test_") {
            current = line.split(['(', ')']).nth(1);
        }
        if line.ends_with(" ... ok") {
            passed.extend(current.take());
        }
    }
    passed
}
