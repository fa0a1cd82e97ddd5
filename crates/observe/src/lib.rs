//! What reads the calls and completions of a verbs program.

#![forbid(unsafe_code)]

pub mod check;
