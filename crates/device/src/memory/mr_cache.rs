//! MR caches: a key's check, kept for the next request that has the same key.
//!
//! A cache is only ever filled by the full check, and is void once its key's slot has changed. It says
//! nothing about a refusal: the caller then takes the slow path, which names the cause.

use std::sync::Arc;

use super::access::Scope;
use crate::arena::ProcessView;
use crate::arena::keys::KeySlot;
use crate::arena::pins::{ALL_KEYS, Lease, Peg, Pin};
use softverbs_model::{Access, Backing, Key, KeyUse, RemoteAddress};
use softverbs_os::arena::{Arena, ArenaRef, prefetch_to_write};

use softverbs_os::rseq::{Permit, RseqThread};
use softverbs_os::span::Span;

/// Good for one kind of access to one region of pages, or if `IN_VIEW` to those of them that this
/// process maps.
pub struct MrCache<const IN_VIEW: bool = false> {
    slot: ArenaRef<KeySlot>,
    generation: u32,
    key: Key,
    pd: u32,
    start: u64,
    len: u64,
    /// Where `start` is in the host's memory, or in our view of it.
    address: u64,
}

impl<const IN_VIEW: bool> MrCache<IN_VIEW> {
    /// One that admits nothing yet.
    pub fn new(arena: &Arc<Arena>) -> Self {
        Self {
            slot: ArenaRef::new(arena, Arena::header),
            generation: 0,
            key: Key::default(),
            pd: 0,
            start: 0,
            len: 0,
            address: 0,
        }
    }

    /// The address of the bytes that `wanted` names, unless there are none. The answer holds for as
    /// long as the key is pinned.
    #[inline(always)]
    pub fn admit<'a>(
        &mut self,
        host: impl FnOnce() -> ProcessView<'a>,
        wanted: impl Fn() -> KeyUse,
    ) -> Option<u64> {
        if !self.is_for(&wanted()) {
            self.renew(host(), wanted())?;
        }
        self.locate(&wanted())
    }

    #[inline(always)]
    fn is_for(&self, wanted: &KeyUse) -> bool {
        wanted.key == self.key && wanted.pd == self.pd && self.slot.generation() == self.generation
    }

    #[inline(always)]
    fn locate(&self, wanted: &KeyUse) -> Option<u64> {
        let offset = wanted.address.wrapping_sub(self.start);
        (offset < self.len && u64::from(wanted.len).wrapping_sub(1) < self.len - offset)
            .then(|| self.address + offset)
    }

    #[cold]
    #[inline(never)]
    fn renew(&mut self, host: ProcessView<'_>, wanted: KeyUse) -> Option<()> {
        self.len = 0;
        self.key = Key::default();
        let line = host.key_line(wanted.key);
        self.slot.move_to(|arena| arena.get(line))?;
        // Read first: what changes after this has a later generation.
        self.generation = self.slot.generation();
        let region = host.region(wanted.key)?;
        let (Backing::Pages(first), Ok(Backing::Pages(asked))) =
            (region.backing, region.check(&wanted))
        else {
            return None;
        };
        // An invalidation waits only for those who have pinned its window by its id.
        (IN_VIEW || region.lkey.is_some()).then_some(())?;
        let (pages, address) = match IN_VIEW {
            true => host.page_file()?.view(self.slot.shared(), asked)?,
            false => (first..first.checked_add(region.len)?, first),
        };
        (self.key, self.pd, self.address) = (wanted.key, wanted.pd, address);
        self.start = region.start.wrapping_add(pages.start.wrapping_sub(first));
        self.len = pages.end - pages.start;
        Some(())
    }
}

/// For this process's own buffers: to read them, or if `W` to write them.
pub struct LocalMrCache<const W: bool> {
    lease: Option<Lease>,
    pass: MrCache,
    peg: Peg,
    /// How often the peg has been used.
    uses: u32,
}

impl<const W: bool> LocalMrCache<W> {
    /// It asks for a lease after so many uses. Leases are few, and make each deregistration dearer.
    const BUSY: u32 = if cfg!(test) { 1 } else { 256 };

