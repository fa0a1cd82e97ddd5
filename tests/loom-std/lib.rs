//! What the unit tests know as `std`, so that loom explores the product's own code.
//!
//! loom's atomics cannot lie in shared memory: they are large, and zeros are not valid ones. These have
//! the layout of the real ones, and are the real ones except under [`model::explore`], where each
//! address stands for a cell of loom's.

pub use std::*;

mod atomic;
pub mod model;

/// `std::sync`, with other atomics.
pub mod sync {
    pub use std::sync::*;

    /// `std::sync::atomic`, with the types that arenas hold replaced.
    pub mod atomic {
        pub use std::sync::atomic::*;

        pub use crate::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};
    }
}
