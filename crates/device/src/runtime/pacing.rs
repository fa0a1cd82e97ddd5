//! How a thread that polls shares the machine.
//!
//! One that finds nothing for long gives up the CPU, since what it waits for may need that CPU. One
//! that has caught up with a stream stays a little behind it: if it kept looking at the entry that the
//! sender writes next, each message would cost both of them a transfer of that line.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softverbs_os::thread_state::{CachedThreadId, ThreadId};
use softverbs_os::wait;

/// Empty polls before a thread that has its core to itself offers it to others.
const POLLS_ALONE: u32 = 2048;
/// The same for a thread whose last yield let another thread run.
const POLLS_WHEN_CROWDED: u32 = 64;
/// How many empty polls one that reads the socket counts as.
const SOCKET_READ: u32 = 32;
/// A yield that takes longer than this has let another thread run.
const SWITCH: Duration = Duration::from_micros(3);
/// This many receives without a send count as a one-way stream, as opposed to a ping-pong.
const STREAM: u32 = 32;
/// How long a thread lets a stream run on before it looks again.
const LAG: Duration = Duration::from_micros(3);

/// Whether any thread has polled a receive. Until then a post need not touch its thread's state.
static HAS_RECEIVED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static PACE: Pace = const {
        Pace { empty_polls: Cell::new(0), polls_before_yield: Cell::new(POLLS_ALONE), receives: Cell::new(0), not_before: Cell::new(None), thread: CachedThreadId::new() }
    };
}

struct Pace {
    /// How many polls in a row have found nothing.
    empty_polls: Cell<u32>,
    polls_before_yield: Cell<u32>,
    /// How many receives have been polled since the last send or yield.
    receives: Cell<u32>,
    not_before: Cell<Option<Instant>>,
    /// The thread's id is cached here, since each thread-local of a shared object costs a call.
    thread: CachedThreadId,
}

/// One poll, at its thread's pace.
pub struct PacedPoll<'a> {
    pace: &'a Pace,
    has_lagged: bool,
}

/// Runs one poll.
#[inline(always)]
pub fn poll<T>(poll: impl FnOnce(PacedPoll<'_>) -> T) -> T {
    PACE.with(
        #[inline(always)]
        |pace| {
            // The yield comes before the poll, so that "empty" is not a time slice old when it is
            // returned.
            if pace.empty_polls.get() >= pace.polls_before_yield.get() {
                pace.yield_cpu();
            }
            let has_lagged = pace
                .not_before
                .get()
                .inspect(|time| pace.lag(*time))
                .is_some();
            poll(PacedPoll { pace, has_lagged })
        },
    )
}

impl PacedPoll<'_> {
    #[inline(always)]
    pub fn thread(&self) -> ThreadId {
        self.pace.thread.get()
    }

    #[inline(always)]
    pub fn is_stream(&self) -> bool {
        self.pace.receives.get() >= STREAM
    }

    #[inline(always)]
    pub fn found_nothing(self, has_read_socket: bool) {
        let cost = if has_read_socket { SOCKET_READ } else { 1 };
        self.pace.empty_polls.update(|polls| polls + cost);
    }

    /// The poll took `arrivals` from the shared ring, and has caught up with a stream if `is_drained`.
    #[inline(always)]
    pub fn found(self, arrivals: u32, is_drained: bool) {
        let pace = self.pace;
        if arrivals > 0 && !HAS_RECEIVED.load(Relaxed) {
            HAS_RECEIVED.store(true, Relaxed);
        }
        pace.empty_polls.set(0);
        pace.receives
            .update(|receives| receives.saturating_add(arrivals));
        // If waiting gathered no batch, the sender may be waiting for an answer from another thread.
        if is_drained && self.has_lagged && arrivals <= 1 {
            pace.receives.set(0);
        } else if is_drained {
            pace.not_before.set(Some(Instant::now() + LAG));
        }
    }
}

/// Notes that this thread has posted a send, whose answer it may be waiting for.
#[inline]
pub fn sent() {
    if HAS_RECEIVED.load(Relaxed) {
        PACE.with(|pace| {
            pace.receives.set(0);
            pace.not_before.set(None);
        });
    }
}

impl Pace {
    #[cold]
    fn lag(&self, until: Instant) {
        self.not_before.set(None);
        wait::spin_until(until);
    }

    #[cold]
    fn yield_cpu(&self) {
        let start = Instant::now();
        rustix::thread::sched_yield();
        self.polls_before_yield.set(if start.elapsed() > SWITCH {
            POLLS_WHEN_CROWDED
        } else {
            (self.polls_before_yield.get() * 2).min(POLLS_ALONE)
        });
        self.empty_polls.set(0);
        self.receives.set(0);
    }
}
