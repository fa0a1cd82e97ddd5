//! The lines, their filters, and the summary.

use std::collections::BTreeSet;

use crate::common::{Host, Run, SOFTVERBS, compile};
use crate::{EXCHANGE, PROGRAMS, has_lines, softverbs};

fn trace(options: &str, program: &str) -> String {
    softverbs(&Host::local(), &format!("trace {options}"), program)
        .succeeds()
        .stderr
}

#[test]
fn the_calls_of_two_processes_are_decoded_and_come_in_causal_order() {
    for link in ["shm", "udp"] {
        let text = trace(&format!("--link {link}"), EXCHANGE);
        has_lines(
            &text,
            &[
                "--- process * (client) ---",
                "ibv_open_device(*\"softverbs0\") = context1 <",
                "ibv_reg_mr*(pd1, addr=0x*length=65536, *access=LOCAL_WRITE|REMOTE_WRITE|REMOTE_READ|REMOTE_ATOMIC) = mr1 {lkey=0x",
                "ibv_modify_qp(qp1<0x*>, qp_state=RTR, path_mtu=*dest_qp_num=0x*dgid=*) = 0 <",
                "ibv_post_recv(qp1<0x*>, {RECV, wr_id=12, length=1000, addr=0x*}) = 0 <",
                "ibv_post_send(qp1<0x*>, {SEND, wr_id=1, length=100, *, SIGNALED}) = 0 <",
                "completion on qp1<0x*>: SUCCESS, RECV, wr_id=11, byte_len=100 <* since its post>",
                "ibv_destroy_qp(qp1<0x*>) = 0 <",
            ],
        );
        has_lines(
            &text,
            &[
                "{RDMA_WRITE, wr_id=2, length=4096, *remote_addr=0x*, rkey=0x",
                "SUCCESS, RDMA_READ, wr_id=3",
                "{SEND_WITH_IMM, wr_id=4, *imm_data=0x1234, SIGNALED}",
                "RECV, wr_id=12, byte_len=200, imm_data=0x1234",
            ],
        );
        let folded = text.lines().filter_map(|line| {
            line.split_once("= empty, ")?
                .1
                .split(' ')
                .next()?
                .parse()
                .ok()
        });
        assert!(
            folded.max() >= Some(1000u64) && text.lines().count() < 500,
            "{text}"
        );
    }
}

#[test]
fn the_requests_of_a_batch_are_shown_where_it_completes() {
    let text = trace("", "exchange::wr_api::processes");
    has_lines(
        &text,
        &[
            "ibv_wr_start(qp1<",
            "ibv_wr_send(qp1<",
            "ibv_wr_complete(qp1<0x*>, {SEND, wr_id=1, length=100",
        ],
    );
}

#[test]
fn a_refusal_has_its_cause_and_errors_and_events_have_lines() {
    has_lines(
        &trace("", "failures"),
        &[
            "ibv_post_send(qp3<0x*>, {SEND, wr_id=5, *} not posted) = 22 (Invalid argument: *RESET",
            "completion on qp1<0x*>: REM_ACCESS_ERR, RDMA_WRITE, wr_id=6",
            "IBV_EVENT_QP_ACCESS_ERR on qp2<",
        ],
    );
}

#[test]
fn cm_calls_show_their_addresses_their_verbs_and_their_events() {
    let (host, program) = (
        Host::local(),
        compile("traced-cm", &["tests/cm/rig.c", "tests/cm/refusals.c"]),
    );
    let mut command = host.softverbs();
    command
        .args(["trace", "--"])
        .arg(program)
        .args([host.address(), "a_rejection_carries_private_data"]);
    has_lines(
        &command.succeeds().stderr,
        &[
            "rdma_bind_addr(id1, addr=127.0.0.1:7471) = 0",
            "rdma_resolve_addr(id2, *dst_addr=127.0.0.1:7471",
            "  RDMA_CM_EVENT_ROUTE_RESOLVED on id2: status=0",
            "rdma_create_qp(id2",
            "   ibv_modify_qp(qp1<0x*>, qp_state=INIT",
            "  RDMA_CM_EVENT_CONNECT_REQUEST on id3: status=0, *listen_id=id1",
            "rdma_reject(id3",
            "  RDMA_CM_EVENT_REJECTED on id2: status=28",
        ],
    );
}

#[test]
fn a_call_that_blocks_is_shown_while_it_does() {
    let host = Host::local();
    let running = softverbs(&host, "trace", "hang").start();
    running.wait_until("the call is shown", || {
        running.stderr().lines().any(|line| {
            line.contains("ibv_get_cq_event(channel1") && line.ends_with("<unfinished>")
        })
    });
}

