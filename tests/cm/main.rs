//! librdmacm, through its public API: one test for each case of the C program in this folder.

#[path = "../common/mod.rs"]
mod common;

use std::path::Path;
use std::process::ExitCode;

use common::{Host, Run, compile};
use libtest_mimic::{Arguments, Trial};

const SOURCES: [&str; 11] = [
    "tests/cm/rig.c",
    "tests/cm/closing.c",
    "tests/cm/connections.c",
    "tests/cm/datagrams.c",
    "tests/cm/events.c",
    "tests/cm/faults.c",
    "tests/cm/newer.c",
    "tests/cm/ports.c",
    "tests/cm/processes.c",
    "tests/cm/refusals.c",
    "tests/cm/rsockets.c",
];

/// The groups that need an interface with several addresses, or the system's librdmacm.
const NOT_ON_LOOPBACK: [&str; 2] = ["ports", "rsockets"];

/// These pose as another host, by calling from another address.
const ONLY_ON_THE_WIRE: [&str; 1] = ["another_hosts_request_past_the_backlog_waits_its_turn"];

/// What these cases must log.
const LOGGED: [(&str, &str); 4] = [
    (
        "nobody_listens",
        "REJECTED with status 8 for the connection with",
    ),
    (
        "a_rejection_carries_private_data",
        ":7471: the peer's program called rdma_reject",
    ),
    (
        "a_request_past_the_backlog_waits_its_turn",
        ":7471 is dropped: the listener's backlog is full",
    ),
    (
        "a_request_past_the_backlog_waits_its_turn",
        "UNREACHABLE with status 1 for the connection with",
    ),
];

fn with_interface() -> Host {
    let host = Host::isolated();
    host.ip("address add 192.0.2.7/24 dev veth0");
    host.ip("address add 2001:db8::1/64 dev veth0 nodad");
    host.ip("address add 198.51.100.1/24 dev veth1");
    host
}

fn main() -> ExitCode {
    let program = compile("cm", &SOURCES);
    let list = Host::local().run(&program).arg("--list").succeeds().stdout;
    let mut trials = Vec::new();
    for line in list.lines() {
        let (file, case) = line.split_once(' ').expect("a file and a case");
        let group = Path::new(file)
            .file_stem()
            .expect("a file")
            .display()
            .to_string();
        let mut add = |place: &str, host: fn() -> Host, link: &'static str| {
            let (program, case) = (program.clone(), case.to_owned());
            trials.push(Trial::test(
                format!("{place}::{group}::{case}"),
                move || {
                    let host = host();
                    let mut command = host.run(program);
                    command.env("SOFTVERBS_LINK", link);
                    let outcome = command.args([host.address(), &case]).succeeds();
                    for (_, words) in LOGGED.iter().filter(|(name, _)| *name == case) {
                        assert!(outcome.stderr.contains(words), "{outcome}");
                    }
                    Ok(())
                },
            ));
        };
        let is_local = !ONLY_ON_THE_WIRE.contains(&case);
        if is_local && !NOT_ON_LOOPBACK.contains(&group.as_str()) {
            add("loopback", Host::local, "auto");
        }
        if cfg!(feature = "system-tests") {
            if is_local {
                add("interface", with_interface, "auto");
            }
            add("udp", with_interface, "udp");
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
