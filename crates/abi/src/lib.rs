//! Layouts and constants of the public C headers (`verbs.h`, `sa.h`, `rdma_cma.h`), as of
//! rdma-core 65, under their C names.
//!
//! - Every type is `Copy`, and both its `Default` and its [`Zero::ZERO`] are all zeros.
//! - A C enum is a plain integer, since a program can store anything in it. Statuses, states and
//!   flags whose values `model` carries are not repeated here.
//! - A type that has no name in C is named after its place: `ibv_send_wr.wr.rdma` is an
//!   [`ibv_send_wr_rdma`].
//! - An anonymous union goes by the member that covers it: `imm_data` (also the key to
//!   invalidate), `bind_mw`, `src_storage` and `dst_storage`. So does [`ibv_gid`], by `raw`.
//! - A member whose name is a Rust keyword ends in an underscore.
//! - The slot of a function that the device lacks is [`Absent`].

#![forbid(unsafe_code)]
#![allow(non_camel_case_types, non_snake_case, reason = "the names are C's")]
#![allow(
    dead_code,
    reason = "a layout needs all its members, and an enum all its values"
)]

#[macro_use]
mod declare;

mod cm;
mod context;
mod cq;
mod device;
mod kern;
mod memory;
mod qp;
mod sa;
#[cfg(all(test, feature = "system-tests"))]
mod tests;
mod work;

// Whoever uses the C structures needs C's basic types too.
pub use std::ffi::{c_char, c_int, c_long, c_uint, c_void};

pub use self::declare::Zero;
pub use self::{cm::*, context::*, cq::*, device::*, kern::*, memory::*, qp::*, sa::*, work::*};

/// A function slot that stays empty. The headers' inline callers then answer `EOPNOTSUPP`.
pub type Absent = Option<unsafe extern "C" fn()>;

/// An integer in network byte order.
pub type be16 = u16;
/// An integer in network byte order.
pub type be32 = u32;
/// An integer in network byte order.
pub type be64 = u64;
