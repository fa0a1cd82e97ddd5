//! Touching registered memory: the only place where the device follows a program's pointers.
//!
//! A checked key is the proof that the memory is there. By registering a range the program promised
//! to keep it mapped, and a pin keeps `ibv_dereg_mr` from returning.

use std::sync::atomic::AtomicU64;

use arrayvec::ArrayVec;

use super::dma::DmaTarget;
use crate::device::arena::ProcessView;
use crate::device::arena::pins::{ALL_KEYS, Pin};
use crate::model::{
    Access, Backing, Fault, KeyFault, KeyProblem, KeyUse, MAX_SGE, Qpn, Refusal, Remote, Sge, Side,
};
use crate::os::memory::{CopyError, Protection};
use crate::os::pages;
use crate::os::span::{Bytes, Sink, Source, Span};

/// The most bytes that move under one lock or pin.
pub const CHUNK: u32 = 1 << 20;

/// What a null region reads as.
static ZEROS: [AtomicU64; CHUNK as usize / 8] = [const { AtomicU64::new(0) }; _];
/// Where writes to a null region go.
static DRAIN: [AtomicU64; CHUNK as usize / 8] = [const { AtomicU64::new(0) }; _];

/// Whose keys a list has.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    pub pd: u32,
    pub qpn: Qpn,
}

impl Scope {
    #[inline]
    pub fn local(self, sge: Sge, needs: Access) -> KeyUse {
        KeyUse {
            key: sge.lkey,
            side: Side::Local,
            address: sge.addr,
            len: sge.length,
            needs,
            pd: self.pd,
            qpn: self.qpn,
        }
    }

    #[inline]
    pub fn remote(self, remote: Remote, len: u32, needs: Access) -> KeyUse {
        KeyUse {
            key: remote.rkey,
            side: Side::Remote,
            address: remote.address,
            len,
            needs,
            pd: self.pd,
            qpn: self.qpn,
        }
    }
}

/// Why checked memory could not be used after all.
#[derive(Clone, Copy, Debug)]
pub enum AccessError {
    Busy,
    Key(KeyFault),
    Copy(CopyError),
}

/// A checked range of a host's memory, whose key is pinned.
pub struct Pinned<'a> {
    host: ProcessView<'a>,
    wanted: KeyUse,
    backing: Backing,
    _pin: Pin<'a>,
}

