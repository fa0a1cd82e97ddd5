//! Sleeping until a descriptor becomes ready or a deadline passes.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{Doing, Fd, inspect, last_errno, thread};
use rustix::event::{PollFd, PollFlags, poll};
use softverbs_model::Result;

const ALARM: u64 = u64::MAX;
/// The key that [`Poller::wait`] gives when a signal has interrupted it.
pub const INTERRUPTED: u64 = u64::MAX - 1;

/// How long a wait lasts once the program has taken the epoll set or the timer away.
const FALLBACK_PERIOD: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 5_000_000,
};

/// An edge-triggered epoll set that includes a timerfd for the next deadline.
#[derive(Debug)]
pub struct Poller {
    set: Fd,
    alarm: Fd,
    /// The id of the one thread that waits, or 0 before its first wait.
    waiter: AtomicU32,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let timer =
            || rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let poller = Self {
            set: Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
                .doing("create an epoll set")?,
            alarm: Fd::open(timer).doing("create a timer")?,
            waiter: AtomicU32::new(0),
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
        let alarm = self.alarm.for_data_path();
        if rustix::time::timerfd_settime(alarm, TimerfdTimerFlags::empty(), &once).is_err() {
            thread::interrupt(self.waiter.load(SeqCst));
        }
    }

    /// Sleeps until a descriptor changes or the alarm rings, and returns the keys of the descriptors
    /// that changed. It may return early. Only one thread of ours may ever call this.
    ///
    /// If the program has taken our descriptors away, it sleeps for a moment and returns `None`: any
    /// descriptor may have changed.
    pub fn wait(&self) -> Option<Vec<u64>> {
        let keys = self.try_wait().ok();
        if keys.is_none() {
            let _ = thread::idle(|| rustix::thread::nanosleep(&FALLBACK_PERIOD));
        }
        keys
    }

    fn try_wait(&self) -> Result<Vec<u64>, Errno> {
        if self.waiter.load(SeqCst) == 0 {
            let waiter = inspect::thread();
            self.waiter.store(waiter, SeqCst);
            self.set.set_sleeper(waiter);
        }
        // `epoll_wait` would never wake if the timer were closed while it runs. `poll` keeps both files
        // open, and looks at their numbers again when it wakes. Neither file is ever writable, so
        // `POLLOUT` reports one that the program has put in its place.
        let (set, alarm) = (self.set.for_data_path(), self.alarm.for_data_path());
        if self.set.is_lost() || self.alarm.is_lost() {
            return Err(Errno::BADF);
        }
        let mut polled = [
            PollFd::new(&set, PollFlags::IN | PollFlags::OUT),
            PollFd::new(&alarm, PollFlags::OUT),
        ];
        // `poll` fails if the program has set its limit on descriptors to less than two.
        let mut timeout = match thread::idle(|| poll(&mut polled, None)) {
            Ok(_) => 0,
            Err(Errno::INTR) => return Ok(vec![INTERRUPTED]),
            Err(_) => -1,
        };
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let mut keys = Vec::new();
        loop {
            let ready = match thread::idle(|| epoll_wait(&self.set, &mut events, timeout)) {
                Err(Errno::INTR) => {
                    keys.push(INTERRUPTED);
                    return Ok(keys);
                }
                other => other?,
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

/// Calls `epoll_pwait`. rustix leaves its last argument undefined, which valgrind reports.
pub(crate) fn epoll_wait(
    set: &Fd,
    events: &mut [libc::epoll_event],
    timeout: isize,
) -> Result<usize, Errno> {
    let (set, no_mask) = (set.for_data_path().as_raw_fd() as isize, 0usize);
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
