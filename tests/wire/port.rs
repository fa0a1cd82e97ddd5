//! Which link is chosen, and who holds the UDP port.

use std::net::Ipv4Addr;

use rustix::process::Signal;

use crate::common::{Host, Process, Run, compile};
use crate::{checked, command, converse, serve};

/// The addresses on which RoCE's port is open, as the kernel prints them.
fn open_addresses(host: &Host) -> Vec<String> {
    let mut cat = host.command("cat");
    let tables = cat
        .args(["/proc/net/udp", "/proc/net/udp6"])
        .succeeds()
        .stdout;
    let addresses = tables
        .split_whitespace()
        .filter_map(|word| word.strip_suffix(":12B7"));
    addresses.map(String::from).collect()
}

fn printed(ip: &str) -> String {
    let octets = ip.parse::<Ipv4Addr>().unwrap().octets();
    format!("{:08X}", u32::from_ne_bytes(octets))
}

fn listen(host: &Host, options: &str, port: u16, clients: u32) -> Process {
    let line = format!("{} serve {} {port} {clients}", checked(), host.address());
    serve(host, options, &line)
}

fn call(from: &Host, options: &str, to: &Host, port: u16) -> Process {
    let line = format!("{} call {} {port} 20", checked(), to.address());
    command(from, options, &line).start()
}

#[test]
fn a_process_is_reached_while_others_on_its_port_stop_or_die() {
    let [here, there] = Host::pair();
    let [first, stopped, third, last] =
        [7001, 7002, 7003, 7004].map(|port| listen(&here, "", port, 1));
    stopped.signal(Signal::STOP);
    call(&there, "", &here, 7003).succeeds();
    first.signal(Signal::KILL);
    first.finish();
    third.succeeds();
    call(&there, "", &here, 7004).succeeds();
    last.succeeds();

    let newcomer = listen(&here, "", 7005, 1);
    call(&there, "", &here, 7005).succeeds();
    newcomer.succeeds();
    stopped.signal(Signal::CONT);
    call(&there, "", &here, 7002).succeeds();
    stopped.succeeds();
}

#[test]
fn with_gro_a_stopped_process_swallows_no_packet_of_another() {
    let hosts = Host::pair();
    // A veth merges packets only if its own peer has no offloads.
    Host::bypass_bridge(&hosts);
    let [here, there] = hosts;
    let program = compile("merging", &["tests/wire/merging.c"]);
    let run = |host, words: &str| command(host, "", &format!("{} {words}", program.display()));
    for host in [&here, &there] {
        host.command(&program).arg("offload").succeeds();
    }
    let start = || {
        let receiver = run(&here, "receive").start();
        receiver.wait_until_it_prints("\n");
        receiver
    };
    let stopped = start();
    stopped.signal(Signal::STOP);
    let running = start();
    let [first, second] = [&stopped, &running].map(Process::stdout);
    run(
        &there,
        &format!("send 1 {} {}", first.trim(), second.trim()),
    )
    .succeeds();
    running.succeeds();
    stopped.signal(Signal::CONT);
    stopped.succeeds();
}

#[test]
fn one_srq_and_one_cq_serve_peers_on_both_links() {
    let [here, there] = Host::pair();
    let server = listen(&here, "", 7001, 4);
    let places = [
        (&here, ""),
        (&here, "--link udp"),
        (&there, ""),
        (&there, ""),
    ];
    for client in places.map(|(host, options)| call(host, options, &here, 7001)) {
        client.succeeds();
    }
    server.succeeds();
}

#[test]
fn a_local_peer_that_takes_only_udp_is_reached_that_way() {
    let host = Host::isolated();
    for line in ["ibv_rc_pingpong -g 1 -n 20", "ibv_ud_pingpong -g 1 -n 20"] {
        let server = serve(&host, "--link udp", line);
        command(&host, "", line).arg(host.address()).succeeds();
        server.succeeds();
    }
}

