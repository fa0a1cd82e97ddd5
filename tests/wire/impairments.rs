//! The faults that act on packets, as unmodified programs see them.

use crate::capture::tshark;
use crate::common::{Host, Run, pingpong_seconds};
use crate::{case, checked, command, converse, counter, serve};

const ROUNDS: u64 = 10;

/// Runs checked transfers with a fault at both ends, and returns how far a counter of each has moved.
fn transfer(spec: &str, name: &str) -> [u64; 2] {
    let (hosts, options) = (Host::pair(), format!("--seed 1 --fault {spec}"));
    let [here, there] = &hosts;
    let line = |verb, count| format!("{} {verb} {} 7001 {count}", checked(), here.address());
    let before = hosts.each_ref().map(|host| counter(host, name));
    assert_eq!(before, [0, 0]);
    let server = serve(here, &options, &line("serve", 1));
    command(there, &options, &line("call", ROUNDS)).succeeds();
    server.succeeds();
    hosts.each_ref().map(|host| counter(host, name))
}

/// How many gaps a server sees when a fault strikes the first of four packets that leave together.
fn gaps_after(spec: &str) -> u64 {
    let ([here, there], name) = (Host::pair(), "port_rcv_out_of_sequence");
    assert_eq!(counter(&here, name), 0);
    let line = "ibv_rc_pingpong -g 1 -n 1 -s 4096 -m 1024";
    let server = serve(&here, "", line);
    let mut client = command(&there, &format!("--fault {spec},nth=1"), line);
    client.arg(here.address()).succeeds();
    server.succeeds();
    counter(&here, name)
}

/// The steps between the PSNs of 60 UC writes, as they come out of the faults. Nothing is sent twice.
fn steps(options: &str) -> Vec<u32> {
    let [here, there] = Host::pair();
    let options = format!("{options} --pcap all.pcap");
    let line = "ib_write_bw -c UC -s 64 -n 60 -x 1 -F";
    converse([&here, &there], &options, line);
    let file = there.home().join("all.pcap");
    let psns = tshark(&there, &file, "infiniband", "infiniband.bth.psn");
    let psns: Vec<u32> = psns.iter().map(|psn| psn.parse().unwrap()).collect();
    let step = |pair: &[u32]| pair[1].wrapping_sub(pair[0]) & 0xff_ffff;
    psns.windows(2).map(step).collect()
}

#[test]
fn dropped_packets_leave_gaps_and_are_sent_again() {
    assert!(gaps_after("drop") > 0);
    // The seed fixes what happens to the nth packet, and the client sends hundreds.
    assert!(transfer("drop=5%", "port_xmit_retransmissions")[1] > 0);
}

#[test]
fn duplicates_are_counted_and_nothing_happens_twice() {
    // Each round has four requests, and each request at least one packet.
    let [duplicates, _] = transfer("duplicate", "port_rcv_duplicates");
    assert!(duplicates >= 4 * ROUNDS, "{duplicates}");
}

#[test]
fn reordered_packets_arrive_out_of_sequence() {
    // A packet waits only 1 ms for the next, but longer if it is held anyway.
    let options = "--fault reorder,nth=2 --fault latency=1min";
    assert_eq!(steps(options)[..4], [2, 0xff_ffff, 2, 1]);
    transfer("reorder=10%", "port_rcv_out_of_sequence");
}

#[test]
fn a_delayed_packet_is_passed_by_later_ones() {
    assert!(gaps_after("delay=1min") > 0);
    transfer("delay=2ms,probability=5%", "port_rcv_out_of_sequence");
}

#[test]
fn corrupted_packets_fail_their_icrc() {
    // Each end's first packet is the connection manager's, which has to get through in the end.
    let spec = "corrupt,nth=1 --fault corrupt=5%";
    let counts = transfer(spec, "port_rcv_wrong_icrc");
    assert!(counts.iter().all(|count| *count > 0), "{counts:?}");
}

#[test]
fn a_latency_holds_every_packet_and_keeps_them_in_order() {
    assert_eq!(steps("--fault latency=3ms"), [1; 59]);
    let [here, there] = Host::pair();
    let line = "ibv_ud_pingpong -g 1 -n 11";
    let [_, client] = converse([&here, &there], "--fault latency=20ms", line);
    // Its clock starts after its first send.
    assert!(pingpong_seconds(&client) >= 0.4, "{client}");
}

#[test]
fn a_bandwidth_limit_holds_back_every_kind_of_qp() {
    let (host, options) = (Host::isolated(), "--fault bandwidth=500kB/s");
    let name = "a_bandwidth_limit_holds_back_every_kind_of_qp::processes";
    case(&host, options, name);
}

#[test]
fn a_bandwidth_limit_spares_other_qps() {
    let (host, options) = (Host::isolated(), "--fault bandwidth=1kbit/s,qp=1");
    case(&host, options, "a_bandwidth_limit_spares_other_qps");
}

#[test]
fn what_has_left_the_port_arrives_after_its_process_has_ended() {
    let [here, there] = Host::pair();
    let line = "ibv_ud_pingpong -g 1 -n 1";
    converse([&here, &there], "--fault latency=200ms", line);
}

#[test]
fn a_fault_strikes_only_the_qp_and_the_peer_that_it_names() {
    let ([here, there], line) = (Host::pair(), "ibv_rc_pingpong -g 1 -n 5");
    let spared = "--fault drop,qp=2 --fault drop,peer=192.0.2.9";
    converse([&here, &there], spared, line);
    let _server = serve(&here, "", line);
    let mut client = command(&there, "--fault drop,qp=1,peer=192.0.2.1", line);
    let outcome = client.arg(here.address()).finish();
    assert!(
        outcome.stderr.contains("retry counter exceeded"),
        "{outcome}"
    );
}

#[test]
fn the_seed_decides_which_packets_are_lost() {
    let gaps = |seed| steps(&format!("--seed {seed} --fault drop=30%"));
    let first = gaps(1);
    assert!(first.contains(&1) && first.contains(&2), "{first:?}");
    assert_eq!(gaps(1), first);
    assert_ne!(gaps(2), first);
}
