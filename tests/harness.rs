//! The harness gives other tests the conditions that they count on.

mod common;

use common::{Host, Run};

fn sh(host: &Host, script: &str) -> String {
    host.run("sh").args(["-ec", script]).succeeds().stdout
}

#[test]
fn an_isolated_host_sees_only_its_own_interfaces() {
    let host = Host::isolated();
    assert_eq!(
        sh(&host, "id -u; cd /sys/class/net; echo lo veth*"),
        "0\nlo veth0 veth1\n"
    );
    assert_eq!(sh(&host, "grep -c ^veth0 /proc/net/route"), "2\n");
}

#[test]
fn an_unprivileged_host_has_no_capabilities() {
    for host in [Host::local(), Host::isolated()].map(Host::unprivileged) {
        assert_ne!(sh(&host, "id -u; touch file"), "0\n");
        assert_eq!(
            sh(&host, "grep CapEff /proc/self/status"),
            "CapEff:\t0000000000000000\n"
        );
    }
}

#[test]
fn the_hosts_of_a_pair_reach_each_other() {
    let [a, b] = Host::pair().map(Host::unprivileged);
    assert_ne!(
        sh(&a, "readlink /proc/self/ns/net"),
        sh(&b, "readlink /proc/self/ns/net")
    );
    let server = a.command("qperf").start();
    server.wait_until_listening();
    b.command("qperf").args([a.address(), "quit"]).succeeds();
    server.succeeds();
}
