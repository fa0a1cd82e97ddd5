//! What `ps` lists, and whom it finds.

use std::fs;

use serde_json::{Value, json};

use crate::common::{Host, Run, wait_until};
use crate::scene::{Scene, says};

fn healthy(arrangement: &str, link: &str) -> (Scene, Value, Value) {
    let scene = Scene::on(Host::local(), &format!("healthy::{arrangement}"), link);
    let requester = scene.when("requester", |it| it["sent"]["bytes"] == 350);
    let responder = scene.when("responder", |it| it["received"]["bytes"] == 350);
    (scene, requester, responder)
}

#[test]
fn both_ends_are_listed_with_their_queues_and_counters() {
    for (arrangement, link) in [
        ("processes", "shm"),
        ("processes", "udp"),
        ("pid_namespaces", "shm"),
    ] {
        let (scene, requester, responder) = healthy(arrangement, link);
        let theirs = &responder["qps"][0];
        let mut expected = json!({
            "qpn": theirs["peer"]["qpn"],
            "type": "RC",
            "state": "RTS",
            "link": link,
            "peer": { "qpn": theirs["qpn"], "address": "127.0.0.1", "pid": responder["pid"] },
            "send_queue": { "used": 1, "waiting": 0, "unsignaled": 1, "capacity": 32, "cq": 0 },
            "receive_queue": { "posted": 0, "capacity": 32, "srq": null, "cq": 0 },
            "sent": { "bytes": 350, "packets": 3 },
            "received": { "bytes": 0, "packets": 0 },
            "retransmissions": 0,
            "last_error": null,
            "stuck": [],
        });
        scene.when("requester", |process| {
            let ours = &process["qps"][0];
            // A busy machine can delay an acknowledgement.
            if link == "udp" {
                expected["retransmissions"] = ours["retransmissions"].clone();
            }
            *ours == expected
        });
        assert_eq!(theirs["receive_queue"]["posted"], 3);
        assert_eq!(requester["device"], "softverbs0");
        let peer = format!(" in {} ", responder["pid"]);
        says(
            &scene.ps(&[]),
            &["(requester): softverbs0 on fabric", &peer, "350 B"],
        );
        scene.shows(&["--stuck"], &["Nothing is stuck.\n"]);
    }
}

#[test]
fn the_last_error_is_shown_at_both_ends() {
    for link in ["shm", "udp"] {
        let scene = Scene::pair("bad_rkey", link);
        says(
            &scene.failure("requester"),
            &["RDMA write failed with IBV_WC_REM_ACCESS_ERR"],
        );
        says(
            &scene.failure("responder"),
            &["IBV_EVENT_QP_ACCESS_ERR", "0x4242"],
        );
    }
}

#[test]
fn processes_are_chosen_by_id_and_by_fabric() {
    let (scene, requester, _) = healthy("processes", "shm");
    let pid = requester["pid"].to_string();
    let only = scene.ps(&[&pid]);
    assert!(
        only.contains("(requester)") && !only.contains("(responder)"),
        "{only}"
    );

    let elsewhere = Host::local();
    let ps = |arguments: &[&str]| elsewhere.softverbs().arg("ps").args(arguments).finish();
    // Another test has a process that is unreadable, and so could be on any fabric.
    let nothing = "No process of yours has a device open on fabric";
    wait_until(nothing, || ps(&[]).stdout.starts_with(nothing));
    let empty = r#"{"version":1,"processes":[],"unreadable":[]}"#;
    wait_until(empty, || ps(&["--json"]).stdout.trim_end() == empty);
    let missed = ps(&[&pid]);
    assert_eq!(missed.status.code(), Some(1));
    says(&missed.stderr, &[&format!("no process {pid} of yours")]);
    for fabric in ["", requester["fabric"].as_str().unwrap()] {
        says(&ps(&["--fabric", fabric, &pid]).stdout, &["(requester)"]);
    }
}

#[test]
fn looking_wakes_no_thread_of_the_program() {
    let (scene, requester, _) = healthy("processes", "shm");
    let switches = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", requester["pid"])).unwrap();
        let statuses = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")));
        let text: String = statuses.flatten().collect();
        let lines = text.lines().filter(|line| line.contains("ctxt_switches"));
        lines.map(String::from).collect::<Vec<_>>()
    };
    // Its threads may not have fallen asleep yet, but if `ps` woke them it would do so each time.
    scene.process.wait_until("a look goes unnoticed", || {
        let before = switches();
        scene.ps(&[]);
        !before.is_empty() && switches() == before
    });
}

#[test]
fn a_name_stays_text() {
    let scene = Scene::solo("hostile_name");
    scene.when("\x1b[2J\"\n\u{fffd}", |_| true);
    let mut top = scene.host.softverbs();
    let top = top.args(["top", "--count=1", "--interval=0.1"]).succeeds();
    for text in [scene.ps(&[]), top.stdout] {
        says(&text, &[r#"\u{1b}[2J"\n"#]);
        assert!(!text.contains('\x1b'), "{text:?}");
    }
}

#[test]
fn a_process_whose_main_thread_has_exited_is_found() {
    let scene = Scene::solo("main_thread_exited");
    let stat = format!("/proc/{}/stat", scene.process.id());
    wait_until("the main thread has exited", || {
        fs::read_to_string(&stat).unwrap().contains(") Z ")
    });
    says(&scene.ps(&[]), &["(responder)", "RESET"]);
}

#[test]
fn a_process_that_proc_hides_is_named() {
    let scene = Scene::on(Host::local().unprivileged(), "not_dumpable", "shm");
    let pid = scene.process.id().to_string();
    let outcome = scene.host.softverbs().args(["ps", &pid]).finish();
    says(
        &outcome.stdout,
        &[&format!("process {pid} cannot be read"), "not dumpable"],
    );
    assert_eq!(outcome.status.code(), Some(1));
}

#[test]
fn each_command_has_an_example() {
    for command in ["ps", "top", "doctor"] {
        let help = Host::local()
            .softverbs()
            .args([command, "--help"])
            .succeeds();
        says(
            &help.stdout,
            &["Example", &format!("\n  softverbs {command}")],
        );
    }
}
