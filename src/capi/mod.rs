//! The C functions. They translate arguments and results, and decide nothing.

mod entry;
mod kern;
mod private;
mod rates;
mod strings;
mod sysfs;
mod unsupported;
