//! The harness of the integration tests.
//!
//! ```ignore
//! let host = Host::isolated();
//! let server = host.run("ib_send_lat").start();
//! server.wait_until_listening();
//! host.run("ib_send_lat").arg(host.address()).succeeds();
//! server.succeeds();
//! ```
//!
//! [`Host::local`] and [`compile`] need only a C compiler. The other hosts need iproute2 and leave
//! to make namespaces, so their tests belong to the `system-tests` feature.

#![allow(dead_code, unused_imports, reason = "each test crate uses a part")]

mod c;
mod host;
mod listening;
mod namespace;
mod process;
mod verdict;

pub use c::compile;
pub use host::{Host, SOFTVERBS};
pub use listening::{listens_on_cm, listens_on_tcp};
pub use process::{Outcome, Process, Run, wait_until};
