//! Each way to be stuck, and how `ps` explains it.

use rustix::process::Signal;
use serde_json::json;

use crate::scene::{Scene, says};

const LINKS: [&str; 2] = ["shm", "udp"];

#[track_caller]
fn requester_is_stuck(scene: &str, reason: &str, words: &[&str]) {
    for link in LINKS {
        let text = Scene::pair(scene, link).stuck("requester", "qps", reason);
        says(&text, words);
    }
}

#[test]
fn a_send_waits_for_a_receive_until_one_is_posted() {
    for link in LINKS {
        let scene = Scene::pair("no_receive", link);
        scene.process.wait_until_it_prints("side 0 is ready");
        scene.process.wait_until_it_prints("side 1 is ready");
        let text = scene.stuck("requester", "qps", "no-receive");
        let peer = format!("process {} (responder)", scene.pid("responder"));
        let request = "the send with wr_id 7 has waited";
        says(
            &text,
            &[&peer, "no receive posted on SRQ 0", request, "2 more"],
        );
        scene.shows(&["--stuck"], &["stuck: the peer, QP", "3/64"]);

        scene.signal("responder", Signal::USR1);
        scene.when("requester", |it| {
            it["qps"][0]["send_queue"]["waiting"] == 0 && it["qps"][0]["stuck"] == json!([])
        });
    }
}

#[test]
fn the_cause_is_known_while_both_processes_are_stopped() {
    let scene = Scene::pair("no_receive", "shm");
    scene.stuck("requester", "qps", "no-receive");
    for name in ["requester", "responder"] {
        scene.signal(name, Signal::STOP);
        scene.when(name, |it| it["state"] == "stopped");
    }
    let text = scene.stuck("requester", "qps", "no-receive");
    says(&text, &["no receive posted on SRQ 0, and is stopped"]);
    let text = scene.stuck("requester", "qps", "process-stopped");
    says(&text, &["its process is stopped"]);
}

#[test]
fn the_peer_is_not_in_rtr() {
    requester_is_stuck("peer_in_init", "peer-not-ready", &["is in INIT"]);
}

#[test]
fn the_psns_differ() {
    let words = ["expects PSN 0x000100 and gets 0x000200"];
    requester_is_stuck("wrong_psn", "psn-mismatch", &words);
}

#[test]
fn the_peer_is_connected_to_another_qp() {
    requester_is_stuck(
        "connected_elsewhere",
        "peer-mismatch",
        &["is connected to QP"],
    );
}

#[test]
fn the_peer_has_been_destroyed() {
    requester_is_stuck("peer_destroyed", "peer-gone", &["it was destroyed"]);
}

#[test]
fn the_peer_has_failed() {
    requester_is_stuck("peer_failed", "peer-failed", &["is in ERR"]);
}

#[test]
fn the_send_queue_is_drained() {
    requester_is_stuck("drained", "send-queue-drained", &["in SQD", "1 request"]);
}

#[test]
fn nothing_was_signaled() {
    requester_is_stuck(
        "never_signals",
        "send-queue-unsignaled",
        &["none was signaled"],
    );
}

#[test]
fn nothing_was_polled() {
    let scene = Scene::pair("never_polls", "shm");
    let text = scene.stuck("requester", "qps", "send-queue-unpolled");
    says(&text, &["polling CQ 0 would free 16 slots"]);
    let text = scene.stuck("requester", "cqs", "cq-not-polled");
    assert_eq!(
        text,
        "it holds 16 completions, and the program does not poll it"
    );
}

#[test]
fn a_cq_was_armed_after_its_completion_came() {
    let scene = Scene::pair("armed_late", "shm");
    let text = scene.stuck("responder", "cqs", "cq-not-polled");
    says(&text, &["1 completion,", "poll once more after arming"]);
}

#[test]
fn a_thread_waits_for_a_cq_that_is_not_armed() {
    let text = Scene::solo("never_arms").stuck("responder", "cqs", "cq-not-armed");
    says(&text, &["a thread waits in ibv_get_cq_event"]);
}

#[test]
fn listeners_and_unfinished_connections_are_shown() {
    let scene = Scene::solo("half_connected");
    let process = scene.when("responder", |_| true);
    let ids = process["cm_ids"].as_array().unwrap();
    let states = Vec::from_iter(ids.iter().map(|id| &id["state"]));
    let expected = [
        "listening",
        "responded",
        "accepted",
        "connecting",
        "requested",
        "connecting",
        "queued",
    ];
    assert_eq!(states, expected);
    assert_eq!(ids[0]["stuck"], json!([]));
    scene.shows(&[], &["CM id on 127.0.0.1:7471 (TCP): listening\n"]);
    scene.shows(
        &["--stuck"],
        &[
            " with 127.0.0.1:7471: connecting\n",
            "neither rdma_accept nor rdma_reject",
        ],
    );
}

#[test]
fn a_cq_has_overrun() {
    let scene = Scene::pair("overrun", "shm");
    scene.stuck("requester", "cqs", "cq-overrun");
    assert_eq!(scene.failure("requester"), "its CQ has overrun");
}

#[test]
fn a_receiver_waits_for_a_process_that_was_killed() {
    for link in LINKS {
        let text = Scene::pair("sender_killed", link).stuck("responder", "qps", "peer-gone");
        says(&text, &["nothing can come", "it has ended"]);
    }
}

#[test]
fn a_stopped_responder_does_not_answer_on_the_wire() {
    let scene = Scene::pair("responder_stopped", "udp");
    says(
        &scene.stuck("requester", "qps", "peer-stopped"),
        &["is stopped"],
    );
}

#[cfg(feature = "system-tests")]
#[test]
fn another_host_does_not_acknowledge() {
    let scene = Scene::on(crate::common::Host::isolated(), "other_host", "auto");
    let text = scene.stuck("responder", "qps", "unacknowledged");
    says(&text, &["at 192.0.2.2, does not acknowledge"]);
    scene.when("responder", |it| {
        it["qps"][0]["retransmissions"].as_u64() > Some(0)
    });
}

#[test]
fn a_busy_process_holds_a_lock() {
    let scene = Scene::pair("lock_holder_busy", "shm");
    let holder = format!(
        "process {} (third) is in the middle of a request",
        scene.pid("third")
    );
    says(&scene.stuck("requester", "qps", "lock-held"), &[&holder]);
}

#[test]
fn a_call_waits_for_an_acknowledgement() {
    let scene = Scene::solo("unacknowledged_event");
    let process = scene.when("responder", |it| it["stuck"][0]["reason"] == "call-blocked");
    says(
        &process["stuck"].to_string(),
        &["destroying a CQ waits for 1"],
    );
}

#[cfg(feature = "system-tests")]
#[test]
fn a_program_at_a_breakpoint_is_explained() {
    use crate::common::{Host, Run, SOFTVERBS};
    let host = Host::local();
    let mut gdb = host.run("gdb");
    gdb.args([
        "-nx",
        "-batch",
        "-ex",
        "run",
        "-ex",
        "shell \"$PS\" ps",
        "--args",
    ]);
    gdb.arg(crate::scene::program()).arg("scenes::breakpoint");
    let words = [
        ", stopped in a debugger\n",
        "has no receive posted",
        "its process is stopped in a debugger",
    ];
    says(&gdb.env("PS", SOFTVERBS).succeeds().stdout, &words);
}
