//! Memory that peers can reach.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use super::{Access, Registration, RemoteRegion, within};
use crate::api::{ProtectionDomain, RegisterError, Result};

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
pub struct SharedRegion(Arc<Region>);

struct Region {
    registration: Registration,
    /// The offsets of the bytes that Rust accesses as aligned words. It accesses those before and
    /// after them singly, so no two atomics of different sizes overlap. A dma-buf has `None`.
    words: Option<Range<usize>>,
}

impl SharedRegion {
    pub(in crate::api) fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Ok(Self(Arc::new(Region {
            registration: Registration::new(pd, len, access.0)?,
            // The memory is whole pages, so it extends to the end of the last word.
            words: Some(0..len.next_multiple_of(WORD)),
        })))
    }

    pub(in crate::api) fn register<T: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        access: Access,
    ) -> Result<Self, RegisterError<T>> {
        Registration::writable(pd, owner, access.0).map(Self::of_program_memory)
    }

    /// # Safety
    /// See [`ProtectionDomain::register_raw`].
    pub(in crate::api) unsafe fn register_raw<T: Send + 'static>(
        pd: &ProtectionDomain,
        range: NonNull<[u8]>,
        owner: T,
        access: Access,
    ) -> Result<Self, RegisterError<T>> {
        let access = access.0 | softverbs_model::Access::LOCAL_WRITE;
        // SAFETY: the caller guarantees that the range is writable while the owner lives.
        unsafe { Registration::of_range(pd, owner, |_| range, access) }.map(Self::of_program_memory)
    }

    /// # Safety
    /// See [`ProtectionDomain::register_dma_buf`].
    pub(in crate::api) unsafe fn register_dma_buf(
        pd: &ProtectionDomain,
        fd: BorrowedFd<'_>,
        part: (usize, usize),
        access: Access,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Region {
            // SAFETY: the caller guarantees that no access of the program races with the device.
            registration: unsafe { Registration::of_dma_buf(pd, fd, part, access.0) }?,
            words: None,
        })))
    }

    fn of_program_memory(registration: Registration) -> Self {
        let before = (registration.start().addr().wrapping_neg() % WORD).min(registration.len);
        let after = (registration.len - before) % WORD;
        Self(Arc::new(Region {
            words: Some(before..registration.len - after),
            registration,
        }))
    }

    /// Deregisters the memory, so that no peer can reach it any more, and returns the value that was
    /// [registered](ProtectionDomain::register_shared).
    ///
    /// It returns the region instead while a clone, a slice, a request or a window uses it, if that
    /// value is no `T`, or if the device refuses to deregister.
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        let region = Arc::try_unwrap(self.0).map_err(Self)?;
        region.registration.into_owner().map_err(|registration| {
            Self(Arc::new(Region {
                registration,
                ..region
            }))
        })
    }

    /// The length in bytes, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.0.registration.len
    }

    /// The descriptor that a peer needs to access the region.
    pub fn remote(&self) -> RemoteRegion {
        self.0.registration.remote(0, self.len())
    }

    /// The memory as atomic words, in this machine's byte order. If the length is not a multiple of
    /// 8, the last word extends beyond the region. Of memory that the program registered, these are
    /// only the aligned words that lie wholly within it, and a dma-buf has none.
    ///
    /// A peer's atomic operations are atomic among themselves. On most adapters they are not
    /// atomic with respect to a read-modify-write that is made here.
    pub fn words(&self) -> &[AtomicU64] {
        let Some(words) = self.0.words.as_ref().filter(|words| !words.is_empty()) else {
            return &[];
        };
        let start = self.0.registration.start().wrapping_add(words.start);
        // SAFETY: the words are aligned and initialised, and Rust accesses them only through these
        // atomics.
        unsafe { std::slice::from_raw_parts(start.cast(), words.len() / WORD) }
    }

    /// Copies the bytes from `offset` on into `into`.
    ///
    /// # Panics
    /// If they do not all lie in the region, or if that is a dma-buf.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let rest = self.each_edge_byte(offset, into.len(), |byte, at| {
            into[at] = byte.load(Relaxed);
        });
        let (offset, into) = (offset + rest.start, &mut into[rest]);
        self.each_word(offset, into.len(), |word, part, at| {
            let bytes = word.load(Relaxed).to_ne_bytes();
            into[at..][..part.len()].copy_from_slice(&bytes[part]);
        });
        fence(Acquire);
    }

    /// Copies `bytes` to `offset`. The neighbouring bytes do not change.
    ///
    /// # Panics
    /// If they do not all lie in the region, or if that is a dma-buf.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        fence(Release);
        let rest = self.each_edge_byte(offset, bytes.len(), |byte, at| {
            byte.store(bytes[at], Relaxed);
        });
        let (offset, bytes) = (offset + rest.start, &bytes[rest]);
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

    /// Calls `visit` for each of the `len` bytes at `offset` that lies in no word, with its index
    /// among them. Returns the indexes of the others.
    #[inline]
    #[track_caller]
    fn each_edge_byte(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&AtomicU8, usize),
    ) -> Range<usize> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len());
        assert!(fits, "the bytes are not within the region");
        let words = (self.0.words.as_ref()).expect("only the device can access a dma-buf");
        let [start, end] = [words.start, words.end].map(|at| at.saturating_sub(offset).min(len));
        for index in (0..start).chain(end..len) {
            let byte = self.0.registration.start().wrapping_add(offset + index);
            // SAFETY: the byte lies in the region and in no word, so Rust accesses it only in this way.
            visit(unsafe { AtomicU8::from_ptr(byte) }, index);
        }
        start..end
    }

    /// Calls `visit` for each word that the `len` bytes at `offset` overlap. It passes the word,
    /// the overlapping range within the word, and the number of bytes before that range.
    #[inline]
    fn each_word(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, usize),
    ) {
        let Some(offset) = (self.0.words.as_ref())
            .filter(|_| len > 0)
            .map(|words| offset - words.start)
        else {
            return;
        };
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
        (&self.region.0.registration, self.range.start)
    }

    #[inline]
    pub(in crate::api) fn len(&self) -> usize {
        self.range.len()
    }
}
