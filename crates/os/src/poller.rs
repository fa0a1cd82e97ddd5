//! Sleeping until a descriptor changes or a time comes.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{Doing, Fd, last_errno, thread};
use softverbs_model::Result;

const ALARM: u64 = u64::MAX;
/// The key that [`Poller::wait`] gives when a signal has interrupted it.
pub const INTERRUPTED: u64 = u64::MAX - 1;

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
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let mut keys = Vec::new();
        let mut timeout = -1;
        loop {
            let ready = match thread::idle(|| epoll_wait(&self.set, &mut events, timeout)) {
                Err(Errno::INTR) => {
                    keys.push(INTERRUPTED);
                    return Ok(keys);
                }
                other => other.doing("wait for events")?,
            };
            let found = events[..ready].iter().map(|event| event.u64);
            keys.extend(found.filter(|key| *key != ALARM));
            if ready < events.len() {
                return Ok(keys);
            }
            timeout = 0;
        }
    }
}

/// `epoll_pwait`. rustix leaves its last argument undefined, which valgrind reports.
pub(crate) fn epoll_wait(
    set: &Fd,
    events: &mut [libc::epoll_event],
    timeout: isize,
) -> Result<usize, Errno> {
    let (set, no_mask) = (set.as_fd().as_raw_fd() as isize, 0usize);
    let (room, len) = (events.as_mut_ptr(), events.len());
    // SAFETY: the kernel writes at most `len` events.
    let ready = unsafe {
        libc::syscall(
            libc::SYS_epoll_pwait,
            set,
            room,
            len,
            timeout,
            no_mask,
            0usize,
        )
    };
    usize::try_from(ready).map_err(|_| last_errno())
}
