//! Touching registered memory: the only place where the device follows a program's pointers.
//!
//! A checked key is the proof that the memory is there. A pin keeps `ibv_dereg_mr` from returning, and
//! the program's `munmap` and its like from going on.

use std::sync::atomic::AtomicU64;

use arrayvec::ArrayVec;

use super::dma::DmaTarget;
use crate::arena::ProcessView;
use crate::arena::pins::{ALL_KEYS, Pin};
use softverbs_model::{
    Access, Backing, CompletionError, DeliveryError, Key, KeyError, KeyKind, KeyProblem, KeyUse,
    MAX_SGE, Qpn, RemoteAddress, Sge,
};
use softverbs_os::memory::{CopyError, Protection};
use softverbs_os::pages;
use softverbs_os::protection_keys::{self, AllKeysAllowed};
use softverbs_os::span::{GatherList, ScatterList, Span, SpanList};

/// The most bytes that move under one lock or pin.
pub const CHUNK: u32 = 1 << 20;

/// What a null region reads as.
static ZEROS: [AtomicU64; CHUNK as usize / 8] = [const { AtomicU64::new(0) }; _];
/// Where writes to a null region go.
static DRAIN: [AtomicU64; CHUNK as usize / 8] = [const { AtomicU64::new(0) }; _];

/// The PD and the QP that the keys of a request are checked against.
#[derive(Clone, Copy, Debug)]
pub struct KeyScope {
    pub pd: u32,
    pub qpn: Qpn,
}

impl KeyScope {
    #[inline]
    pub fn local(self, sge: Sge, needs: Access) -> KeyUse {
        KeyUse {
            key: sge.lkey,
            side: KeyKind::Local,
            address: sge.addr,
            len: sge.length,
            needs,
            pd: self.pd,
            qpn: self.qpn,
        }
    }

    #[inline]
    pub fn remote(self, remote: RemoteAddress, len: u32, needs: Access) -> KeyUse {
        KeyUse {
            key: remote.rkey,
            side: KeyKind::Remote,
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
    Key(KeyError),
    Copy(CopyError),
}

/// A checked range of a process's memory. The check holds for as long as its key stays pinned.
pub(super) struct Checked<'a> {
    view: ProcessView<'a>,
    wanted: KeyUse,
    backing: Backing,
}

/// A checked range of a process's memory, whose key is pinned.
pub struct Pinned<'a> {
    range: Checked<'a>,
    _pin: Pin<'a>,
}

impl<'a> ProcessView<'a> {
    #[inline]
    pub fn open(self, wanted: KeyUse) -> Result<Pinned<'a>, AccessError> {
        let pin = self.pin(wanted.key.id()).map_err(|_| AccessError::Busy)?;
        Ok(Pinned {
            range: self.check(wanted)?,
            _pin: pin,
        })
    }

    #[inline(always)]
    pub(super) fn check(self, wanted: KeyUse) -> Result<Checked<'a>, AccessError> {
        match self.check_key(&wanted).map_err(AccessError::Key)? {
            Backing::Moving(_) => Err(AccessError::Busy),
            backing => Ok(Checked {
                view: self,
                wanted,
                backing,
            }),
        }
    }

    /// Calls `use_bytes` with a list in this process's memory: to read, or if `W` to write.
    /// The list has at most [`CHUNK`] bytes. The spans may be those of a bounce buffer.
    #[inline]
    pub fn with_list<const W: bool, T>(
        self,
        scope: KeyScope,
        mut list: impl Iterator<Item = Sge>,
        use_bytes: impl FnOnce(SpanList<'_, W>) -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        let pin = self.pin(ALL_KEYS)?;
        let mut spans = ArrayVec::<_, MAX_SGE>::new();
        let mut seen = ArrayVec::<_, MAX_SGE>::new();
        while let Some(sge) = list.next() {
            seen.push(sge);
            // SAFETY: the pin outlives the span.
            let Some(span) = unsafe { self.span(scope, sge) }? else {
                seen.extend(list);
                return self.with_bounce_buffer(pin, scope, &seen, use_bytes);
            };
            spans.push(span);
        }
        use_bytes(SpanList::new(&spans))
    }

    /// As [`ProcessView::with_list`], for the usual list of one piece.
    #[inline(always)]
    pub fn with_piece<const W: bool, T>(
        self,
        scope: KeyScope,
        sge: Sge,
        use_bytes: impl FnOnce(SpanList<'_, W>) -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        let pin = self.pin(ALL_KEYS)?;
        // SAFETY: the pin outlives the span.
        match unsafe { self.span(scope, sge) }? {
            Some(span) => use_bytes(span.bytes()),
            None => self.with_bounce_buffer(pin, scope, &[sge], use_bytes),
        }
    }

    /// The bytes of `sge`, or `None` if the region's pages are not where they were registered, or may have a
    /// protection key.
    ///
    /// # Safety
    /// The key stays pinned for as long as the span is used.
    #[inline(always)]
    unsafe fn span<const W: bool>(
        self,
        scope: KeyScope,
        sge: Sge,
    ) -> Result<Option<Span<'a, W>>, CompletionError> {
        assert!(self.memory.is_own());
        let wanted = scope.local(sge, Access::local(W));
        let (address, len) = match self.check_key(&wanted).map_err(CompletionError::LocalKey)? {
            Backing::Pages(address) => (address, sge.length),
            Backing::OnDemand(_) if protection_keys::are_in_use() => return Ok(None),
            Backing::OnDemand(address) => {
                (self.fault_in(&wanted, address, sge.length.into(), W))
                    .map_err(CompletionError::LocalKey)?;
                (address, sge.length)
            }
            Backing::Null => {
                let void = if W { &DRAIN } else { &ZEROS };
                let address = void.as_ptr().expose_provenance() as u64;
                (address, sge.length.min(CHUNK))
            }
            Backing::Extents(_) | Backing::Moving(_) => return Ok(None),
        };
        // SAFETY: the key was checked for this range and this direction. The range of a null region is
        // cut to the length of an array, whose atomics may be written.
        Ok(Some(unsafe { Span::new(address, len) }))
    }

    /// Checks on-demand pages. The kernel checks another process's as it copies.
    fn fault_in(&self, wanted: &KeyUse, at: u64, len: u64, write: bool) -> Result<(), KeyError> {
        match self.memory.is_own() && pages::check(at, len, write).is_err() {
            true => Err(wanted.error(KeyProblem::Unmapped)),
            false => Ok(()),
        }
    }
}

