//! The local memory of a request.

use crate::api::memory::{MAX_SGE_LEN, Registration};
use crate::api::{Buffer, Error, FrozenBuffer, ProtectionDomain, Result, SharedSlice};
use softverbs_abi::ibv_sge;

#[derive(Debug)]
pub enum Memory {
    None,
    One(Buffer),
    Many(Vec<Buffer>),
    /// The device only reads this memory, because no `Sink` is made from it.
    Frozen(FrozenBuffer),
    Shared(SharedSlice),
}

impl Memory {
    #[inline]
    pub fn buffers(&self) -> &[Buffer] {
        match self {
            Self::One(buffer) => std::slice::from_ref(buffer),
            Self::Many(buffers) => buffers,
            Self::None | Self::Frozen(_) | Self::Shared(_) => &[],
        }
    }

    /// The number of bytes that a send or a write of this memory carries.
    pub fn len(&self) -> usize {
        match self {
            Self::Frozen(frozen) => frozen.len(),
            Self::Shared(slice) => slice.len(),
            _ => self.buffers().iter().map(|buffer| buffer.len()).sum(),
        }
    }

    pub fn into_buffers(self) -> Vec<Buffer> {
        match self {
            Self::One(buffer) => vec![buffer],
            Self::Many(buffers) => buffers,
            Self::None | Self::Frozen(_) | Self::Shared(_) => Vec::new(),
        }
    }

    /// Sets the lengths of the buffers, after the device has scattered `len` bytes over them.
    #[inline(always)]
    pub fn set_filled(&mut self, mut len: usize) {
        let mut fill = |buffer: &mut Buffer| {
            let part = len.min(buffer.capacity());
            buffer.set_len(part);
            len -= part;
        };
        match self {
            Self::One(buffer) => fill(buffer),
            Self::Many(buffers) => buffers.iter_mut().for_each(fill),
            Self::None | Self::Frozen(_) | Self::Shared(_) => {}
        }
    }

    /// The fast path's SGE: returns it only if the memory is one buffer of `pd`, and `len_of` that
    /// buffer is a valid length for an SGE.
    #[inline(always)]
    pub fn single_sge(
        &self,
        pd: &ProtectionDomain,
        len_of: impl Fn(&Buffer) -> usize,
    ) -> Option<ibv_sge> {
        let Self::One(buffer) = self else { return None };
        let ((registration, offset), len) = (buffer.location(), len_of(buffer));
        let is_valid = pd.is(registration.pd()) && (1..=MAX_SGE_LEN).contains(&len);
        is_valid.then(|| registration.sge(offset, len as u32))
    }

    /// Appends the SGEs for the contents of the memory, and returns their total length.
    #[inline]
    pub fn gather(&self, pd: &ProtectionDomain, sges: &mut Vec<ibv_sge>) -> Result<u64> {
        self.push_sges(pd, sges, u64::MAX, |buffer| buffer.len())
    }

    /// Appends the SGEs for up to `most` bytes of the memory's capacity, and returns their total
    /// length.
    #[inline]
    pub fn scatter(
        &self,
        pd: &ProtectionDomain,
        sges: &mut Vec<ibv_sge>,
        most: u64,
    ) -> Result<u64> {
        self.push_sges(pd, sges, most, Buffer::capacity)
    }

    #[inline]
    fn push_sges(
        &self,
        pd: &ProtectionDomain,
        sges: &mut Vec<ibv_sge>,
        most: u64,
        len_of: impl Fn(&Buffer) -> usize,
    ) -> Result<u64> {
        let mut add = |(registration, offset): (&Registration, usize), len: usize, total: u64| {
            pd.check_owns("the memory", registration.pd())?;
            let len = (most - total).min(len as u64);
            // Some adapters take an SGE of length 0 to mean 2 GiB.
            if len > 0 {
                Error::check("the length of the slice", len, MAX_SGE_LEN)?;
                sges.push(registration.sge(offset, len as u32));
            }
            Ok(total + len)
        };
        match self {
            Self::None => Ok(0),
            Self::One(buffer) => add(buffer.location(), len_of(buffer), 0),
            Self::Many(buffers) => (buffers.iter()).try_fold(0, |total, buffer| {
                add(buffer.location(), len_of(buffer), total)
            }),
            Self::Frozen(frozen) => add(frozen.location(), frozen.len(), 0),
            Self::Shared(slice) => add(slice.location(), slice.len(), 0),
        }
    }
}

