//! Work that peers depend on, such as acknowledgements and disconnections, when the program exits.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::fd::without_fork;
use super::wait::Backoff;
use super::{ForkGeneration, lock};

/// How often a handler is tried while another thread holds a lock that it needs.
const TRIES: usize = 10;

/// How long other threads are given, in all, to finish work that a peer depends on.
const BUSY_TIMEOUT: Duration = Duration::from_millis(200);

static HANDLERS: Mutex<Vec<(ForkGeneration, Weak<dyn ExitHandler>)>> = Mutex::new(Vec::new());

/// This runs after the program's own exit handlers, which may still use their connections.
#[used]
#[unsafe(link_section = ".fini_array")]
static HOOK: extern "C" fn() = run_handlers;

pub trait ExitHandler: Send + Sync {
    /// Does the work if it can without waiting for another thread, and returns whether it has.
    fn try_run(&self) -> bool;

    /// Whether another thread is in the middle of work that a peer depends on. This may be asked in a
    /// signal handler, or in the child of a `vfork`.
    fn is_busy(&self) -> bool {
        false
    }

    /// Called in `exit` and in `_exit`, and so perhaps in a signal handler or in the child of a `vfork`.
    fn note_exit(&self) {}
}

/// Runs `handler` when this process exits, if it still exists then. The latest handler runs first.
pub fn register(handler: Weak<dyn ExitHandler>) {
    // Forks wait for this, so that no child finds the lock taken.
    without_fork(|| {
        let mut handlers = lock(&HANDLERS);
        handlers.retain(|(_, other)| other.strong_count() > 0);
        handlers.push((ForkGeneration::current(), handler));
    });
}

fn for_each(act: impl Fn(Arc<dyn ExitHandler>)) {
    // The program may exit in a signal handler that has interrupted the lock's holder.
    if let Ok(handlers) = HANDLERS.try_lock() {
        let ours = (handlers.iter().rev()).filter(|(generation, _)| generation.is_current());
        ours.filter_map(|(_, it)| it.upgrade()).for_each(act);
    }
}

/// Lets other threads finish what they have begun. That is all that can be done before `_exit`.
pub extern "C" fn wait_until_idle() {
    let start = Instant::now();
    for_each(|handler| {
        handler.note_exit();
        let mut backoff = Backoff::default();
        while handler.is_busy() && start.elapsed() < BUSY_TIMEOUT {
            backoff.sleep();
        }
    });
}

extern "C" fn run_handlers() {
    let start = Instant::now();
    wait_until_idle();
    let has_timed_out = start.elapsed() >= BUSY_TIMEOUT;
    for_each(|handler| {
        let mut backoff = Backoff::default();
        for _ in 0..TRIES {
            // A thread that has stayed busy for the whole timeout is not waited for again.
            if handler.try_run() || has_timed_out && handler.is_busy() {
                break;
            }
            backoff.sleep();
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    /// A handler whose lock never comes free.
    struct Blocked {
        is_busy: bool,
        tries: AtomicUsize,
    }

    impl ExitHandler for Blocked {
        fn try_run(&self) -> bool {
            self.tries.fetch_add(1, Relaxed);
            false
        }

        fn is_busy(&self) -> bool {
            self.is_busy
        }
    }

    #[test]
    fn a_thread_that_stays_busy_is_waited_for_only_once() {
        let handlers = [true, false].map(|is_busy| {
            let tries = AtomicUsize::new(0);
            let handler = Arc::new(Blocked { is_busy, tries });
            register(Arc::downgrade(&handler) as _);
            handler
        });
        run_handlers();
        assert_eq!(handlers.map(|it| it.tries.load(Relaxed)), [1, TRIES]);
    }
}
