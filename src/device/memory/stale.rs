//! Parts of a region whose pages the program has given away, which only the checker can know of, or
//! has been parted from by a fork.
//!
//! An adapter would go on using the old pages. So a request that touches such a hole succeeds, and
//! leaves whatever is mapped there now alone.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::device::arena::ProcessView;
use crate::device::link::shm::Message;
use crate::model::trace::Event;
use crate::model::{Key, KeyUse, Qpn, Side};
use crate::os::trace;

/// A region's holes, by their addresses in its process. Those that do not fit go unnoticed.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub(in crate::device) struct Holes {
    count: AtomicU32,
    is_told: AtomicU32,
    is_forked: AtomicU32,
    ranges: [[AtomicU64; 2]; 63],
}

impl Holes {
    fn ranges(&self) -> impl Iterator<Item = &[AtomicU64; 2]> {
        self.ranges.iter().take(self.count.load(Acquire) as usize)
    }

    /// There is one writer at a time.
    pub fn add(&self, new: Range<u64>) {
        let touches = |[start, end]: &&[AtomicU64; 2]| {
            new.start <= end.load(Relaxed) && start.load(Relaxed) <= new.end
        };
        let count = self.count.load(Relaxed);
        if let Some([start, end]) = self.ranges().find(touches) {
            start.fetch_min(new.start, Relaxed);
            end.fetch_max(new.end, Relaxed);
        } else if let Some([start, end]) = self.ranges.get(count as usize) {
            start.store(new.start, Relaxed);
            end.store(new.end, Relaxed);
            self.count.store(count + 1, Release);
        }
    }

    pub fn blame_fork(&self) {
        self.is_forked.store(1, Relaxed);
    }

    pub fn is_forked(&self) -> bool {
        self.is_forked.load(Relaxed) != 0
    }

    pub fn clear(&self) {
        self.count.store(0, Release);
    }
}

/// A peer's use of a hole. An unchecked peer tells the owner of the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touch {
    qpn: u32,
    rkey: u32,
    address: u64,
    len: u32,
    is_forked: bool,
}

impl Touch {
    pub(in crate::device) fn trace(self) -> bool {
        trace::emit(|| Event::Stale {
            qpn: Qpn::new(self.qpn),
            rkey: Key(self.rkey),
            address: self.address,
            len: self.len,
            is_forked: self.is_forked,
        })
    }
}

impl ProcessView<'_> {
    /// Whether `len` bytes at `address`, which are part of a pinned access, touch a hole.
    #[cold]
    pub(in crate::device) fn is_stale(&self, wanted: &KeyUse, address: u64, len: u32) -> bool {
        let line = self.key_slot(wanted.key).and_then(|slot| slot.holes());
        let Some(holes) = line.and_then(|line| self.arena.get::<Holes>(line)) else {
            return false;
        };
        let is_stale = holes.ranges().any(|[start, end]| {
            address < end.load(Relaxed) && start.load(Relaxed) < address + u64::from(len)
        });
        if is_stale && wanted.side == Side::Remote {
            let touch = Touch {
                qpn: wanted.qpn.get(),
                rkey: wanted.key.0,
                address: wanted.address,
                len: wanted.len,
                is_forked: holes.is_forked(),
            };
            if !touch.trace() && holes.is_told.swap(1, Relaxed) == 0 {
                self.owner
                    .inspect(|owner| owner.send(Message::Stale(touch)));
            }
        }
        is_stale
    }
}
