//! The macros that make wrappers and tables from lists of C functions.
//!
//! An entry of a list gives the [`CallKind`](softverbs_observe::events::CallKind), the signature with its
//! return convention, and the functions that emit events for the call:
//!
//! ```ignore
//! Control fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno, before destroying(pd), after destroyed(pd);
//! ```
//!
//! Each gets the call's [`Scope`](super::scope::Scope) as its first argument. `after` runs only if the call
//! has succeeded, and gets the result next. `around` gets the back end's function next, and invokes it.
//! `unless` runs first, and returns whether it has made another call in the place of this one.

/// The C type that a return convention stands for.
macro_rules! c_type {
    ($convention:ty) => {
        <$convention as $crate::support::convention::ReturnConvention>::C
    };
}

/// The body of a wrapper, which observes a call of `$function`.
macro_rules! observed_call {
    ($library:ident $kind:ident $name:ident($($arg:ident),*) -> $convention:ty, $function:ident, $($hooks:tt)*) => {{
        use softverbs_observe::events::CallKind;
        use $crate::intercept::scope::{Library, Scope};
        let arguments = &[$(softverbs_observe::events::Argument {
            name: stringify!($arg),
            value: $crate::intercept::values::CValue::value($arg),
        }),*];
        // SAFETY: the arguments are the program's, and both the hooks and the back end's function need
        // of them only what the function's man page does.
        Scope::run(Library::$library, stringify!($name), CallKind::$kind, arguments, move |scope| unsafe {
            observed_call!(@invoke scope, $convention, $function($($arg),*), $($hooks)*)
        })
    }};
    (@invoke $scope:ident, $convention:ty, $function:ident($($arg:ident),*),
        around $around:ident($($extra:expr),*)
    ) => {
        $around($scope, $function, $($extra),*)
    };
    (@invoke $scope:ident, $convention:ty, $function:ident($($arg:ident),*),
        unless $replaces:ident($($input:expr),*)
    ) => {{
        let is_replaced = $replaces($scope, $($input),*);
        let _ = $scope.invoke::<$convention>(move || if !is_replaced { $function($($arg),*) });
    }};
    (@invoke $scope:ident, $convention:ty, $function:ident($($arg:ident),*),
        $(before $before:ident($($input:expr),*))? $(after $after:ident($($output:expr),*))?
    ) => {{
        $($before($scope, $($input),*);)?
        let outcome = $scope.invoke::<$convention>(move || $function($($arg),*));
        $(if let Ok(result) = outcome {
            $after($scope, result, $($output),*);
        })?
        outcome.unwrap_or_else(|failure| failure)
    }};
}

/// Defines the table `$table` of a library's exported functions, and the table of their wrappers.
macro_rules! exported_wrappers {
    ($table:ident $accessor:ident; $(
        $(#[$first:ident])? $kind:ident $abi:literal fn $name:ident($($arg:ident: $type:ty),*) -> $convention:ty
        $(, $hook:ident $helper:ident($($input:expr),*))*;
    )*) => {
        /// The exported functions of the library that are observed.
        pub struct $table {
            $(pub $name: unsafe extern $abi fn($($type),*) -> c_type!($convention),)*
        }

        impl $table {
            /// The wrappers, which emit events and call the back end's table.
            pub const OBSERVED: Self = Self { $($name,)* };

            /// The functions that `dlsym` finds in `library`. One that it lacks fails with `EOPNOTSUPP`.
            ///
            /// # Safety
            /// `library` is a handle for `dlsym` of a library that is never unloaded, or is `None`. Its
            /// functions of these names are those of rdma-core's headers.
            pub unsafe fn load(library: Option<*mut c_void>) -> Self {
                Self {$($name: {
                    unsafe extern $abi fn missing($(_: $type),*) -> c_type!($convention) {
                        $crate::support::guard::set_errno(libc::EOPNOTSUPP);
                        <$convention>::failure(libc::EOPNOTSUPP)
                    }
                    type Function = unsafe extern $abi fn($($type),*) -> c_type!($convention);
                    let name = concat!(stringify!($name), "\0").as_ptr().cast();
                    // SAFETY: the name ends with a NUL, and the caller guarantees the handle and the type.
                    let found = library.and_then(|library| unsafe {
                        std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(library, name))
                    });
                    found.unwrap_or(missing)
                },)*}
            }
        }

        $(unsafe extern $abi fn $name($($arg: $type),*) -> c_type!($convention) {
            let function = $crate::intercept::backend::backend().$accessor().$name;
            observed_call!($table $kind $name($($arg),*) -> $convention, function, $($hook $helper($($input),*))*)
        })*
    };
}

