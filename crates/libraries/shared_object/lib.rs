//! The root of `libibverbs.so.1`, which has the C functions of our own device.

#[macro_use]
mod runtime;

mod exports;
mod provider;
