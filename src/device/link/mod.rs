//! The ways to another process.

pub mod shm;
