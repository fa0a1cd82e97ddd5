//! What is printed after a crash, and at a timeout.

use crate::common::{Host, Run};
use crate::{PROGRAMS, has_lines, softverbs};

#[test]
fn a_crash_prints_the_last_calls() {
    let expected = [
        "softverbs: process * (traced) crashed or was killed. Its last calls were:",
        "ibv_post_send(qp*<0x*>, {RDMA_WRITE, wr_id=999,",
        "ibv_post_send(qp*<0x*>, {RDMA_WRITE, wr_id=1000,",
        "completion on qp*: SUCCESS*wr_id=1000",
    ];
    for words in ["check", "run --timeout 600", "trace --summary"] {
        has_lines(
            &softverbs(&Host::local(), words, "crash").finish().stderr,
            &expected,
        );
    }
}

#[test]
fn only_a_job_that_fails_shows_a_crash_and_an_exit_is_none() {
    let host = Host::local();
    let shows = |program: &str, status: u8| {
        let script = format!("\"$0\" programs::{program}; exit {status}");
        let mut command = host.softverbs();
        command
            .args(["check", "--", "sh", "-c", &script])
            .arg(&*PROGRAMS);
        command.finish().stderr.contains("Its last calls were")
    };
    assert!(shows("crash", 1));
    assert!(!shows("crash", 0));
    assert!(!shows("threads_and_a_child", 1));
}

#[test]
fn a_timeout_says_where_each_thread_waits() {
    let host = Host::local();
    // On a busy machine the program may not have got to its hang in time.
    let outcomes = [1, 5, 30]
        .into_iter()
        .map(|seconds| softverbs(&host, &format!("run --timeout {seconds}"), "hang").finish());
    let outcome = outcomes
        .inspect(|outcome| eprintln!("{outcome}"))
        .find(|it| {
            it.stderr.contains("poll_for_ever") && it.stderr.contains("been in ibv_get_cq_event")
        });
    let outcome = outcome.expect("the program hangs");
    assert_eq!(outcome.status.code(), Some(124));
    has_lines(
        &outcome.stderr,
        &[
            "process * (traced):",
            "Thread * has been in ibv_get_cq_event(channel1, *) for ",
            "    hang * programs.c:",
            "Thread * has polled cq2 in vain for ",
            "    poll_for_ever  programs.c:",
            "Its last calls were:",
            "ibv_create_cq(context1, *) = cq2",
        ],
    );
    assert!(!outcome.stderr.contains("crashed"));
}
