//! How a thread that polls shares the machine.
//!
//! One that finds nothing for long gives up the CPU, since what it waits for may need that CPU. One
//! that has caught up with a stream stays a little behind it: if it kept looking at the entry that the
//! sender writes next, each message would cost both of them a transfer of that line.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::os::wait;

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

thread_local! {
    static PACE: Pace = const {
        Pace { empty_polls: Cell::new(0), patience: Cell::new(PATIENT), receives: Cell::new(0), not_before: Cell::new(None) }
    };
}

struct Pace {
    /// In a row.
    empty_polls: Cell<u32>,
    patience: Cell<u32>,
    /// Since the last send, or the last lull.
    receives: Cell<u32>,
    not_before: Cell<Option<Instant>>,
}

/// What a poll found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Found {
    pub completions: usize,
    /// Those that it took from the shared ring.
    pub arrivals: u32,
    /// Whether it left that ring empty.
    pub is_drained: bool,
    /// Whether it made a system call to look at the wire.
    pub has_read_socket: bool,
}

/// Runs one poll at this thread's pace. `poll` is told whether a stream is coming in.
#[inline]
pub fn poll(poll: impl FnOnce(bool) -> Found) -> usize {
    PACE.with(|pace| {
        // Before the look, not after it: "empty" must not be a time slice old when it is returned.
        if pace.empty_polls.get() >= pace.patience.get() {
            pace.give_way();
        }
        let has_lagged = pace
            .not_before
            .get()
            .inspect(|time| {
                pace.not_before.set(None);
                wait::spin_until(*time);
            })
            .is_some();
        let mut is_stream = pace.receives.get() >= STREAM;
        let found = poll(is_stream);
        // If waiting gathered no batch, the sender may be waiting for an answer from another thread.
        if has_lagged && found.is_drained && found.arrivals <= 1 {
            pace.receives.set(0);
            is_stream = false;
        }
        if found.completions == 0 {
            let cost = if found.has_read_socket {
                SOCKET_READ
            } else {
                1
            };
            pace.empty_polls.set(pace.empty_polls.get() + cost);
            return 0;
        }
        pace.empty_polls.set(0);
        pace.receives
            .set(pace.receives.get().saturating_add(found.arrivals));
        if is_stream && found.is_drained {
            pace.not_before.set(Some(Instant::now() + LAG));
        }
        found.completions
    })
}

/// Notes that this thread has posted a send, whose answer it may be waiting for.
#[inline]
pub fn sent() {
    PACE.with(|pace| {
        pace.receives.set(0);
        pace.not_before.set(None);
    });
}

impl Pace {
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
