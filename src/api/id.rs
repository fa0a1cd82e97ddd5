//! Identifiers of QPs, CQs and SRQs.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The identifier of a queue pair, a completion queue or a shared receive queue, as it appears in
/// completions and events.
///
/// A process never uses the same identifier twice, even on different devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u64);

impl ObjectId {
    /// An identifier that no object has.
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

/// Shows the identifier as a decimal number.
impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
