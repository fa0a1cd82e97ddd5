//! Buffers: registered bytes that have one owner at a time.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use super::{FrozenBuffer, Pool, Registration};
use crate::api::{Error, ProtectionDomain, RegisterError, Result};
use softverbs_model::Access;

/// Registered bytes that no peer can reach. Posting takes the buffer, and the completion gives it
/// back.
///
/// Like a `Vec<u8>` that cannot grow, it has a length and a capacity, and is a slice of its length.
/// A send or a write carries that slice. A receive or a read may fill the capacity, and sets the
/// length.
pub struct Buffer {
    pool: Pool,
    /// The offset in the MR. No other buffer has these bytes, and they are not on the free list.
    offset: usize,
    /// The length, which is at most the capacity.
    len: usize,
    capacity: usize,
}

impl Buffer {
    /// Returns an empty buffer. `pool` has just taken these bytes off its free list.
    #[inline]
    pub(super) fn new(pool: Pool, offset: usize, capacity: usize) -> Self {
        Self {
            pool,
            offset,
            len: 0,
            capacity,
        }
    }

    pub(in crate::api) fn register<T: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
    ) -> Result<Self, RegisterError<T>> {
        Registration::writable(pd, owner, Access::empty()).map(Pool::one_buffer)
    }

    /// How many bytes the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the length, and writes nothing. Bytes that this uncovers are zeros, or what the
    /// buffer held before, perhaps for an earlier user of its pool.
    ///
    /// # Panics
    /// If `len` is more than the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity(),
            "the length is more than the buffer's capacity"
        );
        self.len = len;
    }

    /// Sets the length to 0.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends `bytes`, or nothing if they do not fit.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.len;
        Error::check(
            "the length of the buffer",
            start + bytes.len(),
            self.capacity(),
        )?;
        self.len += bytes.len();
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Splits the buffer in two, with no copy, so that the parts can be in flight separately. This
    /// one keeps the capacity up to `at`, and the result has the rest, each with its share of the
    /// contents. A pool gets its buffer back when all the parts have been dropped.
    ///
    /// # Panics
    /// If `at` is more than the capacity.
    #[must_use = "use `set_len` to shorten the contents"]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(
            at <= self.capacity,
            "the split is beyond the buffer's capacity"
        );
        let rest = Self {
            pool: self.pool.clone(),
            offset: self.offset + at,
            len: self.len.saturating_sub(at),
            capacity: self.capacity - at,
        };
        (self.len, self.capacity) = (self.len.min(at), at);
        rest
    }

    /// Undoes [`split_off`](Self::split_off). It returns `rest` instead if that is not the part that
    /// follows this one, or if there would be a gap between their contents.
    pub fn unsplit(&mut self, mut rest: Self) -> Result<(), Self> {
        if self.capacity == 0 {
            std::mem::swap(self, &mut rest);
        }
        let follows = self.offset + self.capacity == rest.offset
            && self.pool.whole_buffer_at(self.offset) == rest.pool.whole_buffer_at(rest.offset);
        let has_gap = self.len < self.capacity && rest.len > 0;
        if rest.capacity > 0 && (has_gap || !follows) {
            return Err(rest);
        }
        self.len += std::mem::take(&mut rest.len);
        self.capacity += std::mem::take(&mut rest.capacity);
        Ok(())
    }

    /// Makes the contents read-only, so that many sends and writes can use them at once.
    pub fn freeze(self) -> FrozenBuffer {
        FrozenBuffer::new(self)
    }

    /// Deregisters the memory, and returns the value that was
    /// [registered](ProtectionDomain::register), whole and whatever this buffer's length is.
    ///
    /// It returns the buffer instead while another part of that memory or its [`Pool`] exists, if
    /// that value is no `T`, or if the device refuses to deregister.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        // Without a capacity, `self` gives nothing back to the pool when it is dropped.
        let capacity = std::mem::take(&mut self.capacity);
        let (pool, offset, len) = (self.pool.clone(), self.offset, self.len);
        drop(self);
        pool.into_owner().map_err(|pool| Self {
            pool,
            offset,
            len,
            capacity,
        })
    }

    #[inline]
    pub(in crate::api) fn location(&self) -> (&Registration, usize) {
        (self.pool.registration(), self.offset)
    }

    #[inline]
    fn bytes(&self) -> *mut [u8] {
        let start = self.pool.registration().start();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(self.offset), self.len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and no other buffer has them. The device writes them
        // only while a queue owns the buffer, and a queue never dereferences it.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. A buffer that the device may be reading, or whose memory is
        // read-only, is in a queue or a `FrozenBuffer`, and neither lends it mutably.
        unsafe { &mut *self.bytes() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends, until the buffer is full.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fitting = bytes.len().min(self.capacity() - self.len);
        self.extend_from_slice(&bytes[..fitting])?;
        Ok(fitting)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Appends, until the buffer is full.
#[cfg(feature = "bytes")]
// SAFETY: `chunk_mut` returns the spare capacity, whose length `remaining_mut` reports.
unsafe impl bytes::BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.capacity - self.len
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        self.set_len(self.len.saturating_add(count));
    }

    fn chunk_mut(&mut self) -> &mut bytes::buf::UninitSlice {
        let spare = self.bytes().cast::<u8>().wrapping_add(self.len);
        // SAFETY: the spare capacity belongs to this buffer, as in `deref_mut`. Safe code can write
        // only initialised bytes through an `UninitSlice`.
        unsafe { bytes::buf::UninitSlice::from_raw_parts_mut(spare, self.remaining_mut()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.give_back(self.offset, self.capacity);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish()
    }
}
