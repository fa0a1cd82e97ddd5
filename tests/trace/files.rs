//! The timeline and the ladder diagram.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use serde_json::Value;

use crate::common::{Host, Run};
use crate::{EXCHANGE, has_lines, softverbs};

struct Timeline(Vec<Value>);

impl Timeline {
    fn read(host: &Host) -> Self {
        let text = fs::read_to_string(host.home().join("trace.json")).unwrap();
        Self(serde_json::from_str(&text).unwrap())
    }

    fn phase<'a>(&'a self, phase: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |event| event["ph"] == phase)
    }

    /// The call whose slice encloses one end of a flow.
    fn call_at(&self, end: &Value) -> &Value {
        let encloses = |call: &&Value| {
            let [start, duration, time] =
                [&call["ts"], &call["dur"], &end["ts"]].map(|it| it.as_f64().unwrap());
            call["tid"] == end["tid"] && (start..start + duration).contains(&time)
        };
        self.phase("X")
            .find(encloses)
            .unwrap_or_else(|| panic!("no call encloses {end}"))
    }

    /// For each arrow, the post at its tail and the poll at its head.
    fn arrows(&self) -> Vec<[&Value; 2]> {
        let arrow = |tail| {
            let tail: &Value = tail;
            let head = self
                .phase("f")
                .find(|head| head["id"] == tail["id"])
                .unwrap();
            assert!(tail["ts"].as_f64() < head["ts"].as_f64());
            [tail, head].map(|end| self.call_at(end))
        };
        self.phase("s").map(arrow).collect()
    }

    fn arrow_texts(&self) -> String {
        let text = |[post, poll]: [&Value; 2]| {
            format!(
                "{} -> {}\n",
                post["args"]["arguments"], poll["args"]["took"]
            )
        };
        self.arrows().into_iter().map(text).collect()
    }
}

#[test]
fn the_timeline_has_calls_spans_arrows_and_depths() {
    let host = Host::local();
    let outcome = softverbs(&host, "trace --output trace.json", EXCHANGE).succeeds();
    assert_eq!(outcome.stderr, "");
    let timeline = Timeline::read(&host);
    assert!(
        timeline
            .phase("M")
            .any(|it| it["name"] == "process_name" && it["args"]["name"] == "<server&>")
    );
    assert_eq!(timeline.arrows().len(), 2);
    has_lines(
        &timeline.arrow_texts(),
        &["wr_id=1,* -> *wr_id=11,", "wr_id=4,* -> *wr_id=12,"],
    );

    let mut spans = Vec::new();
    for begin in timeline.phase("b") {
        let end = timeline
            .phase("e")
            .find(|end| end["id2"] == begin["id2"])
            .unwrap();
        assert!(begin["ts"].as_f64() < end["ts"].as_f64());
        let opcode = begin["name"].as_str().unwrap().split(' ').nth(1).unwrap();
        spans.push(format!(
            "{opcode} {}",
            begin["args"]["status"].as_str().unwrap()
        ));
    }
    spans.sort();
    let expected = [
        "RDMA_READ SUCCESS",
        "RDMA_WRITE unsignaled",
        "RECV SUCCESS",
        "RECV SUCCESS",
        "SEND SUCCESS",
        "SEND_WITH_IMM SUCCESS",
    ];
    assert_eq!(spans, expected);

    let of_sends = timeline
        .phase("C")
        .filter(|it| it["name"].as_str().unwrap().ends_with("send queue"));
    assert_eq!(
        Vec::from_iter(of_sends.map(|it| &it["args"]["depth"])),
        [1, 0, 1, 2, 0, 1, 0]
    );
}

#[test]
fn a_dropped_datagram_gets_no_arrow() {
    let host = Host::local();
    softverbs(&host, "trace --output trace.json", "datagrams").succeeds();
    let timeline = Timeline::read(&host);
    assert_eq!(timeline.arrows().len(), 1);
    has_lines(&timeline.arrow_texts(), &["wr_id=2,* -> *wr_id=9,"]);
}

#[test]
fn a_killed_process_leaves_all_its_calls() {
    let host = Host::local();
    let outcome = softverbs(&host, "trace --output trace.json", "crash").finish();
    assert_eq!(outcome.status.signal(), Some(libc::SIGSEGV), "{outcome}");
    assert_eq!(Timeline::read(&host).phase("b").count(), 1000);
}

#[test]
fn calls_that_find_no_room_are_counted_and_control_calls_are_kept() {
    let host = Host::local();
    let mut command = softverbs(
        &host,
        "trace --output trace.json --call ibv_destroy_qp",
        "flood",
    );
    let outcome = command.env("STOP_PARENT", "1").succeeds();
    has_lines(
        &outcome.stderr,
        &["the trace lacks * calls, which came faster"],
    );
    let timeline = Timeline::read(&host);
    assert!(
        timeline
            .phase("i")
            .any(|it| it["name"] == "calls are missing")
    );
    assert_eq!(
        Vec::from_iter(timeline.phase("X").map(|it| &it["name"])),
        ["ibv_destroy_qp"]
    );
}

#[test]
fn a_file_that_cannot_be_written_fails_the_command() {
    let outcome = softverbs(&Host::local(), "trace --output /dev/full", EXCHANGE).finish();
    assert!(
        outcome.status.code() == Some(125) && outcome.stderr.contains("No space left"),
        "{outcome}"
    );
}

#[test]
fn the_ladder_has_an_arrow_for_each_message_and_names_stay_text() {
    let host = Host::local();
    softverbs(&host, "trace --output ladder.SVG", EXCHANGE).succeeds();
    let svg = fs::read_to_string(host.home().join("ladder.SVG")).unwrap();
    let count = |class: &str| svg.matches(&format!("class=\"{class}\"/>")).count();
    assert_eq!(
        ["lane", "arrow", "arrow response"].map(count),
        [2, 4, 1],
        "{svg}"
    );
    has_lines(
        &svg,
        &[
            ">&lt;server&amp;&gt;<",
            ">post 2 × RECV<",
            ">post SEND, 100 B<",
            ">RECV completes, 100 B<",
            "</svg>",
        ],
    );
}

#[cfg(feature = "system-tests")]
#[test]
fn the_hosts_of_a_cluster_share_a_timeline() {
    let host = Host::local().unprivileged();
    let script = "ssh host2 ibv_rc_pingpong -g 1 -n 5 -s 64 &
        until ssh host2 ss -Hltn | grep -q 18515; do sleep 0.05; done
        ibv_rc_pingpong -g 1 -n 5 -s 64 host2 && wait $!";
    let mut command = host.softverbs();
    command
        .args([
            "cluster",
            "--trace",
            "--output",
            "trace.json",
            "--",
            "sh",
            "-ec",
            script,
        ])
        .succeeds();
    let timeline = Timeline::read(&host);
    let arrows = timeline.arrows();
    assert_eq!(arrows.len(), 10);
    assert!(arrows.iter().all(|[post, poll]| post["pid"] != poll["pid"]));
    assert!(
        timeline
            .phase("M")
            .any(|it| it["args"]["name"] == "ibv_rc_pingpong on host2")
    );
}
