//! Registered memory: regions, their pages, keys, windows, and access to the bytes.

pub mod access;
pub mod advice;
pub mod device_memory;
pub mod dma;
pub mod keys;
pub mod mapped;
pub mod mr_cache;
pub mod region;
mod scattered;
pub mod stale;
pub mod window;
