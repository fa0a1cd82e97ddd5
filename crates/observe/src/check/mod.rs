//! The checker: it says what a verbs program did wrong, and on which line.
//!
//! The [`rules`] read a stream of calls and outcomes, keep what they need of it in a [`program`],
//! and know nothing of the device. A [`Session`] feeds them in a running process, asks checked peers
//! for their side, and turns what the rules draft into a [`finding`] with source lines.

mod draft;
pub mod finding;
pub mod frames;
mod inquiry;
pub mod options;
mod output;
mod program;
pub mod render;
pub mod rule;
mod rules;
mod session;
pub mod suppressions;
pub mod terminal;
mod testimony;

pub use session::{EPOCH, Probe, Session};
