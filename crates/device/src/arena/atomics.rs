//! The lock that makes a read and a write of one word into an atomic operation.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use zerocopy::FromBytes;

use super::dma::Ticket;
use super::primitives::spin_briefly;
use super::{pack, unpack};
use softverbs_model::QpnBlock;
use softverbs_os::identity::ProcessTag;

/// Holds an [`AtomicUser`], or 0.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct AtomicLock(AtomicU64);

/// The holder of an atomic lock: its process, the process that has the word, and its DMA slot there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicUser {
    pub holder: ProcessTag,
    pub target: QpnBlock,
    pub ticket: Ticket,
}

impl AtomicUser {
    fn word(self) -> u64 {
        pack(
            u32::from(self.target.0) << Ticket::BITS | self.ticket.0,
            self.holder.0,
        )
    }

    fn of(word: u64) -> Option<Self> {
        let (slot, holder) = unpack(word);
        (word != 0).then_some(Self {
            holder: ProcessTag(holder),
            target: QpnBlock((slot >> Ticket::BITS) as u16),
            ticket: Ticket(slot % (1 << Ticket::BITS)),
        })
    }
}

/// Holds an [`AtomicLock`], unless that has been taken away.
pub struct AtomicGuard<'a>(&'a AtomicLock, u64);

impl AtomicLock {
    /// Takes the lock, if need be from a holder that `has_ended`. Such a holder has changed the word
    /// entirely or not at all, so there is nothing to repair.
    pub fn take(
        &self,
        me: AtomicUser,
        has_ended: impl FnOnce(AtomicUser) -> bool,
    ) -> Option<AtomicGuard<'_>> {
        let replace = |old| {
            self.0
                .compare_exchange(old, me.word(), Acquire, Relaxed)
                .ok()?;
            Some(AtomicGuard(self, me.word()))
        };
        let if_free = || self.user().is_none().then(|| replace(0))?;
        replace(0)
            .or_else(|| spin_briefly(Duration::ZERO, if_free))
            .or_else(|| {
                let found = self.0.load(Acquire);
                AtomicUser::of(found)
                    .is_none_or(has_ended)
                    .then(|| replace(found))?
            })
    }

    pub fn user(&self) -> Option<AtomicUser> {
        AtomicUser::of(self.0.load(Relaxed))
    }
}

impl Drop for AtomicGuard<'_> {
    fn drop(&mut self) {
        let _ = self.0.0.compare_exchange(self.1, 0, Release, Relaxed);
    }
}
