//! `doctor`, on this machine and with parts of it taken away.

use std::net::UdpSocket;

use crate::common::{Host, Outcome, Run, SOFTVERBS, compile};
use crate::scene::{Scene, says};

fn under_seccomp(action: &str) -> Outcome {
    let (host, refuse) = (Host::local(), compile("refuse", &["tests/live/refuse.c"]));
    host.command(refuse)
        .args([action, SOFTVERBS, "doctor"])
        .finish()
}

#[test]
fn what_the_tests_rely_on_is_found_to_work() {
    let report = Host::local().softverbs().arg("doctor").succeeds().stdout;
    let lines = [
        "ok      a device opens",
        "ok      `softverbs ps` finds it",
        "ok      /proc/self/mem",
        "ok      --map-memory",
        "ok      UDP over IPv4",
        "ok      steering",
        "no      the device is on lo",
        "Programs can run here.",
    ];
    says(&report, &lines);
}

#[test]
fn a_refused_way_to_memory_is_named_with_its_remedy() {
    let outcome = under_seccomp("errno");
    let words = [
        "no      process_vm_writev",
        "not permitted",
        "a seccomp filter",
    ];
    says(&outcome.stdout, &words);
    assert!(outcome.status.success(), "{outcome}");
}

#[test]
fn a_filter_that_would_kill_programs_fails_the_machine() {
    let outcome = under_seccomp("kill");
    says(
        &outcome.stdout,
        &["broken  process_vm_writev", "kills its process"],
    );
    assert_eq!(outcome.status.code(), Some(1));
}

#[test]
fn a_file_size_limit_that_leaves_no_room_fails_the_machine() {
    let host = Host::local();
    let script = r#"ulimit -f 100; exec "$0" doctor"#;
    let outcome = host.command("sh").args(["-c", script, SOFTVERBS]).finish();
    says(&outcome.stdout, &["broken  a device opens", "ulimit -f"]);
    assert_eq!(outcome.status.code(), Some(1));
}

#[test]
fn it_tells_who_has_the_port() {
    let (host, other) = (Host::local(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let port = other.local_addr().unwrap().port().to_string();
    let outcome = host
        .softverbs()
        .args(["doctor", "--udp-port", &port])
        .succeeds();
    says(&outcome.stdout, &["held by another program", "--udp-port"]);

    let scene = Scene::pair("stream", "udp");
    let outcome = scene.host.softverbs().arg("doctor").succeeds();
    says(&outcome.stdout, &["held by your softverbs processes"]);
}

#[cfg(feature = "system-tests")]
#[test]
fn it_tells_what_the_mtu_of_the_interface_costs() {
    let host = Host::isolated();
    let doctor = || host.softverbs().arg("doctor").succeeds().stdout;
    says(
        &doctor(),
        &[
            "path MTU of 1024",
            "set the MTU of veth0",
            "UDP port 4791 is free",
        ],
    );
    host.ip("link set veth0 mtu 4200");
    says(
        &doctor(),
        &["ok      the device is on veth0", "path MTU of 4096"],
    );
}
