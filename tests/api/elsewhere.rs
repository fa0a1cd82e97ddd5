//! The tests of `verbs` again, on other devices.

use std::process::Command;

use crate::common::{Host, Run};
use crate::rig::{ADDRESS, LACKS, VARIABLES};

fn passes(command: &mut Command) {
    let output = command
        .args(["verbs::", "--test-threads=2"])
        .succeeds()
        .stdout;
    assert!(output.contains("verbs::transfer::"), "{output}");
}

fn passes_with(variables: &str, lacks: &str) {
    let host = Host::local();
    let mut command = host.command(std::env::current_exe().unwrap());
    passes(command.env(VARIABLES, variables).env(LACKS, lacks));
}

#[test]
fn through_the_libraries_that_are_opened_at_run_time() {
    let host = Host::local();
    passes(
        host.run(std::env::current_exe().unwrap())
            .env(ADDRESS, host.address()),
    );
}

#[test]
fn over_udp() {
    passes_with("SOFTVERBS_LINK=udp", "causes");
}

#[test]
fn shaken() {
    passes_with("SOFTVERBS_SHAKE=1", "");
}

#[test]
fn on_an_old_infiniband_adapter() {
    passes_with("SOFTVERBS_PROFILE=mthca-memfree", "windows placement");
}
