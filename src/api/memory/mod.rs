//! Registered memory: buffers that either the program or a queue owns, frozen buffers that nobody
//! changes, and regions that peers can write.

mod access;
mod buffer;
mod frozen;
mod pool;
mod registration;
mod remote;
mod shared;
mod window;

pub use access::Access;
pub use buffer::Buffer;
pub use frozen::FrozenBuffer;
pub use pool::{Pool, PoolWaiter};
pub use registration::{Registration, Scratch};
pub use remote::RemoteRegion;
pub use shared::{SharedRegion, SharedSlice};
pub use window::{Binding, Window};

use std::ops::{Bound, Range, RangeBounds};

/// The most bytes in one SGE.
pub const MAX_SGE_LEN: usize = 1 << 31;

/// Resolves `range` against `len` bytes. Returns `None` if it does not lie within them.
fn within(range: impl RangeBounds<usize>, len: usize) -> Option<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(before) => before.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.checked_add(1)?,
        Bound::Excluded(end) => *end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}
