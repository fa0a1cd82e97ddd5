//! Last words, when the program calls `exit`.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::wait::Backoff;
use super::{Fd, ForkGeneration, lock};

/// How often a farewell is tried while another thread is in its way.
const TRIES: usize = 10;

/// How long another thread is given to finish work that a peer depends on.
const PATIENCE: Duration = Duration::from_millis(200);

static PENDING: Mutex<Vec<(ForkGeneration, Weak<dyn ExitHandler>)>> = Mutex::new(Vec::new());

/// This runs after the program's own exit handlers, which may still use their connections.
#[used]
#[unsafe(link_section = ".fini_array")]
static HOOK: extern "C" fn() = say_all;

pub trait ExitHandler: Send + Sync {
    /// Says whether it could be done. It must not wait for another thread.
    fn try_run(&self) -> bool;

    /// Whether another thread is in the middle of work that a peer depends on. This may be asked in a
    /// signal handler, or in the child of a `vfork`.
    fn is_busy(&self) -> bool {
        false
    }
}

/// Has `farewell` said before this process exits, if it still exists then. The latest goes
/// first.
pub fn register(farewell: Weak<dyn ExitHandler>) {
    // Forks wait for this, so that no child finds the lock taken.
    Fd::open_many(|_| {
        let mut pending = lock(&PENDING);
        pending.retain(|(_, other)| other.strong_count() > 0);
        pending.push((ForkGeneration::current(), farewell));
    });
}

fn for_each(act: impl Fn(Arc<dyn ExitHandler>)) {
    // In a forked child the lock may be held for ever.
    if let Ok(pending) = PENDING.try_lock() {
        let ours = (pending.iter().rev()).filter(|(generation, _)| generation.is_current());
        ours.filter_map(|(_, it)| it.upgrade()).for_each(act);
    }
}

/// Lets other threads finish what they have begun. That is all that can be done before `_exit`.
pub extern "C" fn wait_until_idle() {
    let start = Instant::now();
    for_each(|farewell| {
        let mut backoff = Backoff::default();
        while farewell.is_busy() && start.elapsed() < PATIENCE {
            backoff.sleep();
        }
    });
}

extern "C" fn say_all() {
    wait_until_idle();
    for_each(|farewell| {
        let mut backoff = Backoff::default();
        (0..TRIES)
            .take_while(|_| !farewell.try_run())
            .for_each(|_| backoff.sleep());
    });
}
