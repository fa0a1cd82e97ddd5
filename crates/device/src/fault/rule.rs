//! One armed fault, with its counts.

use std::time::{Duration, Instant};

use super::subject::KnownSubject;
use super::{FaultId, FaultPoints};
use softverbs_model::injection::{FaultEffect, Injection, PeerChoice, QpChoice};
use softverbs_model::{Gid, Port, Qpn, Seed};

#[derive(Debug)]
pub(super) struct ArmedFault {
    pub id: FaultId,
    pub injection: Injection,
    /// The fault's own seed, so that arming another does not change its random choices.
    pub seed: Seed,
    /// The times of [`softverbs_os::clock`] at which it begins and ends.
    pub window: (u64, u64),
    pub seen: u64,
    pub fired: u64,
    /// For a bandwidth limit: when the link has carried all that it was given.
    pub busy_until: Option<Instant>,
    /// For a fault of receives: its index among those in the arena.
    pub receive_fault: Option<usize>,
    /// For a port, device or disconnect fault: what it is waiting to act on.
    pub pending: Pending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pending {
    Nothing,
    /// It acts when its time window begins, or as soon after as there is something to act on.
    Time,
    /// A request of this QP has set it off.
    Request(Qpn),
}

impl ArmedFault {
    pub fn new(id: FaultId, injection: Injection, seed: Seed, now: u64) -> Self {
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        let selection = &injection.selection;
        let begin = now + nanoseconds(selection.after);
        let end = (selection.during).map_or(u64::MAX, |time| begin + nanoseconds(time));
        Self {
            id,
            seed: Seed(seed.rng(injection.fingerprint()).next_u64()),
            window: (begin, end),
            seen: 0,
            fired: 0,
            busy_until: None,
            receive_fault: None,
            pending: match injection.is_timed() {
                true => Pending::Time,
                false => Pending::Nothing,
            },
            injection,
        }
    }

    pub fn awaits(&self) -> FaultPoints {
        match self.injection.effect {
            FaultEffect::Call { .. } => FaultPoints::CALLS,
            FaultEffect::Request { .. } => FaultPoints::REQUESTS,
            FaultEffect::Receive(_) | FaultEffect::Host(..) => FaultPoints::empty(),
            FaultEffect::Drop
            | FaultEffect::Duplicate
            | FaultEffect::Reorder
            | FaultEffect::Corrupt
            | FaultEffect::Delay(_) => FaultPoints::PACKETS,
            FaultEffect::Latency(_) | FaultEffect::Bandwidth(_) => {
                FaultPoints::PACKETS | FaultPoints::REQUESTS
            }
            FaultEffect::Reject(_) | FaultEffect::Timeout => FaultPoints::CONNECTIONS,
            FaultEffect::Disconnect if self.injection.is_timed() => FaultPoints::CONNECTIONS,
            FaultEffect::Disconnect => FaultPoints::CONNECTIONS | FaultPoints::REQUESTS,
            _ if self.injection.is_timed() => FaultPoints::empty(),
            FaultEffect::PortDown(_) | FaultEffect::PortUp | FaultEffect::Fatal => {
                FaultPoints::REQUESTS
            }
        }
    }

    /// Whether the fault's `qp` and `peer` selectors match.
    pub fn is_for(&self, known: &KnownSubject, port: &Port) -> bool {
        let (selection, subject) = (&self.injection.selection, &known.subject);
        // The connection manager lets a loopback address stand for the port's own.
        let is_here = |gid: Gid| gid.ip().is_loopback() || port.gids.contains(&gid);
        selection.qp.is_none_or(|choice| match choice {
            QpChoice::Created(place) => known.place == Some(place),
            QpChoice::Numbered(qpn) => subject.qp == Some(qpn),
        }) && selection.peer.is_none_or(|choice| match choice {
            PeerChoice::Address(gid) => {
                (subject.peer).is_some_and(|peer| peer == gid || is_here(peer) && is_here(gid))
            }
            PeerChoice::Qp(qpn) => subject.peer_qp == Some(qpn),
        })
    }

    /// Whether it is waiting to act, and its time has come.
    pub fn is_due(&self, now: u64) -> bool {
        self.pending != Pending::Nothing && now >= self.window.0
    }

    /// Counts a call, request or packet, and returns whether the schedule fires on it.
    pub fn picks(&mut self, now: u64) -> bool {
        if !(self.window.0..self.window.1).contains(&now) {
            return false;
        }
        self.seen += 1;
        let schedule = &self.injection.selection.schedule;
        schedule.fires_on(self.seed, self.seen, self.fired)
    }
}
