//! The `softverbs` command.

#[path = "../common/mod.rs"]
mod common;

mod env;
mod options;
mod profile;
mod run;
mod unpack;
