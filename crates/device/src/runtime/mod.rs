//! What all objects of the device run on: its thread, event queues, reference counts and tables.

pub mod engine;
pub mod events;
pub mod life;
pub mod pacing;
pub mod table;
