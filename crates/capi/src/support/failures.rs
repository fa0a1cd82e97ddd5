//! Tells the user why a C function failed: through the checker, in the log, or in the Rust API's error.

use std::cell::Cell;

use super::per_process::PerProcess;
use softverbs_model::Error;
use softverbs_model::settings::LOG;

use softverbs_os::log::{self, Log};
use softverbs_os::program::is_linked_in;

thread_local! {
    /// The function that this thread saw fail last, and why.
    static LAST_FAILURE: Cell<Option<(&'static str, Error)>> = const { Cell::new(None) };
    /// Whether an observed call is in progress, which takes the cause for its `Return` event.
    static IS_DEFERRING: Cell<bool> = const { Cell::new(false) };
    /// Whether [`DEFERRED`] has a cause. This is tested first, since a thread's first use of that
    /// allocates.
    static HAS_DEFERRED: Cell<bool> = const { Cell::new(false) };
    static DEFERRED: Cell<Option<Error>> = const { Cell::new(None) };
}

/// This process's log, at the level that the environment gives.
pub fn logger() -> &'static Log {
    static LOGGER: PerProcess<Log> = PerProcess::new();
    LOGGER.get_or_init(|_| {
        let level = std::env::var(LOG).ok().and_then(|level| level.parse().ok());
        Log::new(level.unwrap_or_default())
    })
}

/// Reports why the C function `function` fails.
pub fn report(function: &'static str, error: &Error) {
    if is_linked_in() {
        remember_failure(function, error);
    }
    let is_expected = matches!(error, Error::Expected(_));
    if !IS_DEFERRING.get() {
        log(function, error);
    } else if !(is_expected && HAS_DEFERRED.get()) {
        HAS_DEFERRED.set(
            DEFERRED
                .try_with(|cause| cause.set(Some(error.clone())))
                .is_ok(),
        );
    }
}

/// Logs a failure, unless programs expect it, or the Rust API returns its cause.
pub fn log(function: &'static str, error: &Error) {
    if !matches!(error, Error::Expected(_)) && !is_linked_in() {
        logger().warn(
            log::kind((function, error.dedup_key())),
            format_args!("{function}: {error}"),
        );
    }
}

/// Sets whether causes are kept for [`take_deferred`] instead of being logged. Returns the old setting.
#[inline]
pub fn defer_reports(is_on: bool) -> bool {
    IS_DEFERRING.replace(is_on)
}

#[inline]
pub fn take_deferred() -> Option<Error> {
    let take = || DEFERRED.try_with(Cell::take).ok().flatten();
    HAS_DEFERRED.replace(false).then(take).flatten()
}

/// Keeps the cause of a failure for the caller, who would otherwise have only the errno.
fn remember_failure(function: &'static str, error: &Error) {
    let _ = LAST_FAILURE.try_with(|last| match error {
        // An inner call has already recorded the real cause.
        Error::Expected(_) => {}
        _ => last.set(Some((function, error.clone()))),
    });
}

/// Why `function` has just failed on this thread.
pub fn take_failure_reason(function: &str) -> Option<String> {
    let (failed, error) = LAST_FAILURE.try_with(Cell::take).ok()??;
    (failed == function).then(|| error.to_string())
}
