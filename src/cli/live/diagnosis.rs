//! Why a queue does not move, if it does not. One look cannot tell that: a busy queue is often full.

use serde::Serialize;

use super::look::{Look, Seen, Whereabouts};
use super::text::span;
use softverbs_device::live::{Cq, Obstacle, Qp, Wait, Way};
use softverbs_model::text::counted;
use softverbs_model::{QpState, Qpn};
use softverbs_os::procfs::RunState;

/// Its name in JSON is for scripts to rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    NoReceive,
    PeerNotReady,
    PeerFailed,
    PeerGone,
    PeerMismatch,
    PeerStopped,
    PeerUnreachable,
    PsnMismatch,
    Unacknowledged,
    LockHeld,
    ProcessStopped,
    SendQueueDrained,
    SendQueueUnsignaled,
    SendQueueUnpolled,
    CqNotPolled,
    CqOverrun,
    CallBlocked,
}

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    pub reason: Reason,
    pub text: String,
}

impl Reason {
    fn because(self, text: String) -> Cause {
        Cause { reason: self, text }
    }
}

/// A process, for the middle of a sentence.
fn who(seen: &Seen) -> String {
    format!("process {} ({})", seen.pid, seen.name)
}

fn how_stopped(seen: &Seen) -> &'static str {
    match seen.activity {
        RunState::Traced => "stopped in a debugger",
        _ => "stopped",
    }
}

pub fn of_device(seen: &Seen) -> Option<Cause> {
    let call = seen.device.blocked.as_ref()?;
    Some(Reason::CallBlocked.because(call.text.clone()))
}

pub fn of_cq(cq: &Cq) -> Option<Cause> {
    if cq.has_overrun {
        return Some(Reason::CqOverrun.because(format!(
            "it overran: more than its {} came before they were polled, and its QPs have failed",
            counted(cq.capacity, "completion")
        )));
    }
    let advice = match cq.is_armed {
        true => {
            "; it was armed too late to raise an event for that, so poll once more after arming"
        }
        false => "",
    };
    let held = counted(cq.completions, "completion");
    let text = format!("it holds {held}, and the program does not poll it{advice}");
    (cq.completions > 0).then(|| Reason::CqNotPolled.because(text))
}

/// One QP, and what is known of its peer.
pub struct Case<'a> {
    look: &'a Look,
    seen: &'a Seen,
    qp: &'a Qp,
    peer: Whereabouts<'a>,
}

impl<'a> Case<'a> {
    pub fn new(look: &'a Look, seen: &'a Seen, qp: &'a Qp) -> Self {
        let is_near = matches!(qp.way, Way::SharedMemory | Way::Loopback | Way::LocalSocket);
        let peer = qp.peer.filter(|_| is_near);
        Self {
            look,
            seen,
            qp,
            peer: peer.map_or(Whereabouts::Unknown, |qpn| look.find(seen, qpn)),
        }
    }

    pub fn peer_pid(&self) -> Option<u32> {
        match self.peer {
            Whereabouts::At(seen, _) | Whereabouts::NoQp(seen) => Some(seen.pid),
            Whereabouts::Unknown | Whereabouts::NoProcess => None,
        }
    }

    /// Why its oldest request does not end, or if there is none, why nothing can arrive.
    pub fn progress(&self) -> Vec<Cause> {
        let qp = self.qp;
        if !qp.state.responds() {
            return Vec::new();
        }
        if qp.waiting == 0 {
            return Vec::from_iter(self.waits_in_vain());
        }
        let mut causes = Vec::from_iter(qp.wait.as_ref().and_then(|wait| self.refusal(wait)));
        let waiting = counted(qp.waiting, "request");
        if qp.state == QpState::Sqd && qp.wait.is_none() {
            let text = format!("the QP is in SQD, and holds {waiting} until it is moved to RTS");
            causes.push(Reason::SendQueueDrained.because(text));
        } else if self.seen.is_stopped() {
            causes.push(Reason::ProcessStopped.because(format!(
                "its process is {}, and only that can go on with its {waiting}",
                how_stopped(self.seen)
            )));
        }
        causes
    }

    /// Why it takes no more posts, unless that is because of requests that wait.
    pub fn room(&self) -> Option<Cause> {
        let qp = self.qp;
        if qp.used == 0 || qp.used < qp.send_capacity {
            return None;
        }
        let full = format!(
            "the send queue is full, with {}",
            counted(qp.used, "request")
        );
        if qp.unsignaled == qp.used {
            return Some(Reason::SendQueueUnsignaled.because(format!(
                "{full} of which none was signaled: only polling a completion frees slots, \
                 so signal at least one request in {}",
                qp.send_capacity
            )));
        }
        let (ended, cq) = (qp.used - qp.waiting - qp.unsignaled, qp.send_cq?);
        let text = format!(
            "{full}: polling CQ {cq} would free {}",
            counted(ended, "slot")
        );
        (ended > 0).then(|| Reason::SendQueueUnpolled.because(text))
    }

    fn waits_in_vain(&self) -> Option<Cause> {
        let is_expecting = self.qp.receives.is_some_and(|queue| queue.available > 0);
        let Cause { reason, text } = self.lost_peer().filter(|_| is_expecting)?;
        Some(reason.because(format!("receives are posted, but nothing can come: {text}")))
    }

