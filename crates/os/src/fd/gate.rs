//! Keeps the library's opening of descriptors apart from the program's closing of them.
//!
//! Without it, a hook could find that a number is not ours, and close it just after one of our threads
//! has been given that number. Any number of threads of one side can be inside at a time.

use std::cell::Cell;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use crate::thread::without_signals;
use crate::wait::Backoff;

/// After this long, a thread goes in although the other side has not left. That side may have left by
/// `longjmp`, or may be waiting for a lock that the thread held when a signal interrupted it.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The number of threads inside, with the sign of their side.
static INSIDE: AtomicI32 = AtomicI32::new(0);

thread_local! {
    /// How often this thread has entered and not left. A signal handler must not wait for its own thread.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

#[derive(Clone, Copy)]
pub enum Side {
    Library = 1,
    Program = -1,
}

/// Runs `body` on the library's side. Signals are blocked meanwhile, because a handler on this thread
/// could close a descriptor without waiting.
pub fn exclude_hooks<T>(body: impl FnOnce() -> T) -> T {
    without_signals(|| {
        enter(Side::Library);
        let result = body();
        leave(Side::Library);
        result
    })
}

pub fn enter(side: Side) {
    let step = side as i32;
    let join = |inside: i32| (inside.signum() != -step).then_some(inside + step);
    if DEPTH.replace(DEPTH.get() + 1) > 0 || INSIDE.fetch_update(AcqRel, Acquire, join).is_ok() {
        return;
    }
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    while INSIDE.fetch_update(AcqRel, Acquire, join).is_err() {
        if start.elapsed() > TIMEOUT {
            return INSIDE.store(step, Release);
        }
        // A loop of `close` leaves only short gaps, so the pauses stay short.
        if backoff.has_grown() {
            backoff = Backoff::default();
        }
        backoff.sleep();
    }
}

pub fn leave(side: Side) {
    let step = side as i32;
    if DEPTH.get() == 1 {
        let depart = |inside: i32| (inside.signum() == step).then_some(inside - step);
        let _ = INSIDE.fetch_update(AcqRel, Acquire, depart);
    }
    DEPTH.set(DEPTH.get() - 1);
}

/// For a forked child, which has none of the threads that were inside.
pub fn reset() {
    INSIDE.store(0, Release);
}
