//! The root of `libsoftverbs-system.so`, which passes the calls that it observes to the system's libraries.

#[macro_use]
mod runtime;

macro_rules! export_observed {
    (; $(
        $(#[$first:ident])? $kind:ident $abi:literal fn $name:ident $parameters:tt -> $convention:ty
        $(, $hook:ident $helper:ident $inputs:tt)*;
    )*) => { export_from!(system: $($name)*); };
}

softverbs_capi::with_verbs!(export_observed!());
softverbs_capi::with_cm!(export_observed!());

/// Tells our own `libibverbs.so.1`, if that is the library below, that this one observes the program.
#[unsafe(no_mangle)]
extern "C" fn softverbs_system_layer() {}
