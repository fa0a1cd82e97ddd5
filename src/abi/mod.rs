//! Layouts and constants of the public C headers.

#![forbid(unsafe_code)]
