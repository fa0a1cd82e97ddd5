//! Bad packets, from the program of `packets.c`, which is its own peer.

use crate::common::{Host, Run, compile};

fn run(case: &str) {
    let program = compile("packets", &["tests/wire/packets.c"]);
    let host = Host::isolated();
    let mut command = host.run(program);
    command
        .env("SOFTVERBS_NETDEV", "lo")
        .env("SOFTVERBS_LINK", "udp");
    let outcome = command.arg(case).succeeds();
    assert!(!outcome.stderr.contains("panicked"), "{outcome}");
}

#[test]
fn flawed_packets_are_dropped_and_counted() {
    run("dropped");
}

#[test]
fn wrong_requests_are_refused_with_the_right_nak() {
    run("refused");
}

#[test]
fn a_duplicate_read_of_memory_that_is_gone_is_refused() {
    run("unmapped");
}

#[test]
fn random_requests_touch_nothing_outside_the_region() {
    run("scrambled");
}

#[test]
fn a_congestion_notification_is_counted_and_halves_the_window() {
    run("congested");
}
