//! `--timeout`.

use std::fs;
use std::process::Command;

use crate::common::{Host, Outcome, Run};
use crate::scene::{program, says};

const TIMED_OUT: Option<i32> = Some(124);

/// Runs `softverbs ACTION --timeout` on the command that `add` gives. If a busy machine keeps the job
/// from printing `ready` in time, it is run again with a longer timeout.
fn time_out(host: &Host, action: &str, ready: &[&str], add: impl Fn(&mut Command)) -> Outcome {
    let mut outcomes = ["1", "5", "30"].into_iter().map(|seconds| {
        let mut command = host.softverbs();
        add(command.args([action, "--timeout", seconds, "--"]));
        command.finish()
    });
    let was_ready = |outcome: &Outcome| {
        ready
            .iter()
            .all(|part| outcome.stdout.contains(part) || outcome.stderr.contains(part))
    };
    let outcome = outcomes.find(|outcome| {
        eprintln!("{outcome}");
        was_ready(outcome)
    });
    let outcome = outcome.unwrap_or_else(|| panic!("the job never printed {ready:?}"));
    assert_eq!(outcome.status.code(), TIMED_OUT, "{outcome}");
    outcome
}

#[test]
fn a_job_that_hangs_is_explained_and_ended() {
    for action in ["run", "check"] {
        let ready = [
            "side 1 is ready",
            "(responder), has no receive posted on SRQ 0",
        ];
        let outcome = time_out(&Host::local(), action, &ready, |command| {
            command.arg(program()).arg("scenes::no_receive::processes");
        });
        says(
            &outcome.stderr,
            &["--timeout: the job is still running after", "3/64"],
        );
    }
}

#[test]
fn a_process_that_has_detached_and_ignores_sigterm_is_ended_too() {
    let script = r#"(setsid sh -c 'trap "" TERM; echo "pid $$"; exec sleep 200' &); sleep 200"#;
    let outcome = time_out(&Host::local(), "run", &["pid "], |command| {
        command.args(["sh", "-c", script]);
    });
    says(
        &outcome.stderr,
        &["None of its processes has a device open."],
    );
    let pid = outcome.stdout.trim_start_matches("pid ").trim();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    assert!(
        status.is_empty() || status.contains("State:\tZ"),
        "{status}"
    );
}

#[test]
fn a_job_that_ends_in_time_keeps_its_status() {
    let host = Host::local();
    let run = |seconds| {
        host.softverbs()
            .args(["run", "--timeout", seconds, "--", "sh", "-c", "exit 7"])
            .finish()
    };
    assert_eq!(run("600").status.code(), Some(7));
    for seconds in ["0", "soon", "nan", "1e400"] {
        let outcome = run(seconds);
        assert_eq!(outcome.status.code(), Some(2), "{outcome}");
        says(&outcome.stderr, &["it must be a number of seconds above 0"]);
    }
}
