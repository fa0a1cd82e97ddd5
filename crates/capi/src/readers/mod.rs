//! Connects what watches a program to its process: to the calls, the libc hooks and the exit.

pub mod checker;
pub mod hooks;