#[test]
fn threads_a_forked_child_and_exit_handlers_are_traced() {
    let text = trace("", "threads_and_a_child");
    let callers = |call: &str| -> BTreeSet<_> {
        let lines = text.lines().filter(|line| line.contains(call));
        lines
            .map(|line| line.split(' ').nth(1).unwrap().split_once('/').unwrap())
            .collect()
    };
    let (threads, child, closing) = (
        callers("ibv_dealloc_pd("),
        callers("cqe=77"),
        callers("ibv_close_device("),
    );
    assert_eq!(
        [threads.len(), child.len(), closing.len()],
        [3, 1, 1],
        "{text}"
    );
    let parent = closing.first().unwrap().0;
    assert!(
        threads
            .iter()
            .all(|(pid, thread)| *pid == parent && *thread != parent),
        "{text}"
    );
    assert_ne!(child.first().unwrap().0, parent);
}

#[test]
fn filters_choose_calls_and_qps_and_name_a_pattern_that_matched_nothing() {
    let text = trace("--call ibv_post_*,ibv_post_snd --except *recv", EXCHANGE);
    assert_eq!(
        (
            text.matches(" ibv_post_send(").count(),
            text.matches(") = ").count()
        ),
        (4, 4),
        "{text}"
    );
    has_lines(
        &text,
        &["softverbs: --call ibv_post_snd: no such call was made"],
    );

    let text = trace("--qp qp2", "failures");
    has_lines(
        &text,
        &[
            "ibv_create_qp*= qp2<",
            "ibv_modify_qp(qp2<",
            "IBV_EVENT_QP_ACCESS_ERR on qp2<",
        ],
    );
    assert!(
        !text.contains("qp1<") && !text.contains("ibv_reg_mr"),
        "{text}"
    );

    for (option, cause) in [
        ("--qp cq1", "it must be a QP number"),
        ("--output no/such/file", "cannot write the trace"),
    ] {
        let outcome = softverbs(&Host::local(), &format!("trace {option}"), EXCHANGE).finish();
        assert!(
            outcome.status.code() == Some(2) && outcome.stderr.contains(cause),
            "{outcome}"
        );
    }
}

/// The words of the first line that has all of `parts`.
fn row<'a>(text: &'a str, parts: &[&str]) -> Vec<&'a str> {
    let line = text
        .lines()
        .find(|line| parts.iter().all(|part| line.contains(part)));
    line.unwrap_or_else(|| panic!("no {parts:?} in:\n{text}"))
        .split_whitespace()
        .collect()
}

#[test]
fn the_summary_counts_calls_and_gives_each_qps_sizes() {
    let text = trace("--summary", EXCHANGE);
    assert_eq!(row(&text, &["ibv_post_send "])[1..3], ["4", "0"]);
    assert_eq!(
        row(&text, &["(<server&>)", " RECV "])[4..11],
        ["2", "0", "300", "B", "100", "100", "200"]
    );
    // An unsignaled request has a size, but no completion to time.
    assert_eq!(
        row(&text, &["(client)", " RDMA_WRITE "])[8..],
        ["4096", "4096", "4096", "-", "-", "-", "-"]
    );
    assert!(
        !row(&text, &["(client)", " RDMA_READ "]).contains(&"-"),
        "{text}"
    );
}

#[test]
fn the_summary_loses_nothing_to_a_program_that_is_faster_than_the_command() {
    let text = trace("--summary", "flood");
    assert_eq!(row(&text, &[" RDMA_WRITE "])[4], "384000", "{text}");
}

#[test]
fn a_trace_and_a_check_can_run_inside_each_other() {
    let host = Host::local();
    let mut command = host.softverbs();
    command.args(["trace", "--summary", "--", SOFTVERBS, "check", "--"]);
    let text = command
        .arg(&*PROGRAMS)
        .arg(format!("programs::{EXCHANGE}"))
        .succeeds()
        .stderr;
    has_lines(
        &text,
        &[
            "Checked 2 processes, 2 QPs and 4.40 kB of traffic.",
            "ibv_post_send ",
        ],
    );
}

/// Our own library stands in for the system's.
#[test]
fn the_systems_libraries_are_traced_and_their_traffic_is_counted() {
    let host = Host::local();
    let mut command = host.run(SOFTVERBS);
    command.args(["trace", "--system", "--require", "traffic=4K", "--"]);
    let text = command
        .arg(&*PROGRAMS)
        .arg(format!("programs::{EXCHANGE}"))
        .succeeds()
        .stderr;
    has_lines(
        &text,
        &[
            "{SEND, wr_id=1, length=100,",
            "SUCCESS, RECV, wr_id=11, byte_len=100 <",
        ],
    );
    assert_eq!(text.matches(" ibv_post_send(").count(), 4, "{text}");
}
