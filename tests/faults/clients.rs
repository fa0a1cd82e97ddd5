//! Debian's programs, unmodified, see each fault. Those of packets are in `wire/impairments.rs`.

use crate::common::{Host, Outcome, Run, listens_on_cm, listens_on_tcp, pingpong_seconds};
use crate::softverbs;

const PINGPONG: (&str, &str) = (
    "ibv_rc_pingpong -g 1 -n 50",
    "ibv_rc_pingpong -g 1 -n 50 192.0.2.1",
);
const RPING: (&str, &str) = ("rping -s -C 50", "rping -c -C 50 -a 192.0.2.1");

/// The outcome of a client that has the fault, which must fire and draw no blame from the checker.
fn client(link: &str, spec: &str, (server, client): (&str, &str)) -> Outcome {
    let host = Host::isolated().with("SOFTVERBS_LINK", link);
    let server = softverbs(&host, &format!("run -- {server}")).start();
    server.wait_until("it listens", || {
        listens_on_cm(server.id()) || listens_on_tcp(server.id())
    });
    // They post one buffer many times, with or without faults.
    let check = "check --allow overlapping-buffers --require faults";
    let words = format!("{check} --fault {spec} -- {client}");
    let mut command = softverbs(&host, &words);
    host.remove_own_race(&mut command, client, &host);
    let outcome = command.finish();
    let is_blamed = ["error[", "warning[", "--require"].map(|it| outcome.stderr.contains(it));
    assert_eq!(is_blamed, [false; 3], "{outcome}");
    outcome
}

fn sees(spec: &str, programs: (&str, &str), complaint: &str) {
    for link in ["auto", "udp"] {
        let outcome = client(link, spec, programs);
        assert!(outcome.stderr.contains(complaint), "{outcome}");
    }
}

#[test]
fn traffic_counts_if_the_device_is_closed_before_the_command_looks() {
    let (host, (server, client)) = (Host::isolated(), PINGPONG);
    let server = softverbs(&host, &format!("run -- {server}")).start();
    server.wait_until_listening();
    let mut run = softverbs(&host, "run --require traffic -- sh -c");
    run.arg(format!("kill -STOP $PPID; {client}; kill -CONT $PPID"));
    run.succeeds();
    server.succeeds();
}

#[test]
fn a_call_fails() {
    sees("call=ibv_reg_mr", PINGPONG, "Couldn't register MR");
    sees("call=ibv_post_send,nth=9", PINGPONG, "Couldn't post send");
    sees("call=ibv_poll_cq,errno=EIO", PINGPONG, "poll CQ failed -5");
    sees(
        "call=rdma_resolve_addr,errno=EACCES",
        RPING,
        "Permission denied",
    );
}

#[test]
fn a_request_or_a_receive_fails() {
    sees(
        "op=send,status=RETRY_EXC_ERR,nth=9",
        PINGPONG,
        "exceeded (12)",
    );
    sees(
        "op=recv,status=LOC_LEN_ERR,nth=9",
        PINGPONG,
        "length error (1)",
    );
    let writes = (
        "ib_write_bw -x 1 -F -n 200",
        "ib_write_bw -x 1 -F -n 200 192.0.2.1",
    );
    sees(
        "op=write,status=REM_ACCESS_ERR,nth=100",
        writes,
        "status 10",
    );
}

#[test]
fn the_port_goes_down() {
    sees("port=down,nth=9", PINGPONG, "exceeded (12)");
    let words = "run --fault port=down -- ibv_devinfo";
    let outcome = softverbs(&Host::local(), words).succeeds();
    assert!(outcome.stdout.contains("PORT_DOWN"), "{outcome}");
}

#[test]
fn the_port_comes_up_again_before_retries_run_out() {
    let writes = (
        "ib_write_bw -x 1 -F -n 50 -u 20",
        "ib_write_bw -x 1 -F -n 50 -u 20 192.0.2.1",
    );
    let outcome = client("udp", "port=down,nth=9,for=20ms", writes);
    assert!(outcome.status.success(), "{outcome}");
}

#[test]
fn a_watcher_gets_the_events_of_the_port_and_the_device() {
    let host = Host::local();
    let watcher = softverbs(&host, "run -- stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_until_it_prints("async event FD");
    let words = format!("inject {} port=down port=up fatal", watcher.id());
    softverbs(&host, &words).succeeds();
    watcher.wait_until_it_prints(
        "PORT_ERR (10), port 1\n  event_type IBV_EVENT_PORT_ACTIVE (9), port 1\n  \
         event_type IBV_EVENT_DEVICE_FATAL",
    );
}

#[test]
fn the_device_fails() {
    sees("fatal,nth=9", PINGPONG, "Flushed Error (5)");
}

#[test]
fn a_connection_is_refused_or_broken() {
    sees("cm=reject", RPING, "RDMA_CM_EVENT_REJECTED, error 28");
    sees("cm=timeout", RPING, "RDMA_CM_EVENT_UNREACHABLE, error -110");
    let endless = ("rping -s", "rping -c -a 192.0.2.1");
    sees("cm=disconnect,nth=9", endless, "DISCONNECT EVENT");
}

#[test]
fn shared_memory_gets_a_latency_and_a_bandwidth_limit() {
    // The client's clock starts after the first of its 50 sends, which have 4,096 bytes each.
    for spec in ["latency=10ms", "bandwidth=400kB/s"] {
        let outcome = client("shm", spec, PINGPONG);
        assert!(pingpong_seconds(&outcome) >= 0.49, "{outcome}");
    }
}
