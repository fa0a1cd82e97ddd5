//! The checker: it says what a verbs program did wrong, and on which line.
//!
//! The [`rules`] read a stream of calls and outcomes, keep what they need of it in a [`program`],
//! and know nothing of the device. A [`CheckSession`] feeds them in a running process, asks checked peers
//! for their side, and turns what the rules draft into a [`finding`] with source lines.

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
