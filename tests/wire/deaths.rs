//! What a process's peers learn when it is killed.

use rustix::process::Signal;

use crate::common::{Host, Process, Run, compile};
use crate::{command, serve};

/// A line that runs the program of `events.c`.
fn events(verb: &str, address: &str, port: u16) -> String {
    let program = compile("events", &["tests/wire/events.c"]);
    format!("{} {verb} {address} {port}", program.display())
}

fn times(process: &Process, event: &str) -> usize {
    process
        .stdout()
        .lines()
        .filter(|line| *line == event)
        .count()
}

/// Starts a client, and waits until the server has `count` connections in all.
fn connect(from: &Host, options: &str, line: &str, server: &Process, count: usize) -> Process {
    let client = command(from, options, line).start();
    client.wait_until("it has an answer", || {
        times(server, "ESTABLISHED 0") == count || client.stdout().contains("REJECTED")
    });
    assert!(!client.stdout().contains("REJECTED"), "{}", client.stdout());
    client
}

fn kill(process: Process) {
    process.signal(Signal::KILL);
    process.finish();
}

fn last_message(way: &str) {
    let program = compile("last-message", &["tests/wire/last_message.c"]);
    let line = format!("{} {way}", program.display());
    let host = Host::isolated();
    command(&host, "--link udp", &line).succeeds();
}

#[test]
fn the_last_message_of_a_ping_pong_is_acknowledged() {
    last_message("polls");
}

#[test]
fn a_message_that_woke_its_receiver_is_acknowledged() {
    last_message("sleeps");
}

#[test]
fn a_client_with_a_dead_ones_qp_number_is_not_refused_as_stale() {
    let [here, there] = Host::pair();
    let server = serve(&here, "", &events("listen", here.address(), 7001));
    let line = events("dial", here.address(), 7001);
    for count in 1..=4 {
        kill(connect(&there, "", &line, &server, count));
        assert!(times(&server, "DISCONNECTED 0") >= count - 1);
    }
}