    /// `host` is this process, and `arena` its arena.
    pub fn new(host: ProcessView<'_>, arena: &Arc<Arena>) -> Self {
        assert!(host.memory.is_own() && std::ptr::eq(host.arena, &**arena));
        Self {
            lease: None,
            pass: MrCache::new(arena),
            peg: Peg::new(arena),
            uses: 0,
        }
    }

    /// Pins and checks an access. All accesses of one cache must be of one kind.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        host: impl Fn() -> ProcessView<'a>,
        wanted: impl Fn() -> KeyUse,
    ) -> Option<Buffer<'_, W>> {
        if self.lease.is_none() {
            self.uses = self.uses.wrapping_add(1);
            if self.uses.is_multiple_of(Self::BUSY) {
                self.lease = Lease::new(self.pass.slot.arena());
            }
        }
        assert_eq!(W, !wanted().needs.is_empty());
        let (pin, address) = 'pinned: {
            if let Some(lease) = &mut self.lease {
                let pin = lease.pin();
                if self.pass.is_for(&wanted()) {
                    break 'pinned (pin, self.pass.locate(&wanted())?);
                }
            }
            (self.peg.pin(ALL_KEYS)?, self.pass.admit(host, &wanted)?)
        };
        Some(Buffer {
            // SAFETY: the key was checked in our own arena for this range and this direction, and the
            // span is only lent out for as long as the pin lasts.
            span: unsafe { Span::new(address, wanted().len) },
            _pin: Some(pin),
        })
    }
}

/// For writes to pages that a peer shares.
pub struct RemoteMrCache {
    pass: MrCache<true>,
}

impl RemoteMrCache {
    /// `arena` is the peer's.
    pub fn new(arena: &Arc<Arena>) -> Self {
        Self {
            pass: MrCache::new(arena),
        }
    }

    /// Starts to take the line that a write to `to` will change, if its key is the last one.
    #[inline(always)]
    pub fn prepare(&self, to: RemoteAddress) {
        let ours = self
            .pass
            .address
            .wrapping_add(to.address.wrapping_sub(self.pass.start));
        prefetch_to_write(std::ptr::without_provenance::<u8>(ours as usize));
    }

    /// Our address of the bytes, if they lie on shared pages and may be written.
    #[inline(always)]
    pub fn locate<'a>(
        &mut self,
        host: impl FnOnce() -> ProcessView<'a>,
        scope: Scope,
        to: RemoteAddress,
        len: u32,
    ) -> Option<u64> {
        self.pass.admit(
            host,
            #[inline(always)]
            || scope.remote(to, len, Access::REMOTE_WRITE),
        )
    }

    /// Writes to what [`RemoteMrCache::locate`] has just found, if the key is still the same. It is
    /// pinned for as long as `permit` holds.
    #[inline(always)]
    pub fn write(
        &self,
        permit: Permit<'_>,
        sequences: RseqThread,
        scope: Scope,
        to: RemoteAddress,
        bytes: Span<'_, false>,
    ) -> Option<()> {
        let wanted = scope.remote(to, bytes.len() as u32, Access::REMOTE_WRITE);
        let address = self
            .pass
            .locate(&wanted)
            .filter(|_| self.pass.is_for(&wanted))?;
        // SAFETY: the range lies in a view, which stays mapped for as long as the peer is borrowed.
        let to = unsafe { Span::new(address, wanted.len) };
        bytes.land_revocably(to, sequences, permit).ok()
    }
}

/// Bytes of the program's, with the pin that keeps them registered if they need one.
pub struct Buffer<'a, const W: bool> {
    span: Span<'a, W>,
    _pin: Option<Pin<'a>>,
}

impl<'a, const W: bool> Buffer<'a, W> {
    #[inline(always)]
    pub fn unregistered(span: Span<'a, W>) -> Self {
        Self { span, _pin: None }
    }

    #[inline(always)]
    pub fn span(&self) -> Span<'_, W> {
        self.span
    }
}
