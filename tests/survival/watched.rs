//! The programs of `watched.c`, under sanitizers, valgrind and gdb.

use std::path::Path;

use crate::common::{Host, Outcome, Run};

const CORRECT: [&str; 3] = [
    "transfers::processes",
    "threads_share_queues",
    "a_child_opens_the_device_again",
];

/// `tool` comes before the program on the command line.
fn run(tool: &[&str], program: &Path, case: &str, link: &str) -> Outcome {
    let host = Host::local();
    let mut command = host.run("env");
    command
        .args(tool)
        .arg(program)
        .arg(format!("watched::{case}"));
    command.env("SOFTVERBS_LINK", link).finish()
}

/// Runs each correct program on each link, and gives `judge` the ones that succeed.
fn run_correct(tool: &[&str], program: &Path, judge: impl Fn(&Outcome) -> bool) {
    // A leak check in a forked child is slow, and the link makes no difference to it.
    for (link, cases) in [("shm", &CORRECT[..]), ("udp", &CORRECT[..2])] {
        for case in cases {
            let outcome = run(tool, program, case, link);
            assert!(
                outcome.status.success() && judge(&outcome),
                "{link}: {outcome}"
            );
        }
    }
}

#[track_caller]
fn finds(tool: &[&str], program: &Path, case: &str, report: &str) {
    let outcome = run(tool, program, case, "shm");
    assert!(
        !outcome.status.success() && outcome.stderr.contains(report),
        "{outcome}"
    );
}

/// Older sanitizers cannot start under the address randomisation of newer kernels.
const FIXED_ADDRESSES: &[&str] = &["setarch", "-R"];

#[test]
fn address_sanitizer_finds_only_the_programs_mistakes() {
    let program = crate::cases("watched-asan", "watched", &["-fsanitize=address"]);
    run_correct(FIXED_ADDRESSES, &program, |outcome| {
        // It says of any forked child which threads it misses, and which suppressions it has used.
        outcome.stderr.is_empty()
            || outcome.stderr.contains("was not suspended") && !outcome.stderr.contains("ERROR")
    });
    finds(
        FIXED_ADDRESSES,
        &program,
        "reads_past_its_buffer",
        "heap-buffer-overflow",
    );
    finds(FIXED_ADDRESSES, &program, "leaks", "detected memory leaks");
}

#[test]
fn thread_sanitizer_finds_only_the_programs_mistakes() {
    let program = crate::cases("watched-tsan", "watched", &["-fsanitize=thread"]);
    run_correct(FIXED_ADDRESSES, &program, |outcome| {
        outcome.stderr.is_empty()
    });
    finds(FIXED_ADDRESSES, &program, "races", "data race");
}

#[test]
fn valgrind_finds_only_the_programs_mistakes() {
    let valgrind = [
        "valgrind",
        "--quiet",
        "--leak-check=full",
        "--error-exitcode=9",
    ];
    let program = crate::cases("watched", "watched", &[]);
    run_correct(&valgrind, &program, |outcome| outcome.stderr.is_empty());
    finds(&valgrind, &program, "reads_past_its_buffer", "Invalid read");
    finds(&valgrind, &program, "leaks", "definitely lost");
}

#[test]
fn gdb_has_no_reason_to_stop() {
    let gdb = [
        "gdb",
        "-nx",
        "-batch",
        "-return-child-result",
        "-ex",
        "run",
        "--args",
    ];
    let program = crate::cases("watched", "watched", &[]);
    run_correct(&gdb, &program, |outcome| {
        outcome.stdout.contains("exited normally") && !outcome.stdout.contains("signal")
    });
}
