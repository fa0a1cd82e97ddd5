//! `--require`.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::common::{Host, Run, SOFTVERBS};
use crate::{PROGRAM, ends_with, softverbs, subject};

/// Runs subjects in turn from a shell, which ends well whatever they do.
fn script(host: &Host, words: &str, subjects: &str) -> Command {
    let script = format!("for name in {subjects}; do \"$0\" subjects::$name; done; true");
    let mut command = softverbs(host, words);
    command.args(["--", "sh", "-c", &script]).arg(&*PROGRAM);
    command
}

#[test]
fn a_run_without_traffic_fails_and_says_how_far_it_came() {
    let host = Host::local();
    let outcome = softverbs(&host, "run --require traffic -- true").finish();
    ends_with(outcome, 67, "no process opened the device");
    for action in ["run", "check"] {
        let words = format!("{action} --require traffic");
        ends_with(
            subject(&host, &words, "is_idle").finish(),
            67,
            "carried nothing",
        );
    }
}

#[test]
fn traffic_is_summed_over_processes_that_close_the_device_or_are_killed() {
    let host = Host::local();
    let run = |amount| {
        let words = format!("run --require traffic={amount}");
        script(
            &host,
            &words,
            "writes_1000_bytes_and_closes writes_1000_bytes_and_is_killed",
        )
        .finish()
    };
    assert!(run("2000").status.success());
    ends_with(run("2k"), 67, "the device carried 2000 bytes, and not 2048");
    ends_with(run("lots"), 2, "must be a whole number of bytes");
}

#[test]
fn what_a_killed_process_did_counts() {
    let host = Host::local();
    for options in [
        "--require traffic",
        "--require faults --fault op=send",
        "--require faults --fault op=recv",
        "--require traffic,faults --fault call=ibv_create_qp,nth=3 --fault op=send,nth=9",
    ] {
        let words = format!("run {options}");
        let outcome = script(&host, &words, "is_idle sends_and_is_killed").finish();
        if options.contains("nth") {
            let lines: Vec<_> = (outcome.stderr.lines())
                .filter(|it| it.contains("--require"))
                .collect();
            let idle = "softverbs: --require faults: call=ibv_create_qp,nth=3 never fired";
            assert_eq!((lines.len(), lines[0]), (2, idle), "{outcome}");
        }
        assert_eq!(
            outcome.status.success(),
            !options.contains("nth"),
            "{outcome}"
        );
    }
}

#[test]
fn a_fault_must_be_armed_and_fire_in_some_process() {
    let host = Host::local();
    let outcome = subject(&host, "run --require faults", "is_idle").finish();
    ends_with(outcome, 67, "no fault was armed");
    let words = "run --require faults --fault fatal,program=other";
    ends_with(subject(&host, words, "is_idle").finish(), 67, "never fired");
    let words = "run --require faults --fault call=ibv_get_device_list";
    script(&host, words, "is_idle").succeeds();
}

#[test]
fn a_fault_that_the_program_arms_must_fire_too() {
    let (host, case) = (Host::local(), "an_unreliable_qp_stops_only_its_send_queue");
    let mut run = softverbs(&host, "run --require faults --");
    run.arg(&*PROGRAM)
        .arg(format!("fault_requests::{case}::processes"));
    ends_with(run.finish(), 67, "op=send,status=RETRY_EXC_ERR never fired");
}

#[test]
fn a_command_that_fails_keeps_its_status_or_its_signal() {
    let host = Host::local();
    let outcome = softverbs(&host, "run --require traffic -- false").finish();
    ends_with(outcome, 1, "--require traffic");
    let outcome = subject(&host, "run --require traffic", "sends_and_is_killed").finish();
    assert_eq!((outcome.status.signal(), &*outcome.stderr), (Some(9), ""));
}

#[test]
fn an_outer_run_sees_through_an_inner_one_and_a_long_temporary_directory() {
    let host = Host::local();
    let long = host.home().join("x".repeat(120));
    std::fs::create_dir(&long).unwrap();
    let inner = script(&host, "run --require traffic", "sends_and_is_killed");
    let mut outer = softverbs(&host, "run --require traffic --");
    outer
        .env("TMPDIR", &long)
        .arg(SOFTVERBS)
        .args(inner.get_args())
        .succeeds();
    assert_eq!(std::fs::read_dir(long).unwrap().count(), 0);
}

#[cfg(feature = "system-tests")]
#[test]
fn a_process_in_another_network_namespace_counts() {
    let host = Host::isolated().with("SOFTVERBS_NETDEV", "lo");
    let script =
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; \"$0\" subjects::sends_and_is_killed; true";
    let mut run = softverbs(&host, "run --require traffic -- unshare --net sh -c");
    run.arg(script).arg(&*PROGRAM).succeeds();
}
