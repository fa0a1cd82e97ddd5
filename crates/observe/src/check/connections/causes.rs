//! Compares the two ends of a connection that has failed, and names the cause.

use std::fmt::{self, Display};

use softverbs_model::{Key, Psn, Qpn, Status};

use super::join::{Life, Side};
use super::log::label;
use super::{Failure, Path, State, Time};
use crate::check::finding::{self, Finding, Stack};
use crate::check::rule::{Rule, Severity};

/// A process whose heartbeat stopped this many milliseconds before a failure was gone by then.
const SILENCE: Time = 300;

/// A cause, with the calls at both ends that have a part in it.
struct Cause {
    rule: Rule,
    severity: Severity,
    message: &'static str,
    fact: String,
    stacks: Vec<Stack>,
    help: &'static str,
}

impl Display for Side<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {} on {}", self.end.qpn(), self.life.process.host)
    }
}

impl Side<'_> {
    fn stack(self, label: &str) -> Option<Stack> {
        self.end
            .stacks
            .iter()
            .find(|stack| stack.label == label)
            .cloned()
    }
}

fn of_peer(stack: Stack) -> Stack {
    Stack {
        label: format!("peer {}", stack.label),
        ..stack
    }
}

fn seconds(milliseconds: Time) -> String {
    format!("{:.3} s", milliseconds as f64 / 1e3)
}

/// The finding for the failure of `own`. `host` is a process that has the destination's address.
pub(super) fn explain(
    own: Side<'_>,
    path: &Path,
    failure: &Failure,
    peer: Option<Side<'_>>,
    host: Option<&Life>,
) -> Option<Finding> {
    let status = Status::try_from(failure.status).ok()?;
    let cause = match (
        peer.map(|peer| Pair {
            own,
            path,
            failure,
            peer,
        }),
        status,
    ) {
        (Some(pair), Status::RetryExceeded) => pair.unanswered(),
        (Some(pair), Status::RemoteAccess) => pair.key()?,
        (Some(pair), Status::RemoteInvalidRequest | Status::BadResponse) => pair.mtu()?,
        (None, Status::RetryExceeded) => unknown_peer(own, path, host),
        _ => return None,
    };
    let to = match peer {
        Some(peer) => format!("{peer} (process {})", peer.life.process.pid),
        None => format!("QP {} at {}", Qpn::new(path.dest_qp_num), path.destination),
    };
    let stacks = cause.stacks.into_iter().chain(own.stack("posted"));
    Some(Finding {
        version: finding::VERSION,
        rule: cause.rule.name().into(),
        severity: cause.severity,
        message: format!("{} fails with {status}: {}", failure.request, cause.message),
        pid: own.life.process.pid,
        facts: vec![format!("to {to}, from {own}"), cause.fact],
        stacks: stacks.filter(|stack| !stack.frames.is_empty()).collect(),
        hardware: String::new(),
        help: cause.help.into(),
        count: 1,
    })
}

fn unknown_peer(own: Side<'_>, path: &Path, host: Option<&Life>) -> Cause {
    let (qpn, address) = (Qpn::new(path.dest_qp_num), path.destination);
    let (severity, message, fact, help) = match host {
        Some(host) => (
            Severity::Warning,
            "the peer's reports have no such QP",
            format!(
                "no checked process on {} has connected a QP {qpn}, or any QP to this one",
                host.process.host
            ),
            "check the QP number that was exchanged, and that the peer moves its QP to RTR",
        ),
        None => (
            Severity::Note,
            "no report is from its peer",
            format!("none of the reports has a connection from {address}"),
            "give `softverbs report` the peer's report too; if it has that, the address is wrong, or the peer never connected a QP",
        ),
    };
    let stacks = Vec::from_iter(own.stack(label(State::Rtr)));
    Cause {
        rule: Rule::PeerNotReady,
        severity,
        message,
        fact,
        stacks,
        help,
    }
}

/// An end that has failed, and its peer.
struct Pair<'a> {
    own: Side<'a>,
    path: &'a Path,
    failure: &'a Failure,
    peer: Side<'a>,
}

