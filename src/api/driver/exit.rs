//! The wait at process exit for dropped connections that are still sending.
//!
//! No kernel finishes their sends. Without this wait, a program that sends a message and returns
//! from `main` would lose it.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::api::watch::{Deadline, Watch};

/// The longest that `exit` is delayed. A peer that has not taken everything by then gets an error.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static LINGERING: Watch<usize> = Watch::new(0);
/// The process that counts in `LINGERING`. A forked child has no monitor threads to wait for.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Delays the process's exit while it exists.
pub struct ExitDelay(());

impl ExitDelay {
    #[expect(unsafe_code)]
    pub fn new() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            PROCESS.store(std::process::id(), Relaxed);
            // SAFETY: the handler uses only statics, and does not call `exit` or unwind.
            unsafe { libc::atexit(wait_for_connections) };
        });
        *LINGERING.lock() += 1;
        Self(())
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        LINGERING.update(|count| *count -= 1);
    }
}

extern "C" fn wait_for_connections() {
    if PROCESS.load(Relaxed) == std::process::id() {
        let deadline = Deadline::after(EXIT_TIMEOUT);
        let _ = LINGERING.wait(deadline, |count| (*count == 0).then_some(()));
    }
}
