//! Last words, when the program calls `exit`.

use std::sync::{Mutex, Weak};

use super::wait::Backoff;
use super::{Fd, Generation, lock};

/// How often a farewell is tried while another thread is in its way.
const TRIES: usize = 10;

static PENDING: Mutex<Vec<(Generation, Weak<dyn Farewell>)>> = Mutex::new(Vec::new());

/// This runs after the program's own exit handlers, which may still use their connections.
#[used]
#[unsafe(link_section = ".fini_array")]
static HOOK: extern "C" fn() = say_all;

pub trait Farewell: Send + Sync {
    /// Says whether it could be done. It must not wait for another thread.
    fn say(&self) -> bool;
}

/// Has `farewell` said before this process exits, if it still exists then. The latest goes
/// first.
pub fn before(farewell: Weak<dyn Farewell>) {
    // Forks wait for this, so that no child finds the lock taken.
    Fd::open_many(|_| {
        let mut pending = lock(&PENDING);
        pending.retain(|(_, other)| other.strong_count() > 0);
        pending.push((Generation::current(), farewell));
    });
}

extern "C" fn say_all() {
    // In a forked child the lock may be held for ever.
    let Ok(pending) = PENDING.try_lock() else {
        return;
    };
    let ours = pending
        .iter()
        .rev()
        .filter(|(generation, _)| generation.is_current());
    for farewell in ours.filter_map(|(_, farewell)| farewell.upgrade()) {
        let mut backoff = Backoff::default();
        (0..TRIES)
            .take_while(|_| !farewell.say())
            .for_each(|_| backoff.sleep());
    }
}
