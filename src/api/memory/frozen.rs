//! Registered bytes that no longer change.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;

use super::{Access, Buffer, Pool, Registration, RemoteRegion, within};
use crate::api::{Error, ProtectionDomain, RegisterError, Result};

/// Registered bytes that nobody can change, so any number of sends and writes can use them at once.
///
/// Get one from [`Buffer::freeze`] or [`ProtectionDomain::register_read_only`]. As with
/// `bytes::Bytes`, a clone or a slice refers to the same memory. That is freed, or returns to its
/// pool, when the last clone and the last request that uses it are gone.
#[derive(Clone)]
pub struct FrozenBuffer {
    /// The memory may be read-only, so this buffer is never handed out.
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl FrozenBuffer {
    pub(super) fn new(buffer: Buffer) -> Self {
        Self {
            range: 0..buffer.len(),
            buffer: Arc::new(buffer),
        }
    }

    pub(in crate::api) fn register<T: AsRef<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        access: Access,
    ) -> Result<Self, RegisterError<T>> {
        if !Access::READ.contains(access) {
            let error = Error::invalid("access", "must be NONE or READ for read-only memory");
            return Err(RegisterError::new(error, owner));
        }
        let registration = Registration::read_only(pd, owner, access == Access::READ)?;
        Ok(Self::new(Pool::one_buffer(registration)))
    }

    /// Returns a part of the bytes, with no copy.
    ///
    /// # Panics
    /// If the range does not lie within them.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let part = within(range, self.len()).expect("the range is not within the buffer");
        Self {
            buffer: Arc::clone(&self.buffer),
            range: self.range.start + part.start..self.range.start + part.end,
        }
    }

    /// The descriptor that a peer needs to read these bytes, if they were registered with
    /// [`Access::READ`]. Its key is valid for all of the registered memory.
    pub fn remote(&self) -> Option<RemoteRegion> {
        let (registration, offset) = self.location();
        let is_public = registration.access.contains(Access::READ.0);
        is_public.then(|| registration.remote(offset, self.len()))
    }

    /// The same as [`Buffer::into_owner`]. No clone or slice may exist either.
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        let buffer = match Arc::try_unwrap(self.buffer).map(Buffer::into_owner) {
            Ok(Ok(owner)) => return Ok(owner),
            Ok(Err(buffer)) => Arc::new(buffer),
            Err(shared) => shared,
        };
        Err(Self { buffer, ..self })
    }

    #[inline]
    pub(in crate::api) fn location(&self) -> (&Registration, usize) {
        let (registration, offset) = self.buffer.location();
        (registration, offset + self.range.start)
    }
}

impl Deref for FrozenBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl AsRef<[u8]> for FrozenBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(feature = "bytes")]
impl bytes::Buf for FrozenBuffer {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self
    }

    fn advance(&mut self, count: usize) {
        assert!(count <= self.len(), "the buffer has fewer bytes left");
        self.range.start += count;
    }

    /// Copies nothing: the result keeps the registered memory alive.
    fn copy_to_bytes(&mut self, len: usize) -> bytes::Bytes {
        let part = self.slice(..len);
        self.advance(len);
        bytes::Bytes::from_owner(part)
    }
}

impl fmt::Debug for FrozenBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrozenBuffer")
            .field("len", &self.len())
            .finish()
    }
}
