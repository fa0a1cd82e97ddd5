//! `softverbs --system` inside the guest, over the system's libraries and the kernel's Soft-RoCE.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::common::{Host, Run, SOFTVERBS, compile};
use crate::guest::{Guest, IPV4};
use crate::stacks::names_a_line_of;

type Test = fn(&mut Guest);

pub const TESTS: &[(&str, Test)] = &[
    ("names_the_mistakes", names_the_mistakes),
    (
        "is_silent_on_the_founding_cases",
        is_silent_on_the_founding_cases,
    ),
    ("is_silent_on_stock_clients", is_silent_on_stock_clients),
    (
        "observes_a_library_that_is_loaded_at_run_time",
        observes_a_library_that_is_loaded_at_run_time,
    ),
    ("injects_faults", injects_faults),
    ("explains_a_stuck_send", explains_a_stuck_send),
];

/// A server's line, and what its client's adds or replaces it with. Both run in the guest.
const CLIENTS: &[(&str, &str)] = &[
    ("ibv_rc_pingpong -g 1 -n 50 -e", "= ADDR"),
    ("ibv_rc_pingpong -g 1 -n 50 -N", "= ADDR"),
    ("ibv_uc_pingpong -g 1 -n 50", "= ADDR"),
    ("ibv_ud_pingpong -g 1 -n 50 -s 1000", "= ADDR"),
    ("ibv_srq_pingpong -g 1 -n 50 -q 2", "= ADDR"),
    ("ib_send_lat -x 1 -F -n 20", "= ADDR"),
    ("ib_write_bw -R -F -n 20", "= ADDR"),
    ("ib_read_bw -x 1 -F -n 20", "= ADDR"),
    ("ib_atomic_lat -x 1 -F -n 20", "= ADDR"),
    ("rping -s -a ADDR -C 5 -V", "rping -c -a ADDR -C 5 -V"),
    ("ucmatose -c 2", "= -s ADDR"),
    ("udaddy", "= -s ADDR"),
    ("fi_pingpong -p verbs -e msg -c -I 20 -S 4096", "= ADDR"),
];

/// Puts `softverbs` where the guest sees it, without its debug information, which is slow to read there.
fn install(guest: &Guest) {
    let copy = guest.home().join("softverbs");
    if !copy.exists() {
        Command::new("strip")
            .arg(SOFTVERBS)
            .arg("-o")
            .arg(copy)
            .succeeds();
    }
}

/// Compiles a C file, puts it where the guest sees it, and returns its path there.
fn program(guest: &Guest, source: &str) -> String {
    install(guest);
    let name = Path::new(source).file_stem().unwrap().to_str().unwrap();
    fs::copy(compile(name, &[source]), guest.home().join(name)).expect("a copy");
    format!("./{name}")
}

/// The names of a sample's cases, each with its rule.
fn cases(guest: &Guest, program: &str) -> Vec<(String, String)> {
    let list = Host::local()
        .run(guest.home().join(program))
        .arg("--list")
        .succeeds()
        .stdout;
    let pairs = list.lines().filter_map(|line| line.split_once(' '));
    pairs
        .map(|(case, rule)| (case.into(), rule.into()))
        .collect()
}

/// The output of a command under `check --system`, whatever its status, and its findings.
fn check(guest: &mut Guest, command: &str) -> (String, Vec<Value>) {
    let line =
        format!("./softverbs check --system --allow leak --report found.jsonl {command} || :");
    let output = guest.start(&line, false).succeeds();
    println!("{command}\n{output}");
    let report = fs::read_to_string(guest.home().join("found.jsonl")).expect("a report");
    (
        output,
        report
            .lines()
            .map(|line| serde_json::from_str(line).expect(line))
            .collect(),
    )
}

/// Two may be missed, since what Soft-RoCE refuses depends on the kernel's version.
fn names_the_mistakes(guest: &mut Guest) {
    let mistakes = program(guest, "tests/conformance/samples/mistakes.c");
    let mut missed = cases(guest, &mistakes);
    missed.retain(|(case, rule)| {
        let (_, found) = check(guest, &format!("{mistakes} {case}"));
        !found
            .iter()
            .any(|it| it["rule"] == *rule && names_a_line_of(it, case))
    });
    println!("missed: {missed:?}");
    assert!(missed.len() <= 2, "{missed:?}");
}

fn is_silent_on_the_founding_cases(guest: &mut Guest) {
    let founding = program(guest, "tests/conformance/samples/founding.c");
    for (case, _) in cases(guest, &founding) {
        let (output, _) = check(guest, &format!("{founding} {case}"));
        assert!(output.contains("0 errors, 0 warnings"), "{output}");
        assert!(output.contains("Checked 1 process"), "{output}");
    }
}

/// The ping-pongs and benchmarks do post every receive to one buffer.
fn is_silent_on_stock_clients(guest: &mut Guest) {
    install(guest);
    let listens = "ss -Hltn | grep -q . || rdma resource show cm_id | grep -q LISTEN";
    let mut alarms = Vec::new();
    for (server, client) in CLIENTS {
        let client = client.replace('=', server);
        let both = format!(
            "{server} & until {listens}; do sleep 0.1; done; {client} && wait $! && echo both passed"
        );
        let (output, _) = check(
            guest,
            &format!(
                "--allow overlapping-buffers sh -c '{}'",
                both.replace("ADDR", IPV4)
            ),
        );
        if !(output.contains("both passed") && output.contains("0 errors, 0 warnings")) {
            alarms.push(server);
        }
    }
    assert!(alarms.is_empty(), "{alarms:?}");
}

fn observes_a_library_that_is_loaded_at_run_time(guest: &mut Guest) {
    let loader = program(guest, "tests/check/dlvsym.c");
    let (output, found) = check(guest, &loader);
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| &it["rule"])),
        ["missing-access", "wrong-state"],
        "{output}"
    );
}

fn injects_faults(guest: &mut Guest) {
    let program = program(guest, "tests/check/system.c");
    for (fault, mode, expected) in [
        (
            "call=ibv_reg_mr,nth=2,errno=ENOMEM",
            "regions",
            "0 ENOMEM 0 ",
        ),
        (
            "op=send,nth=2,status=RETRY_EXC_ERR",
            "list",
            "0:0 1:12 2:5 ",
        ),
        (
            "op=send,nth=2,status=RETRY_EXC_ERR",
            "batch",
            "0:0 1:12 2:5 ",
        ),
    ] {
        let (output, found) = check(guest, &format!("--fault {fault} {program} {mode}"));
        assert!(output.contains(expected), "{output}");
        assert!(found.iter().all(|it| it["severity"] == "note"), "{output}");
    }
}

fn explains_a_stuck_send(guest: &mut Guest) {
    let program = program(guest, "tests/check/system.c");
    let line = format!(
        "./softverbs run --system {program} stuck >stuck.out & \
         until grep -q posted stuck.out; do sleep 0.1; done; ./softverbs ps; kill $!"
    );
    let output = guest.start(&line, false).succeeds();
    println!("{output}");
    assert!(
        output.contains("rxe0") && output.contains("has no receive posted"),
        "{output}"
    );
}
