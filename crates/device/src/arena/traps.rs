//! Injected faults of receives, in a form that any responder can judge.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use zerocopy::FromBytes;

use super::qp_context::QpContext;
use softverbs_model::injection::{FaultSchedule, Injection};
use softverbs_model::{DropReason, Seed, Status};
use softverbs_os::clock;

/// A slot has a bit for each.
pub const TRAPS: usize = Injection::MAX_RECEIVE_FAULTS;

#[derive(FromBytes)]
#[repr(C)]
pub struct Traps {
    pub all: [Trap; TRAPS],
    /// What a QP's slot says, for XRC, whose QPs are in no process's arena.
    pub for_all: AtomicU8,
    pub is_port_down: AtomicU8,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Trap {
    schedule: [AtomicU64; size_of::<FaultSchedule>() / 8],
    window: [AtomicU64; 2],
    seed: AtomicU64,
    fingerprint: AtomicU64,
    seen: AtomicU64,
    fired: AtomicU64,
    status: AtomicU8,
}

impl Traps {
    /// Counts a message that has taken a receive, and gives the status that this must end with.
    pub fn spring(&self, mask: u8) -> Option<Status> {
        let laid = (0..TRAPS).filter(|at| mask >> at & 1 == 1);
        laid.fold(None, |status, at| {
            let own = self.all[at].spring(status.is_none());
            status.or(own)
        })
    }

    /// Does for the slot of an XRC SRQ, as a request enters it, what its owner does for a QP's.
    pub fn mark_xrc(&self, slot: &QpContext) -> Result<(), DropReason> {
        let mask = self.for_all.load(Relaxed);
        if slot.traps() != mask {
            slot.set_traps(mask);
        }
        let is_up = self.is_port_down.load(Relaxed) == 0;
        is_up.then_some(()).ok_or(DropReason::PortDown)
    }

    /// The fingerprints of the faults that have fired.
    pub fn sprung(&self) -> impl Iterator<Item = u64> {
        let read = |trap: &Trap| (trap.fingerprint.load(Acquire), trap.counts().1);
        let sprung = self.all.iter().map(read).filter(|(_, fired)| *fired > 0);
        sprung.map(|(fingerprint, _)| fingerprint)
    }
}

impl Trap {
    /// No slot may name it yet.
    pub fn lay(
        &self,
        injection: &Injection,
        status: Status,
        seed: Seed,
        window: (u64, u64),
        (seen, fired): (u64, u64),
    ) {
        let schedule: [u64; 5] = zerocopy::transmute!(injection.selection.schedule);
        for (word, value) in self.schedule.iter().zip(schedule) {
            word.store(value, Relaxed);
        }
        self.window[0].store(window.0, Relaxed);
        self.window[1].store(window.1, Relaxed);
        self.seed.store(seed.0, Relaxed);
        self.seen.store(seen, Relaxed);
        self.fired.store(fired, Relaxed);
        self.status.store(status as u8, Relaxed);
        let fingerprint = injection.fingerprint();
        self.fingerprint.store(fingerprint, Release);
    }

    /// The occasions that it has seen, and those that it has taken.
    pub fn counts(&self) -> (u64, u64) {
        (self.seen.load(Relaxed), self.fired.load(Acquire))
    }

    fn spring(&self, may_fire: bool) -> Option<Status> {
        let [begin, end] = self.window.each_ref().map(|time| time.load(Relaxed));
        if !(begin..end).contains(&clock()) {
            return None;
        }
        let nth = self.seen.fetch_add(1, Relaxed).wrapping_add(1);
        let schedule = self.schedule.each_ref().map(|word| word.load(Relaxed));
        let (schedule, seed): (FaultSchedule, _) = (
            zerocopy::transmute!(schedule),
            Seed(self.seed.load(Relaxed)),
        );
        let take = |fired| (may_fire && schedule.fires_on(seed, nth, fired)).then(|| fired + 1);
        self.fired.fetch_update(Relaxed, Relaxed, take).ok()?;
        u32::from(self.status.load(Relaxed)).try_into().ok()
    }
}
