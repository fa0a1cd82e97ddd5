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
//! [`Host::local`] and [`compile`] need only a C compiler. The other hosts need iproute2 and permission
//! to create namespaces, so their tests belong to the `system-tests` feature.

#![allow(dead_code, unused_imports, reason = "each test crate uses a part")]

mod c;
mod host;
mod listening;
mod namespace;
mod process;
mod races;
mod report;

pub use c::{compile, shared_object};
pub use host::{Host, SOFTVERBS};
pub use listening::{listens_on_cm, listens_on_tcp};
pub use process::{Outcome, Process, Run, wait_until};

/// The path of one of the crate's examples. A whole `cargo test` builds them beside the tests.
#[track_caller]
pub fn example_path(name: &str) -> std::path::PathBuf {
    let test = std::env::current_exe().expect("the test's path");
    let path = test.with_file_name("../examples").join(name);
    assert!(
        path.exists(),
        "run `cargo build --all-features --example {name}` first"
    );
    path
}

/// How long an `ibv_*_pingpong` says that it took. perftest's figures will not do for a test: they
/// rest on a guess at the clock's rate, which fails on a busy machine.
pub fn pingpong_seconds(outcome: &Outcome) -> f64 {
    let (_, rest) = outcome.stdout.split_once(" iters in ").unwrap_or_default();
    let seconds = rest.split(' ').next().and_then(|word| word.parse().ok());
    seconds.unwrap_or_else(|| panic!("{outcome}"))
}
