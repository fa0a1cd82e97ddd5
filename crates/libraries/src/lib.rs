//! The libraries that are embedded in the `softverbs` command. `build.rs` builds them.

#![forbid(unsafe_code)]

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))),*]
    };
}

/// The SONAME and contents of the shared object, then of the shims that need it, then of the hooks.
pub static LIBRARIES: [(&str, &[u8]); 5] = embed!(
    "libibverbs.so.1",
    "librdmacm.so.1",
    "libibverbs.so",
    "librdmacm.so",
    "libsoftverbs-hooks.so"
);

/// The same for the library that `--system` preloads, and then for its two shims.
pub static SYSTEM_LIBRARIES: [(&str, &[u8]); 3] = embed!(
    "libsoftverbs-system.so",
    "libsoftverbs-system-ibverbs.so",
    "libsoftverbs-system-rdmacm.so"
);

/// The version and a hash of the libraries, which tells one build from another.
pub const BUILD: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    "-",
    env!("SOFTVERBS_LIBRARIES_HASH")
);

/// Where the build left the files. Tests link their C programs against them.
pub const DIRECTORY: &str = env!("OUT_DIR");
