//! Shared memory that grows by segments that never move.
//!
//! An arena is a memfd. Each segment is as large as all before it together, and is mapped on first use.
//! Positions in an arena are [`LineIndex`] numbers, never pointers, and each is checked before it is
//! used.
//!
//! A forked child does not inherit the mappings (`MADV_DONTFORK`), so it must not access an inherited
//! arena. The C API and the Rust API refuse calls on inherited objects.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;

use super::{Doing, Fd, ForkGeneration, check_file_size, no_mlock};
use softverbs_model::Result;

/// The size of a cache line, which is the unit of an arena.
pub const LINE: usize = 64;
/// The first segment holds `2^FIRST` bytes.
const FIRST: u32 = 24;
/// Enough segments for every `LineIndex`.
const SEGMENTS: usize = 15;
const MAP_A_PEER: &str = "map a peer's shared memory";

/// A position in an arena, in cache lines. The header is at 0, so in a link 0 means "none".
pub type LineIndex = u32;

/// A type that can live in an arena.
///
/// Any bytes are a valid value. By convention each field is an atomic, since another process may
/// change it at any time.
pub trait Shareable: zerocopy::FromBytes + Sync {}

impl<T: zerocopy::FromBytes + Sync> Shareable for T {}

/// Starts to fetch the cache line of `value`, which another core has probably written.
#[inline]
pub fn prefetch<T>(value: *const T) {
    // SAFETY: a prefetch changes nothing that a program can observe.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
}

/// As [`prefetch`], for a line that this core is going to write.
#[inline]
pub fn prefetch_to_write<T>(value: *const T) {
    // SAFETY: a prefetch changes nothing that a program can observe.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
}

/// Aligns `T` to 128 bytes to avoid false sharing. CPUs prefetch cache lines in adjacent pairs.
#[derive(Debug, Default, zerocopy::FromBytes)]
#[repr(C, align(128))]
pub struct CachePadded<T>(T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// One process's view of an arena.
#[derive(Debug)]
pub struct Arena {
    file: Fd,
    segments: [AtomicPtr<u8>; SEGMENTS],
    generation: ForkGeneration,
}

/// The index, first byte and length of the segment that holds byte `offset`.
#[inline]
fn segment_of(offset: usize) -> (usize, usize, usize) {
    let index = (usize::BITS - (offset >> FIRST).leading_zeros()) as usize;
    let end = 1 << FIRST << index;
    let start = (end >> 1) & !((1 << FIRST) - 1);
    (index, start, end - start)
}

impl Arena {
    pub fn create() -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Fd::open(|| rustix::fs::memfd_create("softverbs", flags))
            .doing("create shared memory")?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).doing("seal shared memory")?;
        let arena = Self::unmapped(file);
        arena.extend_over(0)?;
        Ok(arena)
    }

    /// Maps an arena that a peer sent. The file must be sealed against shrinking, or the peer could
    /// make our accesses raise `SIGBUS`.
    pub fn attach(file: Fd) -> Result<Self> {
        let sealed =
            rustix::fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let arena = Self::unmapped(file);
        let mapped = if sealed {
            arena.map(0)
        } else {
            Err(Errno::BADF)
        };
        mapped.doing(MAP_A_PEER)?;
        Ok(arena)
    }

    fn unmapped(file: Fd) -> Self {
        Self {
            file,
            segments: Default::default(),
            generation: ForkGeneration::current(),
        }
    }

    pub fn file(&self) -> &Fd {
        &self.file
    }

    /// Extends the file to include the segment that holds byte `offset`, and maps that segment.
    pub fn extend_over(&self, offset: usize) -> Result<()> {
        let (index, start, len) = segment_of(offset);
        let end = (start + len) as u64;
        let extend = || {
            if index >= SEGMENTS || check_file_size(end).is_err() {
                return Err(Errno::NOMEM);
            }
            if self.segments[index].load(Acquire).is_null() {
                // The seal makes this fail if the file is longer already. `map` checks the length.
                let _ = rustix::fs::ftruncate(&self.file, end);
                self.map(offset)?;
            }
            Ok(())
        };
        extend().doing("grow shared memory")
    }

    /// Maps the segments that the arena's owner has added since it was attached.
    pub fn map_all(&self) -> Result<()> {
        let size = rustix::fs::fstat(&self.file).map_or(0, |file| file.st_size as usize);
        for (index, segment) in self.segments.iter().enumerate().skip(1) {
            let start = 1 << FIRST << (index - 1);
            if 2 * start <= size && segment.load(Acquire).is_null() {
                self.map(start).doing(MAP_A_PEER)?;
            }
        }
        Ok(())
    }

    /// Checks that there is address space for another arena.
    pub fn check_room() -> Result<()> {
        no_mlock::check_room(1 << FIRST).doing(MAP_A_PEER)
    }

    /// Gives the pages of a range back to the system. They read as zeros afterwards.
    pub(super) fn discard(&self, offset: usize, len: usize) -> bool {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, punch, offset as u64, len as u64).is_ok()
    }

    #[cold]
    fn map(&self, offset: usize) -> rustix::io::Result<NonNull<u8>> {
        let (index, start, len) = segment_of(offset);
        if (rustix::fs::fstat(&self.file)?.st_size as usize) < start + len {
            return Err(Errno::NOMEM);
        }
        let new = no_mlock::map_shared(&self.file, start as u64, len)?;
        let published =
            self.segments[index].compare_exchange(null_mut(), new.cast(), AcqRel, Acquire);
        if published.is_err() {
            // SAFETY: another thread has published its mapping first, so nothing refers to ours.
            let _ = unsafe { rustix::mm::munmap(new, len) };
        }
        NonNull::new(published.err().unwrap_or(new.cast())).ok_or(Errno::NOMEM)
    }

    /// The `count` values from `line` on, if they lie in one segment of the arena.
    #[inline(always)]
    pub fn slice<T: Shareable>(&self, line: LineIndex, count: usize) -> Option<&[T]> {
        let (offset, bytes) = (line as usize * LINE, count.checked_mul(size_of::<T>())?);
        if !offset.is_multiple_of(align_of::<T>()) {
            return None;
        }
        // Most processes never outgrow the first segment, which is always mapped.
        let first = match offset.checked_add(bytes)? <= 1 << FIRST {
            true => self.segments[0].load(Relaxed).wrapping_add(offset),
            false => self.locate(offset, bytes)?.as_ptr(),
        };
        // SAFETY: the range lies in a mapping that lasts as long as `self`, of a file that cannot
        // shrink. It is aligned, and `Shareable` types are valid whatever the bytes are.
        Some(unsafe { std::slice::from_raw_parts(first.cast(), count) })
    }

    #[cold]
    fn locate(&self, offset: usize, bytes: usize) -> Option<NonNull<u8>> {
        let (index, start, len) = segment_of(offset);
        let base =
            NonNull::new(self.segments[index].load(Acquire)).or_else(|| self.map(offset).ok())?;
        NonNull::new(base.as_ptr().wrapping_add(offset - start))
            .filter(|_| bytes <= start + len - offset)
    }

    /// The value at `line`. There is none at line 0 or outside the arena.
    #[inline(always)]
    pub fn get<T: Shareable>(&self, line: LineIndex) -> Option<&T> {
        if line == 0 {
            None
        } else {
            self.slice(line, 1)?.first()
        }
    }

    /// The value at the start of the arena.
    #[inline]
    pub fn header<T: Shareable>(&self) -> &T {
        const { assert!(size_of::<T>() <= 1 << FIRST) };
        // SAFETY: both constructors map the first segment, and the rest is as in `slice`.
        unsafe { &*self.segments[0].load(Relaxed).cast() }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        for (index, segment) in self.segments.iter_mut().enumerate() {
            let base = *segment.get_mut();
            if !base.is_null() {
                // SAFETY: `map` made this mapping, and every reference into it borrowed `self`.
                let _ = unsafe {
                    rustix::mm::munmap(base.cast(), 1 << FIRST << index.saturating_sub(1))
                };
            }
        }
    }
}

