//! The allocator that serves a thread while it holds the lock of the page map.
//!
//! A signal handler may call `mprotect` or `munmap` while its thread is in `malloc`, so the hooks
//! cannot use `malloc`. Only the holder of the lock allocates blocks, but any thread may free them.

use std::alloc::Layout;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::{PageMap, retained};

/// Each chunk is twice as long as the one before it.
const FIRST_CHUNK: usize = 256 << 10;
const ALIGNMENT: usize = 16;
/// Blocks up to this size come in steps of [`ALIGNMENT`], and larger ones in powers of two.
const SMALL: usize = 1024;

/// The address of each chunk, or 0.
static CHUNKS: [AtomicUsize; 24] = [const { AtomicUsize::new(0) }; _];
/// How many bytes of each chunk have been allocated.
static USED: [AtomicUsize; 24] = [const { AtomicUsize::new(0) }; _];
/// A lock-free stack of free blocks for each size, linked by their first words. Only one thread pops at
/// a time, which rules out the ABA problem.
static FREE: [AtomicPtr<u8>; SMALL / ALIGNMENT + 64] = [const { AtomicPtr::new(null_mut()) }; _];

/// The size of the block for `layout`, and the list of such blocks.
fn class(layout: Layout) -> (usize, &'static AtomicPtr<u8>) {
    match layout.size() {
        size @ ..=SMALL => {
            let steps = size.div_ceil(ALIGNMENT);
            (steps * ALIGNMENT, &FREE[steps])
        }
        size => {
            let size = size.next_power_of_two();
            (size, &FREE[SMALL / ALIGNMENT + size.ilog2() as usize])
        }
    }
}

/// Whether this thread has the lock of the page map.
#[inline]
pub fn is_in_use() -> bool {
    PageMap::existing().is_some_and(PageMap::is_held_here)
}

/// Returns an uninitialised block, or null unless the pool [is in use](is_in_use) by this thread.
#[inline]
pub fn allocate(layout: Layout) -> *mut u8 {
    if layout.align() > ALIGNMENT || !is_in_use() {
        return null_mut();
    }
    let (size, free) = class(layout);
    // SAFETY: a block on the list holds a link, and no other thread takes it off.
    let next =
        |block: *mut u8| (!block.is_null()).then(|| unsafe { block.cast::<*mut u8>().read() });
    (free.fetch_update(Acquire, Acquire, next).ok())
        .or_else(|| cut(size))
        .unwrap_or_default()
}

fn cut(size: usize) -> Option<*mut u8> {
    let has_room = |at: &usize| size <= (FIRST_CHUNK << at) - USED[*at].load(Relaxed);
    let at = (0..CHUNKS.len()).find(has_room)?;
    for (number, chunk) in CHUNKS.iter().enumerate().take(at + 1) {
        if chunk.load(Relaxed) == 0 {
            let (len, protection) = (FIRST_CHUNK << number, ProtFlags::READ | ProtFlags::WRITE);
            let hint = retained::hint(&(0..len as u64));
            // SAFETY: without MAP_FIXED this replaces nothing.
            let start = unsafe { mmap_anonymous(hint, len, protection, MapFlags::PRIVATE) };
            chunk.store(start.ok()?.expose_provenance(), Release);
        }
    }
    let address = CHUNKS[at].load(Relaxed) + USED[at].fetch_add(size, Relaxed);
    Some(std::ptr::with_exposed_provenance_mut(address))
}

/// Frees `block` if it came from [`allocate`], and returns whether it did.
///
/// # Safety
/// `block` was allocated with `layout`, and is not used again if this returns true.
#[inline]
pub unsafe fn deallocate(block: *mut u8, layout: Layout) -> bool {
    let starts = CHUNKS.iter().map(|chunk| chunk.load(Acquire));
    let is_ours = (starts.take_while(|start| *start != 0).enumerate())
        .any(|(number, start)| block.addr().wrapping_sub(start) < FIRST_CHUNK << number);
    if is_ours {
        let link = |next| {
            // SAFETY: the block is ours again, and is aligned and long enough for a pointer.
            unsafe { block.cast::<*mut u8>().write(next) };
            Some(block)
        };
        let _ = class(layout).1.fetch_update(Release, Relaxed, link);
    }
    is_ours
}
