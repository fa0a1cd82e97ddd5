//! Injected faults of receives. They lie in the arena, so that a peer that runs our responder can apply
//! them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use zerocopy::FromBytes;

use super::qp_context::QpContext;
use softverbs_model::injection::{FaultSchedule, Injection};
use softverbs_model::{DropReason, Seed, Status};
use softverbs_os::clock;

/// How many can be armed at a time. A QP context has a bit for each.
pub const RECEIVE_FAULTS: usize = Injection::MAX_RECEIVE_FAULTS;

#[derive(FromBytes)]
#[repr(C)]
pub struct ReceiveFaults {
    pub all: [ReceiveFault; RECEIVE_FAULTS],
    /// The mask of the faults that apply to XRC, whose target QPs are in no process's arena.
    pub for_all: AtomicU8,
    pub is_port_down: AtomicU8,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct ReceiveFault {
    schedule: [AtomicU64; size_of::<FaultSchedule>() / 8],
    window: [AtomicU64; 2],
    seed: AtomicU64,
    fingerprint: AtomicU64,
    seen: AtomicU64,
    fired: AtomicU64,
    status: AtomicU8,
}

impl ReceiveFaults {
    /// Counts a message that has taken a receive, and returns the status that this must end with.
    pub fn fire(&self, mask: u8) -> Option<Status> {
        let laid = (0..RECEIVE_FAULTS).filter(|at| mask >> at & 1 == 1);
        laid.fold(None, |status, at| {
            let own = self.all[at].fire(status.is_none());
            status.or(own)
        })
    }

    /// Gives the context of an XRC SRQ its mask of faults, as a request enters it. Fails if the port is
    /// down.
    pub fn mark_xrc(&self, context: &QpContext) -> Result<(), DropReason> {
        let mask = self.for_all.load(Relaxed);
        if context.receive_faults() != mask {
            context.set_receive_faults(mask);
        }
        let is_up = self.is_port_down.load(Relaxed) == 0;
        is_up.then_some(()).ok_or(DropReason::PortDown)
    }

    /// The fingerprints of the faults that have fired.
    pub fn fired_fingerprints(&self) -> impl Iterator<Item = u64> {
        let read = |receive_fault: &ReceiveFault| {
            (
                receive_fault.fingerprint.load(Acquire),
                receive_fault.counts().1,
            )
        };
        let fired_fingerprints = self.all.iter().map(read).filter(|(_, fired)| *fired > 0);
        fired_fingerprints.map(|(fingerprint, _)| fingerprint)
    }
}

impl ReceiveFault {
    /// Arms the fault. No QP context may have its bit yet.
    pub fn arm(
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

    /// How many receives it has seen, and how many it has failed.
    pub fn counts(&self) -> (u64, u64) {
        (self.seen.load(Relaxed), self.fired.load(Acquire))
    }

    fn fire(&self, may_fire: bool) -> Option<Status> {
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