impl Pinned<'_> {
    #[inline(always)]
    pub fn key(&self) -> Key {
        self.range.wanted.key
    }

    /// The address of the first byte in the owner's process. It identifies the word of an atomic
    /// operation.
    pub fn identity(&self) -> u64 {
        let Checked {
            view,
            wanted,
            backing,
        } = &self.range;
        match *backing {
            Backing::Pages(address) | Backing::OnDemand(address) => address,
            Backing::Extents(home) | Backing::Moving(home) => (view.extents(wanted.key))
                .and_then(|extents| extents.locate(home..home.wrapping_add(1)))
                .map_or(0, |located| located.address),
            Backing::Null => 0,
        }
    }

    #[inline]
    pub fn write(&self, offset: u32, from: GatherList<'_>) -> Result<(), AccessError> {
        // SAFETY: we have the pin.
        unsafe { self.range.write(offset, from) }
    }

    #[inline]
    pub fn read(&self, offset: u32, to: ScatterList<'_>) -> Result<(), AccessError> {
        // SAFETY: we have the pin.
        unsafe { self.range.read(offset, to) }
    }
}

impl Checked<'_> {
    /// # Safety
    /// The key has been pinned since before the check.
    #[inline(always)]
    pub(super) unsafe fn write(
        &self,
        offset: u32,
        from: GatherList<'_>,
    ) -> Result<(), AccessError> {
        let changes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        assert!(self.wanted.needs.intersects(changes));
        let _rights = self.lift_keys();
        let Some(address) = self.address(offset, from.len(), true)? else {
            return Ok(());
        };
        // SAFETY: `address` has checked that the bytes lie in the pinned range, which is writable.
        let copied = unsafe {
            match self.backing {
                Backing::Extents(_) => {
                    self.view
                        .write_extents(&self.wanted, (offset, address), from)
                }
                _ => self.view.dma_write(&self.target(offset, address), from),
            }
        };
        copied.map_err(|error| self.failed(error))
    }

    /// # Safety
    /// As for [`Checked::write`].
    #[inline(always)]
    pub(super) unsafe fn read(&self, offset: u32, to: ScatterList<'_>) -> Result<(), AccessError> {
        let _rights = self.lift_keys();
        let Some(address) = self.address(offset, to.len(), false)? else {
            return Ok(());
        };
        // SAFETY: `address` has checked that the bytes lie in the pinned range.
        let copied = unsafe {
            match self.backing {
                Backing::Extents(_) => self.view.read_extents(&self.wanted, (offset, address), to),
                _ => self.view.dma_read(&self.target(offset, address), to),
            }
        };
        copied.map_err(|error| self.failed(error))
    }

    /// No extents say which pages of an on-demand region have a protection key, so any may.
    #[inline(always)]
    fn lift_keys(&self) -> Option<AllKeysAllowed> {
        matches!(self.backing, Backing::OnDemand(_)).then(AllKeysAllowed::begin)?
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

    /// The address at which `len` bytes at `offset` were registered. A null region has none.
    #[inline(always)]
    fn address(&self, offset: u32, len: usize, write: bool) -> Result<Option<u64>, AccessError> {
        assert!(offset as usize + len <= self.wanted.len as usize);
        match self.backing.offset(offset.into()) {
            Backing::Pages(address) | Backing::Extents(address) => Ok(Some(address)),
            Backing::OnDemand(address) => {
                let checked = self.view.fault_in(&self.wanted, address, len as u64, write);
                checked.map(|()| Some(address)).map_err(AccessError::Key)
            }
            Backing::Moving(_) => Err(AccessError::Busy),
            Backing::Null => Ok(None),
        }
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
            CopyError::Unmapped => AccessError::Key(self.wanted.error(KeyProblem::Unmapped)),
            other => AccessError::Copy(other),
        }
    }
}
