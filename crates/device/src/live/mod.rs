//! Looking at the devices of other processes from outside, for `softverbs ps` and `top`.
//!
//! It only loads from their arenas. It takes no lock and sends nothing, so a program cannot tell,
//! and what is read may be a mix of two moments.

mod find;
mod read;

pub use find::{Found, Unreadable, devices_of};
pub use read::{Cq, Device, Qp, Receives, Remark, Wait};

pub use super::arena::counters::Counters;
pub use super::arena::diagnostics::{Obstacle, Way};
pub use crate::arena::cm_ids::{CmId, CmState};
