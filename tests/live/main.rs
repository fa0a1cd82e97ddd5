//! `softverbs ps`, `top` and `doctor`.

#[path = "../common/mod.rs"]
mod common;

mod doctor;
mod ps;
mod scene;
mod stuck;
#[cfg(feature = "system-tests")]
mod terminal;
mod timeout;
mod top;
