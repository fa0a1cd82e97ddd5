//! The names of queues.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What completions and events name a queue pair, a completion queue or a shared receive queue by.
///
/// No two objects of a process ever have the same, on one device or on several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u64);

impl ObjectId {
    /// No object has it.
    pub(super) const NONE: Self = Self(0);

    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl From<ObjectId> for u64 {
    #[inline]
    fn from(id: ObjectId) -> Self {
        id.0
    }
}

/// Its number, for a line in a log.
impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
