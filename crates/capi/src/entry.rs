//! Makes C functions out of Rust bodies that return a `Result`.
//!
//! ```ignore
//! exported!(
//!     fn ibv_alloc_pd(context: *mut ibv_context) -> OrNull<*mut ibv_pd> {
//!         Ok(allocate(context)?)
//!     }
//! );
//! ```
//!
//! The return type names the function's [`ReturnConvention`]. Every failure sets `errno`, and a panic is
//! the failure `EIO`. The unwinding of a cancelled thread would abort when it met the panic guard, so
//! a cancellation waits until the call has returned. A function that has a row in
//! `model/injection/calls.rs` can be made to fail before its body runs.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::process::Process;
use softverbs_abi::Zero;
use softverbs_model::Error;
use softverbs_os::inspect::uncancelled;

/// Defines functions that the shared object exports, under the versions in `exports.map`.
macro_rules! exported {
    ($($functions:tt)*) => {
        $crate::entry::c_functions!(pub, true, $($functions)*);
    };
}

/// Defines functions that programs reach only through a function table.
macro_rules! ops_functions {
    ($($functions:tt)*) => {
        $crate::entry::c_functions!(pub(crate), false, $($functions)*);
    };
}

macro_rules! c_functions {
    ($visibility:vis, $is_exported:literal, $(
        $(#[$meta:meta])*
        fn $name:ident($($arg:ident: $ty:ty),* $(,)?) -> $convention:ty $body:block
    )*) => {$(
        $(#[$meta])*
        $visibility unsafe extern "C" fn $name(
            $($arg: $ty),*
        ) -> <$convention as $crate::entry::ReturnConvention>::C {
            const IS_SLOW: bool = $is_exported || softverbs_model::injection::FaultableCall::outside_data_path(stringify!($name)).is_some();
            $crate::entry::enter::<$convention, IS_SLOW>(stringify!($name), move || {
                $crate::faults::intercept!($name($($arg),*))?;
                $body
            })
        }
    )*};
}

pub(crate) use {c_functions, exported, ops_functions};

/// How a C function tells success from failure.
pub trait ReturnConvention {
    /// What the body gives on success.
    type Value;
    /// What the C function returns.
    type C;

    fn success(value: Self::Value) -> Self::C;
    fn failure(errno: c_int) -> Self::C;
}

/// Fails with the errno itself. Like the next two, it succeeds with 0, or with the body's `T`.
pub struct OrErrno<T = ()>(PhantomData<T>);
/// Fails with the errno, negated.
pub struct OrNegative<T = ()>(PhantomData<T>);
/// Fails with -1.
pub struct OrMinusOne<T = ()>(PhantomData<T>);
/// Has no way to fail, so gives zero.
pub struct OrZero<T>(PhantomData<T>);
/// Fails with a null `P`.
pub type OrNull<P> = OrZero<P>;
/// Returns nothing.
pub type Void = OrZero<()>;

macro_rules! integer_conventions {
    ($($name:ident: $errno:pat => $failure:expr;)*) => {$(
        integer_conventions!($name<()> as c_int, () => 0, $errno => $failure);
        integer_conventions!($name<c_int> as c_int, value => value, $errno => $failure);
        integer_conventions!($name<isize> as isize, value => value, $errno => $failure as isize);
    )*};
    ($name:ident<$value:ty> as $c:ty, $ok:pat => $success:expr, $errno:pat => $failure:expr) => {
        impl ReturnConvention for $name<$value> {
            type Value = $value;
            type C = $c;

            #[inline(always)]
            fn success($ok: $value) -> $c {
                $success
            }

            fn failure($errno: c_int) -> $c {
                $failure
            }
        }
    };
}

integer_conventions! {
    OrErrno: errno => errno;
    OrNegative: errno => -errno;
    OrMinusOne: _ => -1;
}

impl<T: Zero> ReturnConvention for OrZero<T> {
    type Value = T;
    type C = T;

    #[inline(always)]
    fn success(value: T) -> T {
        value
    }

    fn failure(_: c_int) -> T {
        T::ZERO
    }
}

/// Runs the body of the C function `name`.
pub fn call<R: ReturnConvention>(
    name: &'static str,
    body: impl FnOnce() -> Result<R::Value, Error>,
) -> R::C {
    enter::<R, true>(name, body)
}

/// As [`call`]. On the data path success costs nothing beyond the body, which must itself keep clear
/// of libc's cancellation points.
#[inline(always)]
pub fn enter<R: ReturnConvention, const IS_SLOW: bool>(
    name: &'static str,
    body: impl FnOnce() -> Result<R::Value, Error>,
) -> R::C {
    match IS_SLOW {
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

/// Every error passes here on its way out, and becomes an errno.
#[cold]
#[inline(never)]
fn failed(function: &'static str, error: Error) -> c_int {
    Process::current().report(function, &error);
    error.errno()
}

// Cancellation points in which a call may sleep. `libc` declares them as unable to unwind.
unsafe extern "C-unwind" {
    pub fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    pub fn sem_wait(semaphore: *mut libc::sem_t) -> c_int;
}

/// Sets the calling thread's `errno`.
#[cold]
pub fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's own, and lives as long as the thread.
    unsafe { *libc::__errno_location() = errno };
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Succeeds if `input` is positive, fails if it is 0, and panics otherwise.
    fn work(input: c_int) -> Result<c_int, Error> {
        assert!(input >= 0);
        if input == 0 {
            Err(Error::Invalid("zero"))
        } else {
            Ok(input)
        }
    }

    ops_functions!(
        fn or_errno(input: c_int) -> OrErrno {
            work(input).map(drop)
        }

        fn or_negative(input: c_int) -> OrNegative<c_int> {
            work(input)
        }

        fn or_minus_one(input: c_int) -> OrMinusOne {
            work(input).map(drop)
        }

        fn or_null(input: c_int) -> OrNull<*const u8> {
            work(input).map(|_| "x".as_ptr())
        }
    );

    /// What `function` returns, with `errno` after it, for a success, a failure and a panic.
    fn outcomes<T>(function: unsafe extern "C" fn(c_int) -> T) -> [(T, c_int); 3] {
        [7, 0, -1].map(|input| {
            set_errno(0);
            // SAFETY: the functions above accept any integer.
            let result = unsafe { function(input) };
            (
                result,
                std::io::Error::last_os_error().raw_os_error().unwrap(),
            )
        })
    }

    #[test]
    fn each_convention_tells_success_from_failure_and_panic() {
        use libc::{EINVAL, EIO};
        assert_eq!(outcomes(or_errno), [(0, 0), (EINVAL, EINVAL), (EIO, EIO)]);
        assert_eq!(
            outcomes(or_negative),
            [(7, 0), (-EINVAL, EINVAL), (-EIO, EIO)]
        );
        assert_eq!(outcomes(or_minus_one), [(0, 0), (-1, EINVAL), (-1, EIO)]);
        let nulls = outcomes(or_null).map(|(pointer, errno)| (pointer.is_null(), errno));
        assert_eq!(nulls, [(false, 0), (true, EINVAL), (true, EIO)]);
    }
}
