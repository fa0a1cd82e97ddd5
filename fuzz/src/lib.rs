//! The layers that take bytes from the network. They are private to the package, and use nothing
//! else of it, so they are compiled here a second time.
//!
//! Run a target with `cargo +nightly fuzz run NAME`.

#![allow(
    dead_code,
    unused_imports,
    unfulfilled_lint_expectations,
    reason = "the device, their only caller, is not here"
)]

#[path = "../../src/model/mod.rs"]
pub mod model;

#[path = "../../src/roce/mod.rs"]
pub mod roce;
