//! Remote access rights.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

use softverbs_model as model;

/// What peers may do with a [`SharedRegion`](crate::SharedRegion), or through a [`Window`](crate::Window). Combine them
/// with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(pub(super) model::Access);

impl Access {
    /// No remote access. Several local requests can still use the region at once.
    pub const NONE: Self = Self(model::Access::empty());
    /// RDMA reads.
    pub const READ: Self = Self(model::Access::REMOTE_READ);
    /// RDMA writes, and atomic writes.
    pub const WRITE: Self = Self(model::Access::REMOTE_WRITE);
    /// Fetch-and-add, and compare-and-swap.
    pub const ATOMIC: Self = Self(model::Access::REMOTE_ATOMIC);
    /// Whatever a window that is bound to the region allows.
    pub const WINDOWS: Self = Self(model::Access::MW_BIND);
    /// [Flushes](crate::Request::flush).
    pub const FLUSH: Self = Self(model::Access::FLUSH_GLOBAL);

    /// Whether these rights include all of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0.contains(other.0)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Shows the rights as source code would: `READ | WRITE`.
impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rights = [
            (Self::READ, "READ"),
            (Self::WRITE, "WRITE"),
            (Self::ATOMIC, "ATOMIC"),
            (Self::WINDOWS, "WINDOWS"),
            (Self::FLUSH, "FLUSH"),
        ];
        let held = rights.iter().filter(|(right, _)| self.contains(*right));
        match held.map(|(_, name)| *name).collect::<Vec<_>>()[..] {
            [] => f.write_str("NONE"),
            ref names => f.write_str(&names.join(" | ")),
        }
    }
}
