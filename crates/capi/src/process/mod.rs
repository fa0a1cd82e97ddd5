//! What the library starts once in a process: its devices, the libc hooks and the checker.

pub mod checker;
pub mod device_checker;
pub mod devices;
pub mod hooks;
