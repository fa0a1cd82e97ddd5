//! Schedules the probes that detect the death of a peer's process.
//!
//! A kernel disconnects the connections of a process that dies, but nothing does that for a
//! softverbs process. So each peer process, identified by its GUID, is sent a
//! [probe](super::Mad::probe) periodically. A live process does not answer, so silence proves
//! nothing. Only two things prove a death: a REJ from another process on that host, or an ICMP
//! error because no process has the port open.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use super::message::CommId;

/// The time between probes. Linux sends each host one ICMP error per second, so this period is
/// chosen not to stay in step with other traffic that uses up that allowance.
const PERIOD: Duration = Duration::from_millis(700);
/// How soon after a call of `suspect` probing starts, and how long it continues.
const SUSPICION_DELAY: Duration = Duration::from_millis(50);
const SUSPICION_LASTS: Duration = Duration::from_secs(4);

/// When the processes at a peer's address are probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbePolicy {
    Never,
    /// After [`CmStateMachine::suspect`](super::CmStateMachine::suspect).
    OnSuspicion,
    Always,
}

/// A peer's address, and the GUID of a process there.
pub(super) type Process<A> = (A, u64);

#[derive(Debug)]
pub(super) struct Liveness<A> {
    policy: fn(A) -> ProbePolicy,
    /// The connections whose peer process may be probed.
    connections: BTreeSet<(Process<A>, CommId)>,
    /// The processes that the latest round probed.
    probed: Vec<Process<A>>,
    next_round: Option<Instant>,
    suspicious_until: Option<Instant>,
}

impl<A: Copy + Ord> Liveness<A> {
    pub fn new(policy: fn(A) -> ProbePolicy) -> Self {
        Self {
            policy,
            connections: BTreeSet::new(),
            probed: Vec::new(),
            next_round: None,
            suspicious_until: None,
        }
    }

    pub fn insert(&mut self, now: Instant, process: Process<A>, id: CommId) {
        let policy = (self.policy)(process.0);
        if policy != ProbePolicy::Never {
            self.connections.insert((process, id));
        }
        let is_suspicious = self.suspicious_until.is_some_and(|until| now < until);
        if policy == ProbePolicy::Always || policy == ProbePolicy::OnSuspicion && is_suspicious {
            self.next_round.get_or_insert(now + PERIOD);
        }
    }

    pub fn remove(&mut self, process: Process<A>, id: CommId) {
        self.connections.remove(&(process, id));
    }

    pub fn suspect(&mut self, now: Instant) {
        self.suspicious_until = Some(now + SUSPICION_LASTS);
        if !self.connections.is_empty() {
            let soon = now + SUSPICION_DELAY;
            self.next_round = Some(self.next_round.map_or(soon, |next| next.min(soon)));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_round
    }

    /// If a round of probes is due, returns one connection for each process to be probed.
    pub fn round(&mut self, now: Instant) -> Vec<CommId> {
        if self.next_round.take_if(|next| *next <= now).is_none() {
            return Vec::new();
        }
        let is_suspicious = self.suspicious_until.is_some();
        self.suspicious_until.take_if(|until| *until <= now);
        let following = |&(process, _): &(Process<A>, CommId)| {
            let after = (Excluded((process, CommId(u32::MAX))), Unbounded);
            self.connections.range(after).next().copied()
        };
        let ids;
        (self.probed, ids) = std::iter::successors(self.connections.first().copied(), following)
            .filter(|((peer, _), _)| is_suspicious || (self.policy)(*peer) == ProbePolicy::Always)
            .unzip();
        if !self.probed.is_empty() {
            self.next_round = Some(now + PERIOD);
        }
        ids
    }

    /// The processes at `peer` that the latest round probed.
    pub fn probed_at(&self, peer: A) -> Vec<Process<A>> {
        let probed = self.probed.iter().copied();
        probed.filter(|process| process.0 == peer).collect()
    }

    pub fn connections_with(&self, process: Process<A>) -> Vec<CommId> {
        let all = (process, CommId(0))..=(process, CommId(u32::MAX));
        self.connections.range(all).map(|&(_, id)| id).collect()
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }
}
