//! The `softverbs` command.

#[path = "../common/mod.rs"]
mod common;

mod env;
mod manual;
mod options;
mod prefix;
mod profile;
mod run;
mod stored;
mod terminal;
mod typos;
mod unpack;
mod unserved;