impl Pair<'_> {
    /// An error. `calls` are the moves at this end and at the peer that set what is wrong.
    fn error(
        &self,
        rule: Rule,
        message: &'static str,
        fact: String,
        calls: [Option<State>; 2],
        help: &'static str,
    ) -> Cause {
        let own = calls[0].and_then(|state| self.own.stack(label(state)));
        let peer = calls[1]
            .and_then(|state| self.peer.stack(label(state)))
            .map(of_peer);
        Cause {
            rule,
            severity: Severity::Error,
            message,
            fact,
            stacks: own.into_iter().chain(peer).collect(),
            help,
        }
    }

    /// The ends' attributes come first, since a peer that gets no message may well give up and exit.
    fn unanswered(&self) -> Cause {
        let is_proven = self.own.end.has_worked;
        let setup = || {
            self.misdirected(self.own, self.peer)
                .or_else(|| self.not_ready())
                .or_else(|| self.misdirected(self.peer, self.own))
                .or_else(|| self.gids())
                .or_else(|| self.psn())
        };
        let wrong = (!is_proven).then(setup).flatten().or_else(|| self.mtu());
        wrong
            .or_else(|| self.gone())
            .unwrap_or_else(|| self.network())
    }

    /// Whether the path of `from` misses `to`.
    fn misdirected(&self, from: Side<'_>, to: Side<'_>) -> Option<Cause> {
        let path = from.end.path.as_ref()?;
        let is_own = std::ptr::eq(from.end, self.own.end);
        let calls = if is_own {
            [Some(State::Rtr), None]
        } else {
            [None, Some(State::Rtr)]
        };
        match from.leads_to(to) {
            [_, false] => {
                let addresses: Vec<_> = to.end.addresses.iter().map(ToString::to_string).collect();
                let fact = format!(
                    "{from} sends to {}, and the port of {to} has {}",
                    path.destination,
                    addresses.join(", ")
                );
                let message = if is_own {
                    "it goes to the wrong address"
                } else {
                    "the peer answers to the wrong address"
                };
                Some(self.error(
                    Rule::BadAddress,
                    message,
                    fact,
                    calls,
                    "use the GID or LID that the other end has read from its own port",
                ))
            }
            [false, _] => {
                let fact = format!(
                    "{from} has dest_qp_num {}, and not {}",
                    Qpn::new(path.dest_qp_num),
                    to.end.qpn()
                );
                let message = if is_own {
                    "it goes to the wrong QP number"
                } else {
                    "the peer answers to the wrong QP number"
                };
                Some(self.error(
                    Rule::PeerNotReady,
                    message,
                    fact,
                    calls,
                    "give each QP its peer's number as dest_qp_num",
                ))
            }
            [true, true] => None,
        }
    }

    fn not_ready(&self) -> Option<Cause> {
        let (fact, state) = match self.peer.end.entered(State::Rtr) {
            Some(time) if time < self.failure.time => return None,
            Some(time) => (
                format!(
                    "the peer moved to RTR {} after the failure",
                    seconds(time - self.failure.time)
                ),
                State::Rtr,
            ),
            None => ("the peer never moved from INIT to RTR".into(), State::Init),
        };
        let help = "post only when the peer has said that its QP is in RTR";
        Some(self.error(
            Rule::PeerNotReady,
            "the peer was not yet in RTR",
            fact,
            [None, Some(state)],
            help,
        ))
    }

    fn gids(&self) -> Option<Cause> {
        let (own, peer, calls) = (
            self.path,
            self.peer.end.path.as_ref()?,
            [Some(State::Rtr); 2],
        );
        if let Some((ours, theirs)) = own
            .gid_type
            .as_ref()
            .zip(peer.gid_type.as_ref())
            .filter(|(a, b)| a != b)
        {
            let fact =
                format!("sgid_index selects a GID of {ours} here, and one of {theirs} at the peer");
            let help = "choose each sgid_index by the type that ibv_query_gid_ex gives, and not by a fixed number";
            return Some(self.error(
                Rule::BadAddress,
                "the ends use different GID types",
                fact,
                calls,
                help,
            ));
        }
        let both = [(own, peer), (peer, own)].into_iter();
        let (to, from) = both
            .filter_map(|(to, from)| Some((to.destination, from.source?)))
            .find(|(to, from)| to != from)?;
        let fact =
            format!("one end is connected to {to}, and the other's sgid_index selects {from}");
        let help = "give the other end the GID that sgid_index selects";
        Some(self.error(
            Rule::BadAddress,
            "an end does not use the GID that it gave its peer",
            fact,
            calls,
            help,
        ))
    }

    fn psn(&self) -> Option<Cause> {
        let [sent, expected] = [
            self.own.end.sending?.sq_psn,
            self.peer.end.path.as_ref()?.rq_psn,
        ]
        .map(Psn::new);
        let fact = format!("sq_psn is {sent}, and the peer's rq_psn is {expected}");
        let (calls, help) = (
            [Some(State::Rts), Some(State::Rtr)],
            "set each QP's sq_psn to its peer's rq_psn",
        );
        (sent != expected).then(|| {
            self.error(
                Rule::PsnMismatch,
                "the peer expects another PSN",
                fact,
                calls,
                help,
            )
        })
    }

    fn mtu(&self) -> Option<Cause> {
        let (ours, theirs) = (self.path.path_mtu, self.peer.end.path.as_ref()?.path_mtu);
        let (port, their_port) = (self.own.end.active_mtu, self.peer.end.active_mtu);
        let least = [ours, theirs, port, their_port]
            .into_iter()
            .filter(|mtu| *mtu != 0)
            .min()?;
        let fact = format!(
            "the request has {} bytes; path_mtu is {ours} here and {theirs} at the peer, and active_mtu is {port} and {their_port}",
            self.failure.length
        );
        let help = "exchange both ports' active_mtu, and give both QPs the smaller";
        let is_cause = ours.max(theirs) > least && self.failure.length > least.into();
        is_cause.then(|| {
            self.error(
                Rule::MtuMismatch,
                "the ends' MTUs differ",
                fact,
                [Some(State::Rtr); 2],
                help,
            )
        })
    }

    /// A correct program can outlive its peer, so this is a warning.
    fn gone(&self) -> Option<Cause> {
        let (peer, time) = (self.peer, self.failure.time);
        // If neither end gets an answer, the earlier failure is not the cause of the later.
        if peer
            .end
            .failure
            .as_ref()
            .is_some_and(|it| it.status == Status::RetryExceeded as u32)
        {
            return None;
        }
        let is_end = |state| matches!(state, State::Err | State::Reset | State::Destroyed);
        let ended = peer
            .end
            .history
            .iter()
            .find(|it| is_end(it.state) && it.time <= time);
        let alive = peer.life.process.alive;
        let (message, what, when) = match (ended.map(|it| (it.state, it.time)), peer.life.exit) {
            (Some((State::Err, when)), _) => ("the peer had failed", "QP went to ERR", when),
            (Some((State::Reset, when)), _) => ("the peer had shut down", "QP was reset", when),
            (Some((_, when)), _) => ("the peer had shut down", "QP was destroyed", when),
            (None, Some(when)) if when <= time => ("the peer had exited", "process exited", when),
            (None, None) if alive.saturating_add(SILENCE) < time => (
                "the peer had been killed or stopped",
                "process last ran",
                alive,
            ),
            _ => return None,
        };
        let status = peer
            .end
            .failure
            .as_ref()
            .and_then(|it| Some((&it.request, Status::try_from(it.status).ok()?)));
        let why =
            status.map(|(request, status)| format!(", when its {request} failed with {status}"));
        let fact = format!(
            "the peer's {what} {} before the failure{}",
            seconds(time - when),
            why.unwrap_or_default()
        );
        let help = "look for an earlier error at the peer, or agree on when to stop";
        let cause = self.error(
            Rule::PeerNotReady,
            message,
            fact,
            [None, ended.map(|it| it.state)],
            help,
        );
        Some(Cause {
            severity: Severity::Warning,
            ..cause
        })
    }

    fn key(&self) -> Option<Cause> {
        let rkey = self.failure.rkey?;
        let (when, stacks) = self.peer.life.deregistered.get(&rkey)?;
        let before = seconds(self.failure.time.checked_sub(*when)?);
        let fact = format!(
            "the peer deregistered the region with rkey {} {before} before the failure",
            Key(rkey)
        );
        let help = "keep the region registered until nobody can use its keys, and give out the new keys after registering again";
        let cause = self.error(
            Rule::BadKey,
            "its remote key was gone",
            fact,
            [None; 2],
            help,
        );
        Some(Cause {
            stacks: stacks.iter().cloned().map(of_peer).collect(),
            ..cause
        })
    }

    fn network(&self) -> Cause {
        let counters = |side: Side<'_>| {
            let all: Vec<_> = side
                .end
                .failure
                .as_ref()?
                .counters
                .iter()
                .map(|(name, count)| format!("{name} {count}"))
                .collect();
            let all = if all.is_empty() {
                "all zero".into()
            } else {
                all.join(", ")
            };
            Some(format!(
                "; the error counters of {} port {} on {} are {all}",
                side.end.device, side.end.port_num, side.life.process.host
            ))
        };
        let timers = self.own.end.sending.map(|it| {
            format!(
                ", with timeout {} and retry_cnt {}",
                it.timeout, it.retry_cnt
            )
        });
        let counters: String = [self.own, self.peer]
            .into_iter()
            .filter_map(counters)
            .collect();
        let fact = format!(
            "no acknowledgement came{}{counters}",
            timers.unwrap_or_default()
        );
        let help = "check the links, the route, the switches' MTU and flow control, and for RoCE v2 that UDP port 4791 gets through";
        let cause = self.error(
            Rule::NetworkFailure,
            "the ends agree, so the network is to blame",
            fact,
            [None; 2],
            help,
        );
        Cause {
            severity: Severity::Warning,
            ..cause
        }
    }
}
