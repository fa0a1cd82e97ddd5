//! Tells the user why a C function failed: through the checker, in the log, or in the Rust API's error.

use std::cell::Cell;

use super::per_process::PerProcess;
use softverbs_model::Error;
use softverbs_model::settings::LOG;
use softverbs_model::trace::TraceEvent;
use softverbs_os::log::{self, Log};
use softverbs_os::trace;

thread_local! {
    /// The function that this thread saw fail last, and why.
    static LAST_FAILURE: Cell<Option<(&'static str, Error)>> = const { Cell::new(None) };
}

/// This process's log, at the level that the environment gives.
pub fn logger() -> &'static Log {
    static LOGGER: PerProcess<Log> = PerProcess::new();
    LOGGER.get_or_init(|_| {
        let level = std::env::var(LOG).ok().and_then(|level| level.parse().ok());
        Log::new(level.unwrap_or_default())
    })
}

/// Logs why the C function `function` fails. A Rust program gets that in its error instead.
pub fn report(function: &'static str, error: &Error) {
    let is_linked_in = softverbs_os::program::is_linked_in();
    if is_linked_in {
        remember_failure(function, error);
    }
    if !matches!(error, Error::Expected(_))
        && !trace::emit(|| TraceEvent::CallFailed { function, error })
        && !is_linked_in
    {
        logger().warn(
            log::kind((function, error.dedup_key())),
            format_args!("{function}: {error}"),
        );
    }
}

/// Keeps the cause of a failure for the caller, who would otherwise have only the errno.
fn remember_failure(function: &'static str, error: &Error) {
    let _ = LAST_FAILURE.try_with(|last| match error {
        // A function that was called on the way has said more.
        Error::Expected(_) => {}
        _ => last.set(Some((function, error.clone()))),
    });
}

/// Why `function` has just failed on this thread.
pub fn take_failure_reason(function: &str) -> Option<String> {
    let (failed, error) = LAST_FAILURE.try_with(Cell::take).ok()??;
    (failed == function).then(|| error.to_string())
}