/// A reference into an arena, whose bounds have been checked once. It keeps the arena mapped.
pub struct ArenaRef<T: ?Sized> {
    value: NonNull<T>,
    arena: Arc<Arena>,
}

// SAFETY: an `ArenaRef` is equivalent to a `&T` and an `Arc<Arena>`, which are `Send` if `T` is `Sync`.
unsafe impl<T: ?Sized + Sync> Send for ArenaRef<T> {}
// SAFETY: a shared `ArenaRef` gives only `&T` and `&Arc<Arena>`.
unsafe impl<T: ?Sized + Sync> Sync for ArenaRef<T> {}

impl<T: ?Sized> ArenaRef<T> {
    pub fn new(arena: &Arc<Arena>, find: impl FnOnce(&Arena) -> &T) -> Self {
        Self {
            value: find(arena).into(),
            arena: Arc::clone(arena),
        }
    }

    pub fn find(arena: &Arc<Arena>, find: impl FnOnce(&Arena) -> Option<&T>) -> Option<Self> {
        Some(Self {
            value: find(arena)?.into(),
            arena: Arc::clone(arena),
        })
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// Points this at another value in the same arena, if `find` returns one.
    pub fn move_to(&mut self, find: impl FnOnce(&Arena) -> Option<&T>) -> Option<()> {
        find(&self.arena).map(|value| self.value = value.into())
    }
}

impl<T: ?Sized> std::ops::Deref for ArenaRef<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `find` returned a reference that lives as long as the arena, which `self` keeps
        // alive.
        unsafe { self.value.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    const SECOND: LineIndex = (1 << FIRST) / LINE as LineIndex;

    #[test]
    fn a_peer_sees_segments_that_were_added_after_it_attached() {
        let own = Arena::create().unwrap();
        let peer = Arena::attach(own.file().duplicate().unwrap()).unwrap();
        assert!(peer.get::<AtomicU64>(SECOND).is_none());
        own.extend_over(1 << FIRST).unwrap();
        own.get::<AtomicU64>(SECOND).unwrap().store(7, Relaxed);
        assert_eq!(peer.get::<AtomicU64>(SECOND).unwrap().load(Relaxed), 7);
    }

    #[test]
    fn places_outside_the_arena_are_refused() {
        let arena = Arena::create().unwrap();
        assert!(arena.slice::<AtomicU64>(SECOND - 1, 8).is_some());
        assert!(arena.slice::<AtomicU64>(SECOND - 1, 9).is_none());
        assert!(arena.slice::<AtomicU64>(1, usize::MAX).is_none());
        assert!(arena.get::<AtomicU64>(LineIndex::MAX).is_none());
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = Fd::open(|| rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC)).unwrap();
        rustix::fs::ftruncate(&file, 1 << FIRST).unwrap();
        assert!(Arena::attach(file).is_err());
    }
}
