//! The C functions of libibverbs and librdmacm. They translate arguments and results, and leave the
//! rules to the model and the device.
//!
//! Each module uses only those above it in this table.
//!
//! | module | its job |
//! |---|---|
//! | `support` | Arguments, return conventions, the panic guard, and state that is renewed after a fork. |
//! | `objects` | What lies behind each pointer that a program holds, and the table of live objects. |
//! | `process` | The device list, the libc hooks and the checker. |
//! | `intercept` | The macros that wrap each function, and injected call faults. |
//! | `verbs` | The functions of libibverbs. |
//! | `cm` | The functions of librdmacm. |
//! | `sysfs`, `fault_api` | The device's files, and the functions of `softverbs.h`. |
//! | [`functions`], [`linked`] | What the shared object and the Rust API take from this crate. |

#![allow(
    clippy::missing_safety_doc,
    reason = "the contract of each function is its man page"
)]

mod cm;
mod fault_api;
mod intercept;
pub mod linked;
mod objects;
mod process;
mod support;
mod sysfs;
mod verbs;

/// Every C function that has a symbol in libibverbs or librdmacm, or in `include/softverbs.h`.
///
/// They are ordinary Rust items with mangled names, so a Rust program can link them beside the system's
/// libraries. The shared object gives each its C symbol.
pub mod functions {
    pub use crate::{cm::*, fault_api::*, sysfs::*, verbs::*};
}

pub use process::checker::finish_checking;
pub use verbs::refuse_provider_call;
