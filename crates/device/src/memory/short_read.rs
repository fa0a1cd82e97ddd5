//! Executing a peer's [short read](crate::arena::short_read) on this process's memory.
//!
//! Any process may truncate a mapped file, and our read would then raise `SIGBUS` where the kernel's fails. So
//! only anonymous memory is read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::{Backing, Key, KeyUse};
use softverbs_os::memory::MemoryGrant;
use softverbs_os::rseq::{Permit, RseqThread};
use softverbs_os::span::Span;

use crate::arena::{ProcessView, pack};

/// A cache of the keys that cover only anonymous memory, each with its generation.
pub struct AnonymousKeys([AtomicU64; 256]);

impl Default for AnonymousKeys {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }
}

impl AnonymousKeys {
    /// The cell for `key`, and what it holds if the key is known.
    #[inline]
    fn entry(&self, view: &ProcessView<'_>, key: Key) -> Option<(&AtomicU64, u64)> {
        let word = pack(key.0, view.key_slot(key)?.generation());
        Some((&self.0[key.id() as usize % self.0.len()], word))
    }

    /// Looks at the mappings under the key of `wanted`, which may take long. Returns `None` unless they are
    /// all anonymous.
    #[cold]
    pub fn learn(&self, view: &ProcessView<'_>, wanted: KeyUse, own: &MemoryGrant) -> Option<()> {
        let (cell, word) = self.entry(view, wanted.key)?;
        let region = view.key_slot(wanted.key)?.region()?;
        let Ok(Backing::Pages(address)) = view.check_key(&wanted) else {
            return None;
        };
        let start = address.checked_sub(wanted.address.checked_sub(region.start)?)?;
        let mappings = own.mappings(start..start.checked_add(region.len)?)?;
        let anonymous = mappings.iter().filter(|it| it.inode == 0);
        let len: u64 = anonymous.map(|it| it.range.end - it.range.start).sum();
        (len == region.len).then(|| cell.store(word, Relaxed))
    }

    /// Copies the bytes of `wanted` to `to`, if its key is known. The key is checked again, since the requester
    /// has read the arena's copy.
    #[inline]
    pub fn read(
        &self,
        view: &ProcessView<'_>,
        wanted: &KeyUse,
        to: Span<'_, true>,
        (rseq, permit): (RseqThread, Permit<'_>),
    ) -> Option<()> {
        assert!(view.memory.is_own());
        let _pin = view.pin(wanted.key.id()).ok()?;
        let Ok(Backing::Pages(address)) = view.check_key(wanted) else {
            return None;
        };
        let (cell, word) = self.entry(view, wanted.key)?;
        (cell.load(Relaxed) == word).then_some(())?;
        // SAFETY: the key is pinned, and covers these bytes.
        let bytes = unsafe { Span::new(address, wanted.len) };
        bytes.bytes().write_revocably(to, rseq, permit).ok()
    }
}
