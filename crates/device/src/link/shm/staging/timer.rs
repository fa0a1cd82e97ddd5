//! The engine's timer for staging rings, which completes the requests that nobody is waiting for.
//!
//! It runs only while a ring is in use, and takes no lock of a ring that is moving.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_os::lock;

use crate::link::Links;
use crate::queues::callbacks::QpCallbacks;
use crate::queues::staging::Rings;
use crate::runtime::engine::{Alarm, Task};

/// The timer's period. A request waits for at most two.
const TICK: Duration = Duration::from_micros(750);

/// A ring that has stood still for this many ticks is no longer used.
const IDLE_TICKS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
}

pub struct StagingTimer {
    links: Weak<Links>,
    state: Mutex<(Vec<Watch>, Alarm)>,
}

struct Watch {
    qp: Weak<dyn QpCallbacks>,
    rings: Arc<Rings>,
    direction: Direction,
    /// How far the target had come at the last tick, and for how many it has stayed there.
    seen: Option<u32>,
    still: u32,
}

impl StagingTimer {
    pub fn new(links: Weak<Links>) -> Arc<Self> {
        Arc::new(Self {
            links,
            state: Mutex::default(),
        })
    }

    /// Looks at one of a QP's rings until the QP says that it need not.
    pub fn watch(
        self: &Arc<Self>,
        qp: Weak<dyn QpCallbacks>,
        rings: Arc<Rings>,
        direction: Direction,
    ) {
        self.resume(vec![Watch {
            qp,
            rings,
            direction,
            seen: None,
            still: 0,
        }]);
    }

    fn resume(self: &Arc<Self>, more: Vec<Watch>) {
        let (watches, alarm) = &mut *lock(&self.state);
        watches.extend(more);
        if let Some(links) = self.links.upgrade().filter(|_| !watches.is_empty()) {
            alarm.set(
                &links.device.engine,
                Instant::now() + TICK,
                Arc::downgrade(self) as _,
            );
        }
    }
}

impl Watch {
    /// Returns whether to look again.
    fn tick(&mut self) -> bool {
        let position = match self.direction {
            Direction::Inbound => self.rings.landed(),
            Direction::Outbound => self.rings.acknowledged(),
        };
        if self.seen.replace(position) != Some(position) {
            self.still = 0;
            return true;
        }
        self.still += 1;
        let is_idle = self.still >= IDLE_TICKS;
        self.qp.upgrade().is_some_and(|qp| match self.direction {
            Direction::Inbound => qp.on_inbound_stalled(&self.rings, is_idle),
            Direction::Outbound => qp.on_outbound_stalled(&self.rings, is_idle),
        })
    }
}

impl Task for StagingTimer {
    fn run(&self) {
        let mut watches = {
            let (watches, alarm) = &mut *lock(&self.state);
            alarm.rang();
            std::mem::take(watches)
        };
        watches.retain_mut(Watch::tick);
        self.links
            .upgrade()
            .inspect(|links| links.staging_timer.resume(watches));
    }
}