#[test]
fn on_loopback_a_listener_hears_a_caller_that_takes_only_udp() {
    let host = Host::isolated();
    let line = |verb, count| format!("{} {verb} 127.0.0.1 7001 {count}", checked());
    let server = serve(&host, "--netdev lo", &line("serve", 1));
    command(&host, "--netdev lo --link udp", &line("call", 2)).succeeds();
    server.succeeds();
}

#[test]
fn the_port_is_open_only_while_it_is_needed() {
    let host = Host::isolated();
    let opens = |options, line| {
        let _server = serve(&host, options, line);
        !open_addresses(&host).is_empty()
    };
    assert!(opens("", "ibv_ud_pingpong -g 1"));
    assert!(opens("", "rping -s"));
    assert!(!opens("", "ibv_rc_pingpong -g 1"));
    assert!(!opens("--link shm", "ibv_ud_pingpong -g 1"));
    assert!(!opens("--link shm", "rping -s"));
}

#[test]
fn a_listener_opens_the_port_only_on_its_own_address() {
    let host = Host::isolated();
    for link in ["--link auto", "--link udp"] {
        for (bound, open) in [
            ("127.0.0.1", "127.0.0.1"),
            ("::1", "127.0.0.1"),
            (host.address(), host.address()),
        ] {
            let _server = serve(&host, link, &format!("{} serve {bound} 7001 1", checked()));
            assert_eq!(open_addresses(&host), [printed(open)], "{link} {bound}");
        }
    }
}

#[test]
fn a_loopback_listener_hears_local_callers_on_either_link() {
    let host = Host::isolated();
    let line = |verb, count| format!("{} {verb} 127.0.0.1 7001 {count}", checked());
    for (serving, calling) in [("", "--link udp"), ("--link udp", "")] {
        let server = serve(&host, serving, &line("serve", 1));
        command(&host, calling, &line("call", 2)).succeeds();
        server.succeeds();
    }
}

/// Checks that two local programs communicate without the UDP port, and that each says why in one line.
fn goes_on_without_the_port(host: &Host, cause: &str) {
    for outcome in converse([host, host], "", "ibv_ud_pingpong -g 1 -n 20") {
        let lines: Vec<_> = outcome.stderr.lines().collect();
        let says = |text| lines[0].contains(text);
        assert!(
            lines.len() == 1 && says(cause) && says("--udp-port"),
            "{outcome}"
        );
    }
}

#[test]
fn a_port_that_another_fabric_holds_is_named_and_local_traffic_goes_on() {
    let [here, there] = Host::pair();
    let _holder = listen(&here, "--fabric other", 7001, 1);
    goes_on_without_the_port(&here, "another fabric");
    converse(
        [&here, &there],
        "--udp-port 4792",
        "ibv_ud_pingpong -g 1 -n 20",
    );
}

#[test]
#[ignore = "only root can run programs as two users"]
fn as_root_a_port_that_another_user_holds_is_named_and_stays_theirs() {
    let [here, there] = Host::pair();
    let holder = listen(&here, "", 7001, 1);
    let here = here.unprivileged();
    goes_on_without_the_port(&here, "another user");
    call(&there, "", &here, 7001).succeeds();
    holder.succeeds();
}

#[test]
fn a_call_to_a_port_without_a_listener_is_rejected() {
    let [here, there] = Host::pair();
    let _other = listen(&here, "", 7001, 1);
    let outcome = call(&there, "", &here, 7002).finish();
    assert_eq!(
        outcome.stdout, "got RDMA_CM_EVENT_REJECTED, status 8\n",
        "{outcome}"
    );
}

#[test]
fn link_local_addresses_reach_the_other_host() {
    let [here, there] = Host::pair();
    for line in ["ibv_rc_pingpong -g 0 -n 20", "ibv_ud_pingpong -g 0 -n 20"] {
        converse([&here, &there], "", line);
    }
}