/// The data of a send or a write. These types convert to it:
///
/// | | |
/// |---|---|
/// | [`Buffer`] | It is taken, and its completion gives it back. |
/// | `Vec<Buffer>` | The same, for up to [`segments`](crate::QueuePairBuilder::segments) buffers. |
/// | `&[u8]` | Inline data, which is copied during the post. It may have up to [`max_inline`](crate::QueuePair::max_inline) bytes. |
/// | [`FrozenBuffer`] | The queue keeps it until the completion, and its clones stay usable. |
/// | [`SharedSlice`] | The device reads it at some time before the completion. |
#[derive(Debug)]
pub struct Source<'a> {
    pub(in crate::api) memory: Memory,
    pub(in crate::api) inline: &'a [u8],
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(inline: &'a [u8]) -> Self {
        Self {
            memory: Memory::None,
            inline,
        }
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Source<'a> {
    #[inline]
    fn from(inline: &'a [u8; N]) -> Self {
        inline.as_slice().into()
    }
}

impl From<FrozenBuffer> for Source<'_> {
    #[inline]
    fn from(frozen: FrozenBuffer) -> Self {
        Self {
            memory: Memory::Frozen(frozen),
            inline: &[],
        }
    }
}

/// The destination of a receive or a read. A [`Buffer`], a `Vec<Buffer>` and a [`SharedSlice`]
/// convert to it.
#[derive(Debug)]
#[must_use = "it receives nothing until it is posted"]
pub struct Sink {
    pub(in crate::api) memory: Memory,
    pub(in crate::api) id: u64,
}

impl Sink {
    /// No memory. That is enough to receive an empty message, or a write's immediate data.
    pub fn empty() -> Self {
        Self {
            memory: Memory::None,
            id: 0,
        }
    }

    /// Sets the id that [`Completion::id`](crate::Completion::id) will return.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}

macro_rules! operands {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Source<'_> {
            #[inline]
            fn from(memory: $type) -> Self {
                Self { memory: Memory::$variant(memory), inline: &[] }
            }
        }

        impl From<$type> for Sink {
            #[inline]
            fn from(memory: $type) -> Self {
                Self { memory: Memory::$variant(memory), id: 0 }
            }
        }
    )*};
}

operands!(Buffer => One, Vec<Buffer> => Many, SharedSlice => Shared);

/// Registered memory that a [`QueuePairHandle`](crate::QueuePairHandle) takes for a request, and
/// returns afterwards.
#[cfg(feature = "tokio")]
#[expect(private_bounds, reason = "it seals the trait")]
pub trait LocalMemory: FromCompletion + Into<Source<'static>> + Send {}

#[cfg(feature = "tokio")]
pub(in crate::api) trait FromCompletion {
    /// Takes the memory out of the completion of a request that was built from a `Self`.
    fn from_completion(completion: crate::api::Completion) -> Self;
}

macro_rules! local_memory {
    ($($type:ty => $variant:ident),*) => {$(
        #[cfg(feature = "tokio")]
        impl LocalMemory for $type {}

        #[cfg(feature = "tokio")]
        impl FromCompletion for $type {
            fn from_completion(completion: crate::api::Completion) -> Self {
                match completion.into_memory() {
                    Memory::$variant(memory) => memory,
                    _ => unreachable!("a completion returns the memory of its request"),
                }
            }
        }
    )*};
}

local_memory!(Buffer => One, Vec<Buffer> => Many, FrozenBuffer => Frozen, SharedSlice => Shared);
