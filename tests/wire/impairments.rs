//! The faults that act on packets, as unmodified programs see them.

use crate::capture::tshark;
use crate::common::{Host, Run};
use crate::{case, checked, command, converse, counter, serve};

const ROUNDS: u64 = 10;

/// Runs checked transfers with a fault at both ends, and gives how far a counter of each has moved.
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

/// The last number that perftest's client prints.
fn figure(options: &str, line: &str) -> f64 {
    let [here, there] = Host::pair();
    let [_, client] = converse([&here, &there], options, &format!("{line} -x 1 -F"));
    let last = client.stdout.split_whitespace().next_back();
    (last.and_then(|word| word.parse().ok())).unwrap_or_else(|| panic!("{client}"))
}

#[test]
fn dropped_packets_leave_gaps_and_are_sent_again() {
    assert!(transfer("drop=5%", "port_rcv_out_of_sequence")[0] > 0);
}

#[test]
fn duplicates_are_counted_and_nothing_happens_twice() {
    // Each round has four requests, and each request at least one packet.
    let [duplicates, _] = transfer("duplicate", "port_rcv_duplicates");
    assert!(duplicates >= 4 * ROUNDS, "{duplicates}");
}

#[test]
fn reordered_packets_arrive_out_of_sequence() {
    assert!(transfer("reorder=10%", "port_rcv_out_of_sequence")[0] > 0);
}

#[test]
fn a_delayed_packet_is_passed_by_later_ones() {
    let spec = "delay=2ms,probability=5%";
    assert!(transfer(spec, "port_rcv_out_of_sequence")[0] > 0);
}

#[test]
fn corrupted_packets_fail_their_icrc() {
    let counts = transfer("corrupt=5%", "port_rcv_wrong_icrc");
    assert!(counts.iter().all(|count| *count > 0), "{counts:?}");
}

#[test]
fn a_latency_holds_every_packet_and_keeps_them_in_order() {
    assert_eq!(transfer("latency=3ms", "port_rcv_out_of_sequence"), [0, 0]);
    let line = "ib_send_lat -n 10 --output=latency";
    assert!(figure("--fault latency=20ms", line) > 19_000.0);
}

#[test]
fn a_bandwidth_limit_holds_back_every_kind_of_qp() {
    for test in ["write_bw", "read_bw", "write_bw -c UC", "send_bw -c UD"] {
        let line = format!("ib_{test} -s 1024 -n 100 --output=bandwidth");
        let mebibytes = figure("--fault bandwidth=500kB/s", &line);
        assert!(0.0 < mebibytes && mebibytes < 0.5, "{test}: {mebibytes}");
    }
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
    let [here, there] = Host::pair();
    let gaps = |seed, file| {
        let options = format!("--seed {seed} --fault drop=30% --pcap {file}");
        converse(
            [&here, &there],
            &options,
            "ib_write_bw -c UC -s 64 -n 60 -x 1 -F",
        );
        let psns = tshark(
            &there,
            &there.home().join(file),
            "infiniband",
            "infiniband.bth.psn",
        );
        let psns: Vec<u32> = psns.iter().map(|psn| psn.parse().unwrap()).collect();
        let steps = psns
            .windows(2)
            .map(|pair| pair[1].wrapping_sub(pair[0]) & 0xff_ffff);
        steps.collect::<Vec<_>>()
    };
    let first = gaps(1, "first.pcap");
    assert!(first.len() > 20 && first.contains(&2), "{first:?}");
    assert_eq!(gaps(1, "again.pcap"), first);
    assert_ne!(gaps(2, "other.pcap"), first);
}
