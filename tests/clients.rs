//! Debian's unmodified RDMA programs run on the device: one test for each line of
//! `data/clients.txt`, in each placement that [`PLAN`] gives its part.

mod common;

use std::process::{Command, ExitCode};

use common::{Host, Outcome, Process, Run, listens_on_cm, listens_on_tcp};
use libtest_mimic::{Arguments, Trial};

/// The parts that run. A part that is not here needs features that the device lacks.
const PLAN: &[Part] = &[
    Part {
        name: "verbs",
        is_ready: |server| listens_on_tcp(server.id()),
        placements: PLACEMENTS,
    },
    Part {
        name: "more",
        is_ready: |server| listens_on_tcp(server.id()),
        placements: PLACEMENTS,
    },
    Part {
        name: "cm",
        is_ready: |server| listens_on_cm(server.id()) || listens_on_tcp(server.id()),
        placements: PLACEMENTS,
    },
    Part {
        name: "multicast",
        is_ready: |receiver| receiver.stdout().contains("joined"),
        placements: PLACEMENTS,
    },
];

struct Part {
    name: &'static str,
    /// Whether the client may start.
    is_ready: fn(&Process) -> bool,
    placements: &'static [Placement],
}

struct Placement {
    name: &'static str,
    /// The server runs on the first host, and the client on the last.
    hosts: fn() -> Vec<Host>,
}

const PLACEMENTS: &[Placement] = &[
    Placement {
        name: "root",
        hosts: || vec![Host::isolated()],
    },
    Placement {
        name: "user",
        hosts: || vec![Host::isolated().unprivileged()],
    },
    Placement {
        name: "two_hosts",
        hosts: || Host::pair().map(Host::unprivileged).into(),
    },
    Placement {
        name: "checked",
        hosts: || vec![Host::isolated().checked()],
    },
    Placement {
        name: "shaken",
        hosts: || vec![shaken(Host::isolated(), 1)],
    },
    Placement {
        name: "shaken_and_checked",
        hosts: || vec![shaken(Host::isolated().checked(), 2)],
    },
    Placement {
        name: "shaken_on_two_hosts",
        hosts: || Host::pair().map(|host| shaken(host, 3)).into(),
    },
];

fn shaken(host: Host, seed: u32) -> Host {
    host.with("SOFTVERBS_SHAKE", 1).with("SOFTVERBS_SEED", seed)
}

fn main() -> ExitCode {
    let lines = include_str!("data/clients.txt").lines();
    let mut trials = Vec::new();
    for line in lines.filter(|line| !line.starts_with('#')) {
        let [part, server, client] = line.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("not `part | server | client`: {line}");
        };
        for part in PLAN.iter().filter(|planned| planned.name == part) {
            for placement in part.placements {
                let name = format!("{}::{}::{server}", part.name, placement.name);
                trials.push(Trial::test(name, move || {
                    run_pair(part, &(placement.hosts)(), server, client);
                    Ok(())
                }));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run_pair(part: &Part, hosts: &[Host], server: &str, client: &str) {
    let (here, there) = (&hosts[0], &hosts[hosts.len() - 1]);
    let client = match client.strip_prefix('=') {
        Some(rest) => format!("{server}{rest}"),
        None => client.to_owned(),
    };
    let command = |host: &Host, line: &str| -> Command {
        let mut words = line.split(' ').map(|word| {
            word.replace("ADDR", here.address())
                .replace("SELF", host.address())
        });
        let mut command = host.run(words.next().expect("a program"));
        command.args(words);
        if line.starts_with("qperf") {
            // It frees its PD before its region, and ignores the EBUSY.
            command.env("SOFTVERBS_ALLOW", "still-in-use");
        }
        command
    };

    let serving = command(here, server).start();
    serving.wait_until("it is ready", || {
        (part.is_ready)(&serving) || serving.has_exited()
    });
    check_output(&client, &command(there, &client).succeeds());
    check_output(server, &serving.succeeds());
}

/// These programs exit with 0 after some failures too.
fn check_output(line: &str, outcome: &Outcome) {
    assert!(!outcome.stdout.contains("invalid data"), "{outcome}");
    if line.starts_with("ibv_dev") {
        assert!(outcome.stdout.contains("softverbs0"), "{outcome}");
    }
}