impl<'a> ProcessView<'a> {
    #[inline]
    pub fn open(self, wanted: KeyUse) -> Result<Pinned<'a>, AccessError> {
        let pin = self.pin(wanted.key.id()).map_err(|_| AccessError::Busy)?;
        let backing = self.check_key(&wanted).map_err(AccessError::Key)?;
        Ok(Pinned {
            host: self,
            wanted,
            backing,
            _pin: pin,
        })
    }

    /// Calls `use_bytes` with a list in this process's memory: to read, or if `W` to write.
    /// The list has at most [`CHUNK`] bytes.
    #[inline]
    pub fn with_list<const W: bool, T>(
        self,
        scope: Scope,
        list: impl Iterator<Item = Sge>,
        use_bytes: impl FnOnce(Bytes<'_, W>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let _pin = self.pin(ALL_KEYS)?;
        let mut spans = ArrayVec::<_, MAX_SGE>::new();
        for sge in list {
            // SAFETY: the pin outlives the span.
            spans.push(unsafe { self.span(scope, sge) }?);
        }
        use_bytes(Bytes::new(&spans))
    }

    /// As [`ProcessView::with_list`], for the usual list of one piece.
    #[inline(always)]
    pub fn with_piece<const W: bool, T>(
        self,
        scope: Scope,
        sge: Sge,
        use_bytes: impl FnOnce(Bytes<'_, W>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let _pin = self.pin(ALL_KEYS)?;
        // SAFETY: the pin outlives the span.
        use_bytes(unsafe { self.span(scope, sge) }?.bytes())
    }

    /// # Safety
    /// The key stays pinned for as long as the span is used.
    #[inline(always)]
    unsafe fn span<const W: bool>(self, scope: Scope, sge: Sge) -> Result<Span<'a, W>, Fault> {
        assert!(self.memory.is_own());
        let wanted = scope.local(
            sge,
            if W {
                Access::LOCAL_WRITE
            } else {
                Access::empty()
            },
        );
        let backing = self.check_key(&wanted).map_err(Fault::LocalKey)?;
        Ok(
            match self
                .address(&wanted, backing, 0, sge.length, W)
                .map_err(Fault::LocalKey)?
            {
                // SAFETY: the key was checked for this range and this direction.
                Some(address) => unsafe { Span::new(address, sge.length) },
                // SAFETY: it is cut to the length of the array, whose atomics may be written.
                None => unsafe {
                    let void = if W { &DRAIN } else { &ZEROS };
                    Span::new(
                        void.as_ptr().expose_provenance() as u64,
                        sge.length.min(CHUNK),
                    )
                },
            },
        )
    }

    /// The address of `len` bytes at `offset` of a checked access. A null region has none.
    #[inline(always)]
    fn address(
        &self,
        wanted: &KeyUse,
        backing: Backing,
        offset: u32,
        len: u32,
        write: bool,
    ) -> Result<Option<u64>, KeyFault> {
        match backing {
            Backing::Pages(address) => Ok(Some(address + u64::from(offset))),
            Backing::OnDemand(address) => {
                let address = address + u64::from(offset);
                if self.is_stale(wanted, address, len) {
                    return Ok(None);
                }
                // The kernel checks another process's pages as it copies.
                if self.memory.is_own() && pages::check(address, len.into(), write).is_err() {
                    return Err(wanted.fault(KeyProblem::Unmapped));
                }
                Ok(Some(address))
            }
            Backing::Null => Ok(None),
        }
    }
}

impl Pinned<'_> {
    /// The address in the host of the first byte, which tells one word from another.
    pub fn identity(&self) -> u64 {
        match self.backing {
            Backing::Pages(address) | Backing::OnDemand(address) => address,
            Backing::Null => 0,
        }
    }

    #[inline]
    pub fn write(&self, offset: u32, from: Source<'_>) -> Result<(), AccessError> {
        let changes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        assert!(self.wanted.needs.intersects(changes));
        let Some(address) = self.address(offset, from.len(), true)? else {
            return Ok(());
        };
        // SAFETY: `address` has checked that the bytes lie in the pinned range, which is writable.
        unsafe { self.host.dma_write(&self.target(offset, address), from) }
            .map_err(|error| self.failed(error))
    }

    #[inline]
    pub fn read(&self, offset: u32, to: Sink<'_>) -> Result<(), AccessError> {
        let Some(address) = self.address(offset, to.len(), false)? else {
            return Ok(());
        };
        // SAFETY: `address` has checked that the bytes lie in the pinned range.
        unsafe { self.host.dma_read(&self.target(offset, address), to) }
            .map_err(|error| self.failed(error))
    }

    #[inline(always)]
    fn target(&self, offset: u32, address: u64) -> DmaTarget<'_> {
        DmaTarget {
            wanted: &self.wanted,
            offset,
            address,
            is_mappable: matches!(self.backing, Backing::Pages(_)),
            protection: self.protection(),
        }
    }

    #[inline(always)]
    fn address(&self, offset: u32, len: usize, write: bool) -> Result<Option<u64>, AccessError> {
        assert!(offset as usize + len <= self.wanted.len as usize);
        self.host
            .address(&self.wanted, self.backing, offset, len as u32, write)
            .map_err(AccessError::Key)
    }

    #[inline]
    fn protection(&self) -> Protection {
        if let Backing::OnDemand(_) = self.backing {
            Protection::Obeyed
        } else {
            Protection::Ignored
        }
    }

    fn failed(&self, error: CopyError) -> AccessError {
        match error {
            CopyError::Unmapped => AccessError::Key(self.wanted.fault(KeyProblem::Unmapped)),
            other => AccessError::Copy(other),
        }
    }
}
