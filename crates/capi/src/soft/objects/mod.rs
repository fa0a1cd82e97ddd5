//! The objects behind a program's pointers. Each has its C structure, and the device's object.

pub mod batch;
pub mod context;
pub mod memory;
pub mod queues;
pub mod table;
