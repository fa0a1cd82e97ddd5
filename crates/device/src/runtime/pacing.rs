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
const PATIENT: u32 = 2048;
/// The same for a thread whose last offer was taken up.
const CROWDED: u32 = 64;
/// As how many empty polls one counts that reads the socket.
const SOCKET_READ: u32 = 32;
/// A yield that takes longer than this has let another thread run.
const SWITCH: Duration = Duration::from_micros(3);
/// So many receives without a send are a stream, not a conversation.
const STREAM: u32 = 32;
/// How long a thread lets a stream run on before it looks again.
const LAG: Duration = Duration::from_micros(3);

/// Whether any thread has received. Until then a sender need not look for its thread's pace.
static HAS_RECEIVED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static PACE: Pace = const {
        Pace { empty_polls: Cell::new(0), patience: Cell::new(PATIENT), receives: Cell::new(0), not_before: Cell::new(None), thread: CachedThreadId::new() }
    };
}

struct Pace {
    /// In a row.
    empty_polls: Cell<u32>,
    patience: Cell<u32>,
    /// Since the last send, or the last lull.
    receives: Cell<u32>,
    not_before: Cell<Option<Instant>>,
    /// It lies here since each thread-local of a shared object costs a call.
    thread: CachedThreadId,
}

/// One poll, at its thread's pace.
pub struct Turn<'a> {
    pace: &'a Pace,
    has_lagged: bool,
}

/// Runs one poll.
#[inline(always)]
pub fn poll<T>(poll: impl FnOnce(Turn<'_>) -> T) -> T {
    PACE.with(
        #[inline(always)]
        |pace| {
            // Before the look, not after it: "empty" must not be a time slice old when it is returned.
            if pace.empty_polls.get() >= pace.patience.get() {
                pace.give_way();
            }
            let has_lagged = pace
                .not_before
                .get()
                .inspect(|time| pace.lag(*time))
                .is_some();
            poll(Turn { pace, has_lagged })
        },
    )
}

impl Turn<'_> {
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
    fn give_way(&self) {
        let start = Instant::now();
        rustix::thread::sched_yield();
        self.patience.set(if start.elapsed() > SWITCH {
            CROWDED
        } else {
            (self.patience.get() * 2).min(PATIENT)
        });
        self.empty_polls.set(0);
        self.receives.set(0);
    }
}
