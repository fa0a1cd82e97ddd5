//! Every C function that has a symbol in libibverbs or librdmacm, or in `include/softverbs.h`.
//!
//! They are ordinary Rust items with mangled names, so a Rust program can link them beside the system's
//! libraries. The shared object gives each its C symbol.

pub use crate::cm::functions::*;
pub use crate::sysfs::{read::*, softverbs_internal_sysfs_count, softverbs_internal_sysfs_root};
pub use crate::{
    address::*, buffer::*, context::*, cq::*, domain::*, events::*, faults::*, fork::*, kern::*,
    qp::*, qp_state::*, query::*, rates::*, region::*, srq::*, strings::*, unsupported::*,
};
