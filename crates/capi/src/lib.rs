//! The C functions of libibverbs and librdmacm.
//!
//! Each module uses only those above it in this table.
//!
//! | module | its job |
//! |---|---|
//! | `support` | Arguments, return conventions, the panic guard, and state that is renewed after a fork. |
//! | `intercept` | Turns each call into events, and passes it to a back end through a table. |
//! | `readers` | The checker and the libc hooks, as parts of the process. |
//! | `soft` | The back end that is our own device. |
//! | [`system`] | The back end that is the system's libraries. |
//! | [`functions`], [`linked`] | What the shared object and the Rust API take from this crate. |

#![allow(
    clippy::missing_safety_doc,
    reason = "the contract of each function is its man page"
)]

mod intercept;
pub mod linked;
mod readers;
mod soft;
mod support;
pub mod system;

/// Every C function that has a symbol in libibverbs or librdmacm, or in `include/softverbs.h`.
///
/// They are ordinary Rust items with mangled names, so a Rust program can link them beside the system's
/// libraries. The shared object gives each its C symbol.
pub mod functions {
    pub use crate::soft::exports::*;
}

pub use readers::checker::{finish_checking, flush_findings};
pub use soft::verbs::refuse_provider_call;
