//! The verbs rules as plain data and pure functions.

#![forbid(unsafe_code)]
