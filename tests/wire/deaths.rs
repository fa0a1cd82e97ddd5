//! What a process's peers learn when it is killed.

use std::fs;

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
fn a_message_that_its_receiver_saw_in_memory_is_acknowledged_before_it_exits() {
    last_message("spins");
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

fn pair_with_ipv6() -> [Host; 2] {
    let hosts = Host::pair();
    for (host, number) in hosts.iter().zip(1..) {
        host.ip(&format!("address add 2001:db8::{number}/64 dev eth0 nodad"));
    }
    hosts
}

#[test]
fn either_end_learns_that_the_last_process_of_a_host_was_killed() {
    let [here, there] = pair_with_ipv6();
    for (address, kills_server) in [(here.address(), true), ("2001:db8::1", false)] {
        let server = serve(&here, "", &events("listen", address, 7001));
        let client = connect(&there, "", &events("dial", address, 7001), &server, 1);
        let (victim, survivor) = if kills_server {
            (server, client)
        } else {
            (client, server)
        };
        kill(victim);
        survivor.wait_until_it_prints("DISCONNECTED 0");
    }
}

#[test]
fn another_process_speaks_for_a_killed_peer_and_not_for_a_stopped_one() {
    /// The bytes of a probe in a capture.
    const PROBE: u64 = 320;
    let [here, there] = Host::pair();
    let [server, _bystander] =
        [7001, 7002].map(|port| serve(&here, "", &events("listen", here.address(), port)));
    let line = events("dial", here.address(), 7001);
    let client = connect(&there, "--pcap probes.pcap", &line, &server, 1);
    server.signal(Signal::STOP);
    let captured = || {
        fs::metadata(there.home().join("probes.pcap"))
            .unwrap()
            .len()
    };
    let before = captured();
    client.wait_until("it has probed three times", || {
        captured() >= before + 3 * PROBE
    });
    assert_eq!(times(&client, "DISCONNECTED 0"), 0);
    kill(server);
    client.wait_until_it_prints("DISCONNECTED 0");
}

#[test]
fn an_error_for_a_data_packet_tells_of_a_death_too() {
    let [here, there] = Host::pair();
    let server = serve(&here, "", &events("listen", here.address(), 7001));
    let client = connect(
        &there,
        "",
        &events("write", here.address(), 7001),
        &server,
        1,
    );
    // Retransmissions can use up all the errors that a host will send, so the probes get none here.
    let rules = "add table inet probes; \
        add chain inet probes input { type filter hook input priority 0; }; \
        add rule inet probes input udp length 288 drop";
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    here.command("nft").env("PATH", path).arg(rules).succeeds();
    kill(server);
    client.wait_until_it_prints("DISCONNECTED 0");
}

#[test]
fn a_host_whose_port_is_closed_rejects() {
    let [here, there] = pair_with_ipv6();
    for address in [here.address(), "2001:db8::1"] {
        let client = command(&there, "", &events("dial", address, 7001)).start();
        client.wait_until_it_prints("REJECTED 8");
    }
}
