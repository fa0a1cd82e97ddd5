//! One armed fault, and what it has seen.

use std::time::{Duration, Instant};

use super::subject::Known;
use super::{FaultId, Occasions};
use softverbs_model::injection::{FaultEffect, Injection, PeerChoice, QpChoice};
use softverbs_model::{Gid, Port, Qpn, Seed};

#[derive(Debug)]
pub(super) struct Rule {
    pub id: FaultId,
    pub injection: Injection,
    /// Its own, so that no other fault changes its luck.
    pub seed: Seed,
    /// The times of [`softverbs_os::clock`] at which it begins and ends.
    pub window: (u64, u64),
    pub seen: u64,
    pub fired: u64,
    /// For a bandwidth limit: when the link has carried all that it was given.
    pub busy_until: Option<Instant>,
    /// For a fault of receives: its place among the arena's traps.
    pub trap: Option<usize>,
    /// For a mishap: what it still has to befall.
    pub pending: Pending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pending {
    Nothing,
    /// Whatever there is when its window begins, or else the first that comes later.
    Time,
    /// A request of this QP has set it off.
    Request(Qpn),
}

impl Rule {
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
            trap: None,
            pending: match injection.is_timed() {
                true => Pending::Time,
                false => Pending::Nothing,
            },
            injection,
        }
    }

    pub fn awaits(&self) -> Occasions {
        match self.injection.effect {
            FaultEffect::Call { .. } => Occasions::CALLS,
            FaultEffect::Request { .. } => Occasions::REQUESTS,
            FaultEffect::Receive(_) => Occasions::empty(),
            FaultEffect::Drop
            | FaultEffect::Duplicate
            | FaultEffect::Reorder
            | FaultEffect::Corrupt
            | FaultEffect::Delay(_) => Occasions::PACKETS,
            FaultEffect::Latency(_) | FaultEffect::Bandwidth(_) => {
                Occasions::PACKETS | Occasions::REQUESTS
            }
            FaultEffect::Reject(_) | FaultEffect::Timeout => Occasions::CONNECTIONS,
            FaultEffect::Disconnect if self.injection.is_timed() => Occasions::CONNECTIONS,
            FaultEffect::Disconnect => Occasions::CONNECTIONS | Occasions::REQUESTS,
            _ if self.injection.is_timed() => Occasions::empty(),
            FaultEffect::PortDown(_) | FaultEffect::PortUp | FaultEffect::Fatal => {
                Occasions::REQUESTS
            }
        }
    }

    /// Whether its `qp` and `peer` fit.
    pub fn is_for(&self, known: &Known, port: &Port) -> bool {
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

    /// Whether it is a mishap whose moment has come.
    pub fn is_due(&self, now: u64) -> bool {
        self.pending != Pending::Nothing && now >= self.window.0
    }

    /// Counts an occasion, and says whether to take it.
    pub fn picks(&mut self, now: u64) -> bool {
        if !(self.window.0..self.window.1).contains(&now) {
            return false;
        }
        self.seen += 1;
        let schedule = &self.injection.selection.schedule;
        schedule.fires_on(self.seed, self.seen, self.fired)
    }
}
