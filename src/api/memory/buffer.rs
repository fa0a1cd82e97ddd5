//! Buffers, and the pools that they come from.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io};

use super::Registration;
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_model::Access;
use softverbs_os::lock;

/// A pool's buffers start on cache line boundaries, so that no two share a line.
const ALIGNMENT: usize = 64;

/// Buffers of one size, in one registration. A buffer that is dropped comes back to it.
///
/// A clone refers to the same pool. The memory is freed when the pool and all its buffers are gone.
#[derive(Clone)]
pub struct Pool(Arc<PoolInner>);

struct PoolInner {
    registration: Registration,
    capacity: usize,
    free: Mutex<FreeList>,
}

struct FreeList {
    offsets: Vec<usize>,
    waiting: Vec<Weak<dyn PoolWaiter>>,
}

/// An object that wants to know when an empty pool has a buffer again.
pub trait PoolWaiter: Send + Sync {
    /// Called once, with no lock held, after a buffer has returned to the pool.
    fn on_buffer_returned(self: Arc<Self>);
}

impl Pool {
    pub(in crate::api) fn new(
        pd: &ProtectionDomain,
        count: usize,
        capacity: usize,
    ) -> Result<Self> {
        Error::check_positive("capacity", capacity, 1u32 << 31)?;
        let stride = capacity.next_multiple_of(ALIGNMENT);
        Error::check_positive("count", count, isize::MAX as usize / stride)?;
        Ok(Self(Arc::new(PoolInner {
            registration: Registration::new(pd, count * stride, Access::empty())?,
            capacity,
            free: Mutex::new(FreeList {
                offsets: (0..count).rev().map(|index| index * stride).collect(),
                waiting: Vec::new(),
            }),
        })))
    }

    /// Takes an empty buffer, unless all are in use.
    #[must_use = "a buffer that is dropped goes back at once"]
    pub fn take(&self) -> Option<Buffer> {
        let offset = lock(&self.0.free).offsets.pop()?;
        Some(self.buffer_at(offset))
    }

    /// Takes buffers until there are none.
    pub fn drain(&self) -> impl Iterator<Item = Buffer> + use<> {
        let pool = self.clone();
        std::iter::from_fn(move || pool.take()).fuse()
    }

    /// How many buffers are not in use.
    pub fn available(&self) -> usize {
        lock(&self.0.free).offsets.len()
    }

    /// Like [`Pool::take`]. If the pool is empty, `waiter` is called once when a buffer returns.
    pub(in crate::api) fn take_or_wait(&self, waiter: &Weak<dyn PoolWaiter>) -> Option<Buffer> {
        let mut free = lock(&self.0.free);
        let offset = free.offsets.pop();
        if offset.is_none() && !free.waiting.iter().any(|other| other.ptr_eq(waiter)) {
            free.waiting.push(waiter.clone());
        }
        offset.map(|offset| self.buffer_at(offset))
    }

    pub(in crate::api) fn pd(&self) -> &ProtectionDomain {
        self.0.registration.pd()
    }

    fn buffer_at(&self, offset: usize) -> Buffer {
        Buffer {
            pool: Arc::clone(&self.0),
            offset,
            len: 0,
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("capacity", &self.0.capacity)
            .field("available", &self.available())
            .finish()
    }
}

/// Registered bytes that no peer can reach. Posting takes the buffer, and the completion gives it
/// back.
///
/// Like a `Vec<u8>` that cannot grow, it has a length and a capacity, and is a slice of its length.
/// A send or a write carries that slice. A receive or a read may fill the capacity, and sets the
/// length.
pub struct Buffer {
    pool: Arc<PoolInner>,
    /// The offset in the MR. No other buffer has these bytes, and they are not on the free list.
    offset: usize,
    /// The length, which is at most the capacity.
    len: usize,
}

impl Buffer {
    /// How many bytes the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.pool.capacity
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

    #[inline]
    pub(in crate::api) fn location(&self) -> (&Registration, usize) {
        (&self.pool.registration, self.offset)
    }

    #[inline]
    fn bytes(&self) -> *mut [u8] {
        let start = self.pool.registration.start().as_ptr();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(self.offset), self.len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and no other buffer has them. The device accesses them
        // only while a queue owns the buffer, and a queue never dereferences it.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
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

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut free = lock(&self.pool.free);
        free.offsets.push(self.offset);
        // A waiter may leave the buffer in the pool, and then the next waiter is called.
        while !free.offsets.is_empty()
            && let Some(waiter) = free.waiting.pop()
        {
            drop(free);
            if let Some(waiter) = waiter.upgrade() {
                waiter.on_buffer_returned();
            }
            free = lock(&self.pool.free);
        }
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
