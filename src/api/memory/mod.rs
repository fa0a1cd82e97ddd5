//! Registered memory: buffers that are the program's or a queue's, and regions that peers share.

mod access;
mod buffer;
mod registration;
mod remote;
mod shared;
mod window;

pub use access::Access;
pub use buffer::{Buffer, Pool, PoolWaiter};
pub use registration::{Registration, Scratch};
pub use remote::RemoteRegion;
pub use shared::{SharedRegion, SharedSlice};
pub use window::{Binding, Window};

use std::ops::{Bound, Range, RangeBounds};

/// `range` as a part of `len` bytes, if it lies within them.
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
