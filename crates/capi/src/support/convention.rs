//! The ways in which the functions of libibverbs and librdmacm report a failure.

use std::ffi::c_int;
use std::marker::PhantomData;

use softverbs_abi::Zero;
use softverbs_model::{Error, Result};

/// How a C function tells success from failure.
pub trait ReturnConvention {
    /// What the body gives on success.
    type Value;
    /// What the C function returns.
    type C;

    fn success(value: Self::Value) -> Self::C;
    fn failure(errno: c_int) -> Self::C;
}

/// Returns the errno on failure. On success this and the next two return 0, or the body's `T`.
pub struct OrErrno<T = ()>(PhantomData<T>);
/// Fails with the errno, negated.
pub struct OrNegative<T = ()>(PhantomData<T>);
/// Fails with -1.
pub struct OrMinusOne<T = ()>(PhantomData<T>);
/// For a function that cannot report a failure. It returns zero then.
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

/// Returns `ENOENT` for an empty queue. That is not a failure, and leaves `errno` alone.
pub struct OrEnoent;

impl ReturnConvention for OrEnoent {
    type Value = bool;
    type C = c_int;

    fn success(found: bool) -> Self::C {
        if found { 0 } else { libc::ENOENT }
    }

    fn failure(errno: Self::C) -> Self::C {
        errno
    }
}

/// The convention of `ibv_rereg_mr`, which returns `CODE` on failure. The old region is then still valid.
pub struct OrReregError<const CODE: c_int>;

impl<const CODE: c_int> ReturnConvention for OrReregError<CODE> {
    type Value = c_int;
    type C = c_int;

    fn success(code: c_int) -> c_int {
        code
    }

    fn failure(_: c_int) -> c_int {
        CODE
    }
}

/// The outcome of a verb that returns an errno. The verb has logged the cause.
pub fn check_errno(errno: c_int) -> Result<()> {
    if errno == 0 {
        Ok(())
    } else {
        Err(Error::Expected(errno))
    }
}

/// The outcome of a verb that has just returned `object`, or null.
pub fn check_pointer<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        let errno = std::io::Error::last_os_error().raw_os_error();
        return Err(Error::Expected(errno.unwrap_or(libc::EIO)));
    }
    Ok(object)
}
