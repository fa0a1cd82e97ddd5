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
//! The return type names the function's `ReturnConvention`. Every failure sets `errno`, and a panic is
//! the failure `EIO`. The unwinding of a cancelled thread would abort when it met the panic guard, so
//! a cancellation waits until the call has returned. A function that has a row in
//! `model/injection/calls.rs` can be made to fail before its body runs.

/// Defines functions that have a symbol in the shared object.
macro_rules! exported {
    ($($functions:tt)*) => {
        $crate::soft::entry::c_functions!(
            pub, true, $crate::soft::faults::context_of, $($functions)*
        );
    };
}

/// Defines functions that programs reach only through a function table, such as `ibv_context_ops`.
macro_rules! ops_functions {
    ($($functions:tt)*) => {
        $crate::soft::entry::c_functions!(
            pub(crate), false, $crate::soft::faults::context_of, $($functions)*
        );
    };
}

/// `$context_of` finds the context of an argument, and so the device whose faults apply to the call.
macro_rules! c_functions {
    ($visibility:vis, $is_exported:literal, $context_of:path, $(
        $(#[$meta:meta])*
        fn $name:ident($($arg:ident: $ty:ty),* $(,)?) -> $convention:ty $body:block
    )*) => {$(
        $(#[$meta])*
        $visibility unsafe extern "C" fn $name(
            $($arg: $ty),*
        ) -> <$convention as $crate::support::convention::ReturnConvention>::C {
            const IS_CONTROL_PATH: bool = $is_exported
                || softverbs_model::injection::FaultableCall::outside_data_path(stringify!($name)).is_some();
            $crate::support::guard::enter::<$convention, IS_CONTROL_PATH>(stringify!($name), move || {
                $crate::soft::faults::intercept!($context_of, $name($($arg),*))?;
                $body
            })
        }
    )*};
}

pub(crate) use {c_functions, exported, ops_functions};

#[cfg(test)]
mod tests {
    use std::ffi::c_int;

    use crate::support::convention::{OrErrno, OrMinusOne, OrNegative, OrNull};
    use crate::support::guard::set_errno;
    use softverbs_model::Error;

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
