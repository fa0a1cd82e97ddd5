//! MR caches: a key's check, kept for the next request that has the same key.
//!
//! A cache is only ever filled by the full check, and is void once its key's slot has changed. It says
//! nothing about a refusal: the caller then takes the slow path, which names the cause.

use std::sync::Arc;

use super::access::KeyScope;
use crate::arena::ProcessView;
use crate::arena::keys::KeySlot;
use crate::arena::pins::{ALL_KEYS, Pin, QueuePin, ThreadPin};
use softverbs_model::{Access, Backing, Key, KeyUse, RemoteAddress};
use softverbs_os::arena::{Arena, ArenaRef, prefetch_to_write};

use softverbs_os::rseq::{Permit, RseqThread};
use softverbs_os::span::Span;

/// The cached check of one kind of access to one MR, or if `IN_VIEW` to those of its pages that this
/// process maps.
pub struct MrCache<const IN_VIEW: bool = false> {
    slot: ArenaRef<KeySlot>,
    generation: u32,
    key: Key,
    pd: u32,
    start: u64,
    len: u64,
    /// The address of `start` in the owner's memory, or in our mapping of it.
    address: u64,
}

impl<const IN_VIEW: bool> MrCache<IN_VIEW> {
    /// An empty cache.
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
        view: impl FnOnce() -> ProcessView<'a>,
        wanted: impl Fn() -> KeyUse,
    ) -> Option<u64> {
        if !self.is_for(&wanted()) {
            self.renew(view(), wanted())?;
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
    fn renew(&mut self, view: ProcessView<'_>, wanted: KeyUse) -> Option<()> {
        self.len = 0;
        self.key = Key::default();
        let line = view.key_line(wanted.key);
        self.slot.move_to(|arena| arena.get(line))?;
        // The generation is read first, so that any change after this read invalidates the cache.
        self.generation = self.slot.generation();
        let region = view.region(wanted.key)?;
        let (Backing::Pages(first), Ok(Backing::Pages(asked))) =
            (region.backing, region.check(&wanted))
        else {
            return None;
        };
        // An invalidation waits only for those who have pinned its window by its id.
        (IN_VIEW || region.lkey.is_some()).then_some(())?;
        let (pages, address) = match IN_VIEW {
            true => view.page_file()?.view(self.slot.shared(), asked)?,
            false => (first..first.checked_add(region.len)?, first),
        };
        (self.key, self.pd, self.address) = (wanted.key, wanted.pd, address);
        self.start = region.start.wrapping_add(pages.start.wrapping_sub(first));
        self.len = pages.end - pages.start;
        Some(())
    }
}

/// The MR cache for this process's own buffers: to read them, or if `W` to write them.
pub struct LocalMrCache<const W: bool> {
    queue_pin: Option<QueuePin>,
    cache: MrCache,
    thread_pin: ThreadPin,
    /// How often `thread_pin` has been used.
    uses: u32,
}

impl<const W: bool> LocalMrCache<W> {
    /// It asks for a [`QueuePin`] after this many uses. Those are few, and make each deregistration
    /// slower.
    const BUSY: u32 = if cfg!(test) { 1 } else { 256 };

    /// `view` is this process, and `arena` its arena.
    pub fn new(view: ProcessView<'_>, arena: &Arc<Arena>) -> Self {
        assert!(view.memory.is_own() && std::ptr::eq(view.arena, &**arena));
        Self {
            queue_pin: None,
            cache: MrCache::new(arena),
            thread_pin: ThreadPin::new(arena),
            uses: 0,
        }
    }

    /// Pins and checks an access. All accesses of one cache must be of one kind.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        view: impl Fn() -> ProcessView<'a>,
        wanted: impl Fn() -> KeyUse,
    ) -> Option<Buffer<'_, W>> {
        if self.queue_pin.is_none() {
            self.uses = self.uses.wrapping_add(1);
            if self.uses.is_multiple_of(Self::BUSY) {
                self.queue_pin = QueuePin::new(self.cache.slot.arena());
            }
        }
        assert_eq!(W, !wanted().needs.is_empty());
        let (pin, address) = 'pinned: {
            if let Some(queue_pin) = &mut self.queue_pin {
                let pin = queue_pin.pin();
                if self.cache.is_for(&wanted()) {
                    break 'pinned (pin, self.cache.locate(&wanted())?);
                }
            }
            (
                self.thread_pin.pin(ALL_KEYS)?,
                self.cache.admit(view, &wanted)?,
            )
        };
        Some(Buffer {
            // SAFETY: the key was checked in our own arena for this range and this direction, and the
            // span is only lent out for as long as the pin lasts.
            span: unsafe { Span::new(address, wanted().len) },
            _pin: Some(pin),
        })
    }
}

/// The MR cache for writes to pages that a peer shares.
pub struct RemoteMrCache {
    cache: MrCache<true>,
}

impl RemoteMrCache {
    /// `arena` is the peer's.
    pub fn new(arena: &Arc<Arena>) -> Self {
        Self {
            cache: MrCache::new(arena),
        }
    }

    /// Prefetches the cache line that a write to `to` will change, if its key is the cached one.
    #[inline(always)]
    pub fn prepare(&self, to: RemoteAddress) {
        let ours = self
            .cache
            .address
            .wrapping_add(to.address.wrapping_sub(self.cache.start));
        prefetch_to_write(std::ptr::without_provenance::<u8>(ours as usize));
    }

    /// Our address of the bytes, if they lie on shared pages and may be written.
    #[inline(always)]
    pub fn locate<'a>(
        &mut self,
        view: impl FnOnce() -> ProcessView<'a>,
        scope: KeyScope,
        to: RemoteAddress,
        len: u32,
    ) -> Option<u64> {
        self.cache.admit(
            view,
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
        rseq: RseqThread,
        scope: KeyScope,
        to: RemoteAddress,
        bytes: Span<'_, false>,
    ) -> Option<()> {
        let wanted = scope.remote(to, bytes.len() as u32, Access::REMOTE_WRITE);
        let address = self
            .cache
            .locate(&wanted)
            .filter(|_| self.cache.is_for(&wanted))?;
        // SAFETY: the range lies in a view, which stays mapped for as long as the peer is borrowed.
        let to = unsafe { Span::new(address, wanted.len) };
        bytes.write_revocably(to, rseq, permit).ok()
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
