//! The checker, which reports what a verbs program did wrong and on which line.
//!
//! The [`rules`] read the trace events and keep their state in a [`program`]. They know nothing of
//! the device. A [`CheckSession`] runs them in a live process, queries checked peers for evidence,
//! and turns each draft into a [`finding`] with source lines.

mod draft;
pub mod finding;
pub mod frames;
pub mod options;
mod output;
mod peer_evidence;
mod peer_query;
mod program;
pub mod render;
pub mod rule;
mod rules;
mod session;
pub mod suppressions;
pub mod terminal;

pub use session::{CheckSession, DeviceInspector, EPOCH};
