//! An RDMA verbs stack in software.
//!
//! The `softverbs` command runs unmodified `libibverbs` programs on it. Each module is a layer,
//! and uses only the layers listed before it.

mod model;

mod roce;

mod os;

mod device;

mod check;

mod abi;

mod capi;

#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as cli_main;
