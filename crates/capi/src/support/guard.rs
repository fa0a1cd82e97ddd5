//! The guard around the body of every C function: it stops panics, holds off thread cancellation, and
//! turns an error into `errno`.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::convention::ReturnConvention;
use super::failures;
use softverbs_model::Error;
use softverbs_os::inspect::uncancelled;

/// Runs the body of the C function `name`.
pub fn call<R: ReturnConvention>(
    name: &'static str,
    body: impl FnOnce() -> Result<R::Value, Error>,
) -> R::C {
    enter::<R, true>(name, body)
}

/// Like [`call`], but for the data path, where success must cost nothing beyond the body. The body must not
/// call any of libc's cancellation points.
#[inline(always)]
pub fn enter<R: ReturnConvention, const IS_CONTROL_PATH: bool>(
    name: &'static str,
    body: impl FnOnce() -> Result<R::Value, Error>,
) -> R::C {
    match IS_CONTROL_PATH {
        true => uncancelled(|| guard::<R>(name, body)),
        false => guard::<R>(name, body),
    }
}

#[inline(always)]
fn guard<R: ReturnConvention>(
    name: &'static str,
    body: impl FnOnce() -> Result<R::Value, Error>,
) -> R::C {
    let guarded = AssertUnwindSafe(|| body().map_err(|error| failed(name, error)));
    match catch_unwind(guarded).unwrap_or(Err(libc::EIO)) {
        Ok(value) => R::success(value),
        Err(errno) => {
            set_errno(errno);
            R::failure(errno)
        }
    }
}

/// Reports an error, and turns it into an errno.
#[cold]
#[inline(never)]
fn failed(function: &'static str, error: Error) -> c_int {
    failures::report(function, &error);
    error.errno()
}

// Cancellation points in which a call may sleep. `libc` declares them as unable to unwind.
unsafe extern "C-unwind" {
    pub fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    pub fn sem_wait(semaphore: *mut libc::sem_t) -> c_int;
}

/// The calling thread's `errno`.
#[inline]
pub fn errno() -> c_int {
    // SAFETY: the location is this thread's own, and lives as long as the thread.
    unsafe { *libc::__errno_location() }
}

/// Sets the calling thread's `errno`.
#[inline]
pub fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's own, and lives as long as the thread.
    unsafe { *libc::__errno_location() = errno };
}

/// Runs `body`, and restores the `errno` that the program had before.
pub fn preserving_errno<T>(body: impl FnOnce() -> T) -> T {
    let before = errno();
    let result = body();
    set_errno(before);
    result
}
