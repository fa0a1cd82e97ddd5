#![doc = include_str!("api/tutorial.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module is a layer, and uses only the layers listed before it.

// In the unit tests, loom can take over the atomics of an arena.
#[cfg(test)]
extern crate loom_std as std;

mod model;

mod roce;

mod os;

mod device;

mod check;

mod abi;

mod capi;

#[cfg(not(shared_object))]
mod api;

#[cfg(not(shared_object))]
pub use api::*;

#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as cli_main;
