//! Stock perftest over its options: each of its tests with each connection type, on both links, with
//! no [`Extra`], with each one, and with each two.
//!
//! A seeded sample runs by default, and all of it with `--include-ignored`. `PERFTEST_SEED` picks
//! another sample.

mod common;

use std::collections::BTreeSet;
use std::process::{Command, ExitCode};

use common::{Host, Outcome, Run, listens_on_cm, listens_on_tcp};
use libtest_mimic::{Arguments, Trial};

use self::{Connection::*, Extra::*, Verb::*};

const SAMPLE: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Connection {
    Rc,
    Uc,
    Ud,
    Xrc,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extra {
    Cm,
    Srq,
    Events,
    Inline,
    PostList,
    /// The `ibv_wr_*` calls, in place of `ibv_post_send`.
    WrApi,
    Bidirectional,
    Reversed,
    Ipv6,
    Odp,
}

#[rustfmt::skip]
const EXTRAS: [Extra; 10] = [Cm, Srq, Events, Inline, PostList, WrApi, Bidirectional, Reversed, Ipv6, Odp];

#[derive(Clone)]
struct Case {
    is_on_wire: bool,
    verb: Verb,
    is_bandwidth: bool,
    connection: Connection,
    extras: Vec<Extra>,
}

impl Case {
    fn all() -> Vec<Self> {
        let mut sets = vec![Vec::new()];
        for (at, first) in EXTRAS.into_iter().enumerate() {
            sets.push(vec![first]);
            sets.extend(EXTRAS[at + 1..].iter().map(|second| vec![first, *second]));
        }
        let mut cases = Vec::new();
        for (is_on_wire, is_bandwidth) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            for verb in [Send, Write, Read, Atomic] {
                for connection in [Rc, Uc, Ud, Xrc] {
                    cases.extend(sets.iter().map(|extras| Self {
                        is_on_wire,
                        verb,
                        is_bandwidth,
                        connection,
                        extras: extras.clone(),
                    }));
                }
            }
        }
        cases.retain(Self::is_in_perftest);
        cases
    }

    fn has(&self, extra: Extra) -> bool {
        self.extras.contains(&extra)
    }

    /// Whether perftest itself has the combination.
    fn is_in_perftest(&self) -> bool {
        let (verb, connection) = (self.verb, self.connection);
        let has_verb = match connection {
            Rc | Xrc => true,
            Uc => matches!(verb, Send | Write),
            Ud => verb == Send,
        };
        let has_extra = |extra: &Extra| match extra {
            Cm => matches!(connection, Rc | Ud),
            // `ib_send_lat -c UD -R` calls `ibv_post_recv` for the SRQ's QP, which has no receive queue.
            Srq => verb == Send && (self.is_bandwidth || connection != Ud || !self.has(Cm)),
            Events => verb != Write,
            Inline => matches!(verb, Send | Write),
            PostList | Bidirectional => self.is_bandwidth,
            WrApi => true,
            // With `-R` this makes the end that was given no address the one that connects.
            Reversed => !self.has(Cm),
            // It gives the connection manager only IPv4 addresses.
            Ipv6 => !self.has(Cm),
            Odp => verb != Atomic && connection != Uc,
        };
        has_verb && self.extras.iter().all(has_extra)
    }

    fn program(&self) -> String {
        let kind = if self.is_bandwidth { "bw" } else { "lat" };
        format!("ib_{:?}_{kind}", self.verb).to_lowercase()
    }

    fn name(&self) -> String {
        let link = if self.is_on_wire { "udp" } else { "shm" };
        let extras = Vec::from_iter(self.extras.iter().map(|extra| format!("{extra:?}")));
        let (program, connection) = (self.program(), self.connection);
        format!("{link}::{program}::{connection:?}::[{}]", extras.join(","))
    }

    fn command(&self, host: &Host, server: &Host) -> Command {
        let mut command = host.run(self.program());
        let connection = format!("{:?}", self.connection).to_uppercase();
        command.args(["-F", "-n", "32", "-c", &connection]);
        // A datagram fits one packet, and the other messages take several.
        match (self.verb, self.connection) {
            (Atomic, _) => &mut command,
            _ if self.has(Inline) => command.args(["-s", "48"]),
            (_, Ud) => command.args(["-s", "1000"]),
            _ => command.args(["-s", "5000"]),
        };
        // perftest has these two only on adapters that it knows.
        let is_mlx5 = self.has(WrApi) || self.has(Inline);
        if is_mlx5 {
            command.env("SOFTVERBS_PROFILE", "mlx5");
        }
        if !self.has(WrApi) {
            command.arg("--use_old_post_send");
        }
        if self.has(Cm) {
            host.remove_own_race(&mut command, &(self.program() + " -R"), server);
        } else {
            // `mlx5` has each address twice, the second time for RoCE v2.
            let address = if self.has(Ipv6) { 2 } else { 1 };
            let index = if is_mlx5 { 2 * address + 1 } else { address };
            command.args(["-x", &index.to_string()]);
        }
        for extra in &self.extras {
            match extra {
                Cm => command.arg("-R"),
                Srq => command.arg("--use-srq"),
                Events => command.arg("-e"),
                Inline => command.args(["-I", "48"]),
                PostList => command.args(["-l", "4"]),
                WrApi => &mut command,
                Bidirectional => command.arg("-b"),
                Reversed => command.arg("--reversed"),
                Ipv6 => command.arg("--ipv6"),
                Odp => command.arg("--odp"),
            };
        }
        command
    }

    fn run(&self) {
        let (hosts, interface) = match self.is_on_wire {
            true => (Host::pair().into(), "eth0"),
            false => (vec![Host::isolated()], "veth0"),
        };
        for (host, number) in hosts.iter().zip(1..).filter(|_| self.has(Ipv6)) {
            host.ip(&format!(
                "address add 2001:db8::{number}/64 dev {interface} nodad"
            ));
        }
        let (here, there) = (&hosts[0], &hosts[hosts.len() - 1]);
        let server = self.command(here, here).start();
        server.wait_until("it listens", || {
            listens_on_tcp(server.id()) || listens_on_cm(server.id())
        });
        self.check(&self.command(there, here).arg(here.address()).finish());
        self.check(&server.finish());
    }

    fn check(&self, outcome: &Outcome) {
        assert!(outcome.status.success(), "{outcome}");
        // perftest turns these off by itself where it sees fit.
        let says = |key: &str, value: &str| {
            let mut lines = outcome.stdout.lines();
            lines.any(|line| line.contains(key) && line.contains(value))
        };
        assert_eq!(says("ibv_wr* API", ": ON"), self.has(WrApi), "{outcome}");
        assert!(
            !self.has(Inline) || says("Max inline data", ": 48["),
            "{outcome}"
        );
    }
}

fn main() -> ExitCode {
    let cases = Case::all();
    let seed = std::env::var("PERFTEST_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let sample = fastrand::Rng::with_seed(seed).choose_multiple(0..cases.len(), SAMPLE);
    let sample = BTreeSet::from_iter(sample);
    let trials = cases.into_iter().enumerate().map(|(number, case)| {
        let trial = Trial::test(case.name(), move || {
            case.run();
            Ok(())
        });
        trial.with_ignored_flag(!sample.contains(&number))
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
