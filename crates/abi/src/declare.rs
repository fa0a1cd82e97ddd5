//! Macros that declare a C type once, and derive from that its layout, its zero value and its entry in the
//! test against the headers.

use std::ptr;

/// A type with an all-zero value that constants can use.
pub trait Zero: Copy {
    const ZERO: Self;
}

macro_rules! zero_is {
    ($($ty:ty = $zero:expr),*) => {$(
        impl Zero for $ty {
            const ZERO: Self = $zero;
        }
    )*};
}

zero_is!(
    u8 = 0,
    u16 = 0,
    u32 = 0,
    u64 = 0,
    usize = 0,
    i8 = 0,
    i32 = 0,
    () = ()
);
zero_is!(libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER);
zero_is!(libc::pthread_cond_t = libc::PTHREAD_COND_INITIALIZER);
zero_is!(
    libc::timespec = Self {
        tv_sec: 0,
        tv_nsec: 0
    }
);

impl<T> Zero for *const T {
    const ZERO: Self = ptr::null();
}

impl<T> Zero for *mut T {
    const ZERO: Self = ptr::null_mut();
}

impl<T: Copy> Zero for Option<T> {
    const ZERO: Self = None;
}

impl<T: Zero, const N: usize> Zero for [T; N] {
    const ZERO: Self = [T::ZERO; N];
}

/// The type of a function slot: `slot!(fn(qp: *mut ibv_qp) -> c_int)`.
macro_rules! slot {
    (fn($($arg:ident: $ty:ty),* $(,)?) $(-> $ret:ty)?) => {
        Option<unsafe extern "C" fn($($arg: $ty),*) $(-> $ret)?>
    };
}

/// Declares a file's structs and unions. One that has no name in C says where it is found:
/// `struct ibv_send_wr_rdma in "ibv_send_wr.wr.rdma" { .. }`.
macro_rules! c_types {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(in $place:literal)? {
            $($(#[$field_meta:meta])* $field:ident: $ty:ty),* $(,)?
        }
    )*) => {
        $(
            c_types!(@$kind $(#[$meta])* $name { $($(#[$field_meta])* $field: $ty),* });

            impl Default for $name {
                fn default() -> Self {
                    Self::ZERO
                }
            }
        )*

        #[cfg(all(test, feature = "system-tests"))]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$(super::tests::Layout {
            place: [$($place,)? stringify!($name)][0],
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            members: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$ty>())
            ),*],
        }),*];
    };
    (@struct $(#[$meta:meta])* $name:ident { $($(#[$m:meta])* $field:ident: $ty:ty),* }) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$m])* pub $field: $ty),*
        }

        impl Zero for $name {
            const ZERO: Self = Self { $($field: Zero::ZERO),* };
        }
    };
    (@union $(#[$meta:meta])* $name:ident { $($(#[$m:meta])* $field:ident: $ty:ty),* }) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        $(#[$meta])*
        pub union $name {
            $($(#[$m])* pub $field: $ty,)*
            bytes: [u8; super::declare::largest(&[$(size_of::<$ty>()),*])],
        }

        impl Zero for $name {
            const ZERO: Self = Self { bytes: Zero::ZERO };
        }
    };
}

/// Declares a file's constants, in groups of one type.
macro_rules! c_constants {
    ($($ty:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $ty = $value;)*)*

        #[cfg(all(test, feature = "system-tests"))]
        pub(super) const CONSTANTS: &[(&str, i128)] =
            &[$($((stringify!($name), $name as i128),)*)*];
    };
}

pub(super) const fn largest(sizes: &[usize]) -> usize {
    match *sizes {
        [] => 0,
        [first, ref rest @ ..] => {
            let rest = largest(rest);
            if first > rest { first } else { rest }
        }
    }
}
