//! `softverbs inject`.

use rustix::process::Signal;

use crate::common::{Host, Outcome, Process, Run};
use crate::{ends_with, softverbs, subject};

fn writer(host: &Host, options: &str) -> Process {
    let writer = subject(host, &format!("run {options}"), "writes_until_that_fails").start();
    writer.wait_until_it_prints("ready");
    writer
}

fn inject(host: &Host, target: &Process, words: &str) -> Outcome {
    softverbs(host, &format!("inject {} {words}", target.id())).finish()
}

#[test]
fn a_running_process_meets_the_fault() {
    let host = Host::local();
    for (spec, status) in [
        (
            "op=write,status=REM_ACCESS_ERR,nth=3",
            "remote access error",
        ),
        ("port=down", "retry counter exceeded"),
        ("fatal", "Flushed"),
    ] {
        let writer = writer(&host, "");
        ends_with(inject(&host, &writer, spec), 0, "");
        let outcome = writer.succeeds();
        assert!(outcome.stdout.contains(status), "{outcome}");
    }
}

#[test]
fn clearing_removes_the_faults_of_the_run() {
    let host = Host::local();
    let writer = writer(&host, &"--fault op=recv ".repeat(8));
    ends_with(inject(&host, &writer, "op=recv"), 2, "at most 8");
    ends_with(inject(&host, &writer, "--clear op=recv op=any"), 0, "");
    writer.succeeds();
}

#[test]
fn what_cannot_fire_there_is_refused_and_nothing_is_armed() {
    let host = Host::local();
    let writer = writer(&host, "--link shm");
    for (words, cause) in [
        ("fatal op=nothing", "op is \"nothing\""),
        ("fatal fatal,device=other", "device must be softverbs0"),
        ("fatal drop", "the link is shm"),
        ("fatal fatal,program=other", "not named \"other\""),
    ] {
        ends_with(inject(&host, &writer, words), 2, cause);
    }
    ends_with(inject(&host, &writer, "op=any"), 0, "");
    assert_eq!(writer.succeeds().stdout, "ready\ngeneral error\n");
}

#[test]
fn a_process_that_cannot_answer_is_named() {
    let host = Host::local();
    let sleeper = host.run("sleep").arg("100").start();
    ends_with(
        inject(&host, &sleeper, "fatal"),
        1,
        "has a softverbs device open",
    );

    let writer = writer(&host, "");
    writer.signal(Signal::STOP);
    let stat = format!("/proc/{}/task", writer.id());
    writer.wait_until("it is stopped", || {
        let state = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("stat"));
        let mut tasks = std::fs::read_dir(&stat).unwrap().flatten();
        tasks.all(|task| state(task).is_ok_and(|stat| stat.contains(") T ")))
    });
    ends_with(inject(&host, &writer, "fatal"), 1, "it is stopped");
    writer.signal(Signal::CONT);
    ends_with(inject(&host, &writer, "op=any"), 0, "");
    assert_eq!(writer.succeeds().stdout, "ready\ngeneral error\n");
}

#[cfg(feature = "system-tests")]
#[test]
#[ignore = "only root can run programs as two users"]
fn as_root_another_users_process_is_out_of_reach() {
    let (host, other) = (Host::local(), Host::local().unprivileged());
    let mut command = other.run(&*crate::PROGRAM);
    let writer = command.arg("subjects::writes_until_that_fails").start();
    writer.wait_until_it_prints("ready");
    ends_with(inject(&host, &writer, "fatal"), 1, "cannot reach");
    ends_with(inject(&other, &writer, "op=any"), 0, "");
    assert_eq!(writer.succeeds().stdout, "ready\ngeneral error\n");
}
