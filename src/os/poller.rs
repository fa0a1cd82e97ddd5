//! Sleeping until a descriptor changes or a time comes.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{Doing, Fd, thread};
use crate::model::Result;

const ALARM: u64 = u64::MAX;

/// An epoll set with an alarm. Both are edge-triggered.
#[derive(Debug)]
pub struct Poller {
    set: Fd,
    alarm: Fd,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let timer =
            || rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let poller = Self {
            set: Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
                .doing("create an epoll set")?,
            alarm: Fd::open(timer).doing("create a timer")?,
        };
        poller.add(&poller.alarm, ALARM)?;
        Ok(poller)
    }

    /// Reports `key` whenever `fd` gets input or hangs up.
    pub fn add(&self, fd: impl AsFd, key: u64) -> Result<()> {
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.set, fd, EventData::new_u64(key), flags).doing("watch a descriptor")
    }

    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.set, fd);
    }

    /// Ends the current or next wait at `deadline`. This replaces the previous alarm.
    pub fn set_alarm(&self, deadline: Instant) {
        // A zero would switch the timer off.
        let delay = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_nanos(1));
        let it_value = delay.try_into().expect("a deadline is in this century");
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value,
        };
        let _ = rustix::time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once);
    }

    /// The keys of the descriptors that changed. Sleeps for one, or for the alarm.
    pub fn wait(&self) -> Result<Vec<u64>> {
        const BATCH: usize = 64;
        let mut keys = Vec::new();
        let mut timeout = None;
        loop {
            let mut events = [const { std::mem::MaybeUninit::<Event>::uninit() }; BATCH];
            let ready = match thread::idle(|| epoll::wait(&self.set, &mut events, timeout.as_ref()))
            {
                Err(Errno::INTR) => continue,
                other => other.doing("wait for events")?.0,
            };
            keys.extend(
                ready
                    .iter()
                    .map(|event| event.data.u64())
                    .filter(|key| *key != ALARM),
            );
            if ready.len() < BATCH {
                return Ok(keys);
            }
            timeout = Some(Timespec::default());
        }
    }
}
