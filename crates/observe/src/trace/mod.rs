//! The trace: every call of every process of a job, in one timeline.
//!
//! In a traced process, a [`Recorder`] turns events into records, and each thread writes them to a ring
//! in shared memory. The command's [`Collector`] merges the rings by time, and gives out [`Step`]s. A
//! ring outlives its process, so nothing is lost when that is killed.

mod assembler;
mod calls;
mod collector;
mod decode;
mod objects;
mod record;
mod recorder;
mod requests;
mod ring;
mod text;
mod threads;

pub use calls::{Call, Completed, EmptyPolls, Item, Object, Process, Step, Thread, Work};
pub use collector::{Census, Collector, History, Past, Waiting};
pub use record::{Mode, Opcode};
pub use recorder::{Recorder, VARIABLE};
pub use text::Nanoseconds;
