//! Memory that peers can reach.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::{Access, Registration, RemoteRegion, within};
use crate::api::{ProtectionDomain, Result};

const WORD: usize = size_of::<u64>();

/// Registered memory that peers may read or write at any moment.
///
/// For that reason it is never a plain slice: bytes are copied in and out, or accessed as atomic
/// words. A copy is not atomic as a whole, and neither is a peer's read or write. Agree with the
/// peer on when each side may access the memory, or validate what you read.
///
/// A clone refers to the same memory. Peers lose their access when the last clone, slice and
/// request that uses it is gone.
#[derive(Clone)]
pub struct SharedRegion(Arc<(Registration, usize)>);

impl SharedRegion {
    pub(in crate::api) fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Ok(Self(Arc::new((Registration::new(pd, len, access.0)?, len))))
    }

    /// The length in bytes, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.0.1
    }

    /// The descriptor that a peer needs to access the region.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.0.0.address(0), self.len() as u64, self.0.0.rkey)
    }

    /// The memory as atomic words, in this machine's byte order. If the length is not a multiple of
    /// 8, the last word extends beyond the region.
    ///
    /// A peer's atomic operations are atomic among themselves. On most adapters they are not
    /// atomic with respect to a read-modify-write that is made here.
    pub fn words(&self) -> &[AtomicU64] {
        let start = self.0.0.start().cast().as_ptr();
        // SAFETY: the pages are aligned and initialised, and extend to the end of the last word.
        // Rust accesses them only through these atomics.
        unsafe { std::slice::from_raw_parts(start, self.len().div_ceil(WORD)) }
    }

    /// Copies the bytes from `offset` on into `into`.
    ///
    /// # Panics
    /// If they do not all lie in the region.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        self.each_word(offset, into.len(), |word, part, at| {
            let bytes = word.load(Relaxed).to_ne_bytes();
            into[at..][..part.len()].copy_from_slice(&bytes[part]);
        });
        fence(Acquire);
    }

    /// Copies `bytes` to `offset`. The neighbouring bytes do not change.
    ///
    /// # Panics
    /// If they do not all lie in the region.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        fence(Release);
        self.each_word(offset, bytes.len(), |word, part, at| {
            let with_part = |old: u64| {
                let mut new = old.to_ne_bytes();
                new[part.clone()].copy_from_slice(&bytes[at..][..part.len()]);
                u64::from_ne_bytes(new)
            };
            match part.len() {
                WORD => word.store(with_part(0), Relaxed),
                _ => _ = word.fetch_update(Relaxed, Relaxed, |old| Some(with_part(old))),
            }
        });
    }

    /// Returns a part of the region, to use as the local memory of a request.
    ///
    /// # Panics
    /// If the range does not lie in the region.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> SharedSlice {
        SharedSlice {
            range: within(range, self.len()).expect("the range is not within the region"),
            region: self.clone(),
        }
    }

    /// Calls `visit` for each word that the `len` bytes at `offset` overlap. It passes the word,
    /// the overlapping range within the word, and the number of bytes before that range.
    #[inline]
    #[track_caller]
    fn each_word(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, usize),
    ) {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len());
        assert!(fits, "the bytes are not within the region");
        let (mut words, skipped) = (&self.words()[offset / WORD..], offset % WORD);
        let head = len.min((WORD - skipped) % WORD);
        if head > 0 {
            visit(&words[0], skipped..skipped + head, 0);
            words = &words[1..];
        }
        let (whole, tail) = ((len - head) / WORD, (len - head) % WORD);
        for (index, word) in words[..whole].iter().enumerate() {
            visit(word, 0..WORD, head + index * WORD);
        }
        if tail > 0 {
            visit(&words[whole], 0..tail, len - tail);
        }
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion")
            .field("len", &self.len())
            .finish()
    }
}

/// A part of a [`SharedRegion`], as the memory of a request. It keeps the region alive.
#[derive(Clone, Debug)]
pub struct SharedSlice {
    region: SharedRegion,
    range: Range<usize>,
}

impl SharedSlice {
    #[inline]
    pub(in crate::api) fn location(&self) -> (&Registration, usize) {
        (&self.region.0.0, self.range.start)
    }

    #[inline]
    pub(in crate::api) fn len(&self) -> usize {
        self.range.len()
    }
}