    fn refusal(&self, wait: &Wait) -> Option<Cause> {
        let cause = match wait.obstacle {
            Obstacle::Lock => Some(self.lock()),
            Obstacle::NoReceive => self.lost_peer().or_else(|| self.no_receive()),
            Obstacle::Absence | Obstacle::Unacknowledged => (self.lost_peer())
                .or_else(|| self.unfit_peer(wait))
                .or_else(|| self.silence(wait)),
        }?;
        let behind = match self.qp.waiting - 1 {
            0 => String::new(),
            more => format!(", with {more} more behind it"),
        };
        let (opcode, id, age) = (wait.opcode, wait.id, span(wait.age));
        Some(cause.reason.because(format!(
            "{} (the {opcode} with wr_id {id} has waited {age}{behind})",
            cause.text
        )))
    }

    fn peer_qpn(&self) -> Qpn {
        self.qp.peer.unwrap_or_default()
    }

    /// The peer, as the subject of a sentence.
    fn the_peer(&self) -> String {
        let qpn = self.peer_qpn();
        match (&self.peer, self.qp.peer_gid) {
            (Whereabouts::At(seen, _), _) => format!("the peer, QP {qpn} of {},", who(seen)),
            (_, Some(gid)) => format!("the peer, QP {qpn} at {},", gid.ip()),
            (_, None) => "the peer".into(),
        }
    }

    fn lost_peer(&self) -> Option<Cause> {
        let qpn = self.peer_qpn();
        Some(match self.peer {
            Whereabouts::NoProcess => Reason::PeerGone.because(format!(
                "no process has the peer's QP {qpn}: it has ended or closed the device, \
                 or dest_qp_num is wrong"
            )),
            Whereabouts::NoQp(seen) => Reason::PeerGone.because(format!(
                "{} has no QP {qpn}: it was destroyed, or dest_qp_num is wrong",
                who(seen)
            )),
            Whereabouts::At(_, peer) if peer.state == QpState::Error => {
                Reason::PeerFailed.because(format!("{} is in ERR", self.the_peer()))
            }
            Whereabouts::At(..) | Whereabouts::Unknown => return None,
        })
    }

    fn unfit_peer(&self, wait: &Wait) -> Option<Cause> {
        let Whereabouts::At(seen, peer) = self.peer else {
            return None;
        };
        let (qp, is_wired) = (self.qp, self.qp.way != Way::SharedMemory);
        // On the wire, a peer that has taken packets may be ahead of the acknowledgements.
        let is_psn_certain = !is_wired || peer.received[1] == 0;
        let (reason, what) = if !peer.state.responds() {
            let what = format!("is in {}, and answers only from RTR on", peer.state);
            (Reason::PeerNotReady, what)
        } else if peer.qp_type != qp.qp_type {
            (Reason::PeerMismatch, format!("is of type {}", peer.qp_type))
        } else if let Some(other) = peer.peer.filter(|other| *other != qp.qpn) {
            (Reason::PeerMismatch, format!("is connected to QP {other}"))
        } else if is_psn_certain && peer.expected_psn != wait.psn {
            let what = format!(
                "expects PSN {} and gets {}: sq_psn must equal the peer's rq_psn",
                peer.expected_psn, wait.psn
            );
            (Reason::PsnMismatch, what)
        } else if is_wired && seen.is_stopped() {
            let what = format!("is {}, and on the wire cannot answer", how_stopped(seen));
            (Reason::PeerStopped, what)
        } else {
            return None;
        };
        Some(reason.because(format!("{} {what}", self.the_peer())))
    }

    fn silence(&self, wait: &Wait) -> Option<Cause> {
        if wait.obstacle == Obstacle::Unacknowledged {
            return Some(Reason::Unacknowledged.because(format!(
                "{} does not acknowledge packets from PSN {} on: it is gone, stopped, not in RTR \
                 toward this QP or has another rq_psn, or UDP does not get through",
                self.the_peer(),
                wait.psn
            )));
        }
        // What a stopped process last found may have been put right since.
        let is_outdated = self.seen.is_stopped() && matches!(self.peer, Whereabouts::At(..));
        let absence = wait.absence.clone().filter(|_| !is_outdated)?;
        Some(Reason::PeerUnreachable.because(absence))
    }

    fn no_receive(&self) -> Option<Cause> {
        let detail = match self.peer {
            Whereabouts::At(seen, peer) => {
                let queue = peer.receives.filter(|queue| queue.available == 0)?;
                let srq = queue.srq.map(|index| format!(" on SRQ {index}"));
                let stopped =
                    (seen.is_stopped()).then(|| format!(", and is {}", how_stopped(seen)));
                srq.unwrap_or_default() + &stopped.unwrap_or_default()
            }
            _ => String::new(),
        };
        let text = format!("{} has no receive posted{detail}", self.the_peer());
        Some(Reason::NoReceive.because(text))
    }

    fn lock(&self) -> Cause {
        let holders: Vec<_> = match self.peer {
            Whereabouts::At(seen, peer) => {
                [&peer.holders[..], &seen.device.atomic_holders].concat()
            }
            // A datagram or an XRC request may be for any QP.
            _ => (self.look.seen.iter())
                .flat_map(|seen| &seen.device.qps)
                .flat_map(|qp| qp.holders.iter().copied())
                .collect(),
        };
        let holders = (holders.iter()).filter_map(|holder| self.look.holder(self.seen, *holder));
        Reason::LockHeld.because(match holders.max_by_key(|seen| seen.is_stopped()) {
            Some(seen) if !seen.is_stopped() => format!(
                "{} is in the middle of a request, and holds a lock that this QP needs",
                who(seen)
            ),
            Some(seen) => format!(
                "{} is {} while it holds a lock that this QP needs; let it go on, or kill it",
                who(seen),
                how_stopped(seen)
            ),
            None => "another process must first give up a lock, or answer; is one stopped?".into(),
        })
    }
}
