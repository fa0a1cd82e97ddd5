//! The C functions. They translate arguments and results, and decide nothing.

mod entry;