/// The table of the functions of those names that are in scope.
macro_rules! table_of {
    ($table:ident; $(
        $(#[$first:ident])? $kind:ident $abi:literal fn $name:ident($($arg:ident: $type:ty),*) -> $convention:ty
        $(, $hook:ident $helper:ident($($input:expr),*))*;
    )*) => {
        $table { $($name,)* }
    };
}
pub(crate) use table_of;

/// Defines the functions that programs call. Each goes through the table that `$table()` returns.
///
/// A function that is marked `#[first]` takes no object, so a program can call it before any other. It
/// calls `$start()` before that, and fails if that does.
macro_rules! entry_points {
    ($table:ident $start:ident; $(
        $(#[$first:ident])? $kind:ident $abi:literal fn $name:ident($($arg:ident: $type:ty),*) -> $convention:ty
        $(, $hook:ident $helper:ident($($input:expr),*))*;
    )*) => {$(
        pub unsafe extern $abi fn $name(
            $($arg: $type),*
        ) -> <$convention as $crate::support::convention::ReturnConvention>::C {
            $(
                use $crate::support::convention::{OrErrno, ReturnConvention};
                let $first = $crate::support::guard::call::<OrErrno>(stringify!($name), $start);
                if $first != 0 {
                    return <$convention>::failure($first);
                }
            )?
            // SAFETY: the arguments are the program's, for the function of this name.
            unsafe { ($table().$name)($($arg),*) }
        }
    )*};
}
pub(crate) use entry_points;

/// Defines wrappers for the function slots of the C structure `$structure`, and the type `$originals`
/// that keeps what the slots held. `of` is an expression that finds the `$originals` for a call.
macro_rules! slot_wrappers {
    ($(#[$meta:meta])* struct $originals:ident for $structure:ty; $(
        $kind:ident fn $name:ident($($arg:ident: $type:ty),*) -> $convention:ty,
        in $($slot:ident).+ of $find:expr $(, $hook:ident $helper:ident($($input:expr),*))*;
    )*) => {
        $(#[$meta])*
        #[derive(Default)]
        pub struct $originals {
            $(pub $name: $crate::intercept::slots::Original<
                unsafe extern "C" fn($($type),*) -> c_type!($convention)
            >,)*
        }

        impl $originals {
            /// Wraps the slots that are filled, and that lie at these `offsets`.
            ///
            /// # Safety
            /// That part of the structure can be read and written. The rest need not exist.
            unsafe fn wrap(&self, structure: *mut $structure, offsets: std::ops::Range<usize>) {$(
                let offset = std::mem::offset_of!($structure, $($slot).+);
                if offsets.contains(&offset) {
                    let slot = structure.wrapping_byte_add(offset).cast();
                    // Proves that the slot has the wrapper's type.
                    let _ = |it: &$structure| [it.$($slot).+, self.$name.get()];
                    // SAFETY: the slot lies in the part that the caller guarantees.
                    unsafe { self.$name.wrap(slot, $name) };
                }
            )*}
        }

        $(unsafe extern "C" fn $name($($arg: $type),*) -> c_type!($convention) {
            #[allow(unused_unsafe, reason = "some objects are found by their address alone")]
            // SAFETY: the inline caller has followed the object's pointer to find this slot.
            let originals: Option<&$originals> = unsafe { $find };
            let Some(function) = originals.and_then(|originals| originals.$name.get()) else {
                let error = softverbs_model::Error::Null("the object");
                return $crate::support::guard::call::<$convention>(stringify!($name), || Err(error));
            };
            observed_call!(Verbs $kind $name($($arg),*) -> $convention, function, $($hook $helper($($input),*))*)
        })*
    };
}
