//! Reserve memory for when `malloc` fails, since Rust would then abort the program.
//!
//! The shared object's allocator falls back on these blocks, so that a call in progress can finish and
//! existing objects keep working. Calls that would hold on to more memory call [`check`] first. The
//! blocks are not resident until they are used, and are managed without a lock that a fork could leave
//! held.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::collections::TryReserveError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use softverbs_model::{Error, Result};

const OUT_OF_MEMORY: Error = Error::Os {
    doing: "allocate memory",
    errno: libc::ENOMEM,
};

const KIB: usize = 1 << 10;
/// Every block is aligned to this.
const UNIT: usize = 128;
/// The size and the number of the blocks of each class. The largest fits the table of a CQ's work
/// queues.
const CLASSES: [(usize, usize); 6] = [
    (UNIT, 2048),
    (KIB, 256),
    (8 * KIB, 64),
    (64 * KIB, 8),
    (512 * KIB, 2),
    (2560 * KIB, 1),
];
const BYTES: usize = {
    let (mut sum, mut class) = (0, 0);
    while class < CLASSES.len() {
        sum += CLASSES[class].0 * CLASSES[class].1;
        class += 1;
    }
    sum
};

#[repr(C, align(128))]
struct Reserve {
    bytes: UnsafeCell<[u8; BYTES]>,
    /// One flag for each [`UNIT`] of `bytes`. A block uses the flag of its first unit.
    is_taken: [AtomicBool; BYTES / UNIT],
}

// SAFETY: a block's bytes belong to whoever has set its flag.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve {
    bytes: UnsafeCell::new([0; BYTES]),
    is_taken: [const { AtomicBool::new(false) }; BYTES / UNIT],
};

/// The size of the largest request that the reserve has served. It is reset to 0 once `malloc` can
/// provide that size again.
static SHORTFALL: AtomicUsize = AtomicUsize::new(0);

/// The offset and the size of each block, smallest first.
fn blocks() -> impl Iterator<Item = (usize, usize)> {
    let sizes = CLASSES
        .into_iter()
        .flat_map(|(size, count)| std::iter::repeat_n(size, count));
    sizes.scan(0, |end, size| {
        Some((std::mem::replace(end, *end + size), size))
    })
}

/// Returns an uninitialised block, or null if none fits.
#[cold]
pub fn allocate(layout: Layout) -> *mut u8 {
    let fits = |&(_, size): &(usize, usize)| size >= layout.size() && layout.align() <= UNIT;
    let try_take =
        |&(offset, _): &(usize, usize)| !RESERVE.is_taken[offset / UNIT].swap(true, Acquire);
    let Some((offset, _)) = blocks().filter(fits).find(try_take) else {
        return std::ptr::null_mut();
    };
    SHORTFALL.fetch_max(layout.size(), Relaxed);
    RESERVE.bytes.get().cast::<u8>().wrapping_add(offset)
}

#[inline]
fn offset_of(block: *const u8) -> Option<usize> {
    Some(block.addr().wrapping_sub(RESERVE.bytes.get().addr())).filter(|offset| *offset < BYTES)
}

/// Frees `block` if it came from [`allocate`], and returns whether it did.
///
/// # Safety
/// `block` is not used again if this returns true.
#[inline]
pub unsafe fn deallocate(block: *mut u8) -> bool {
    let flag = offset_of(block).map(|offset| &RESERVE.is_taken[offset / UNIT]);
    flag.inspect(|flag| flag.store(false, Release)).is_some()
}

/// Fails with `ENOMEM` from the time that `malloc` has failed until it works again.
#[inline]
pub fn check() -> Result<()> {
    match SHORTFALL.load(Relaxed) {
        0 => Ok(()),
        shortfall => try_again(shortfall),
    }
}

#[cold]
fn try_again(shortfall: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    reserved(probe.try_reserve_exact(shortfall.max(8 * KIB)))?;
    if offset_of(std::hint::black_box(probe.as_ptr())).is_some() {
        return Err(OUT_OF_MEMORY);
    }
    let _ = SHORTFALL.compare_exchange(shortfall, 0, Relaxed, Relaxed);
    Ok(())
}

/// Turns a failed `try_reserve` into `ENOMEM`. Collections that can outgrow the largest block use this.
#[inline]
pub fn reserved(outcome: Result<(), TryReserveError>) -> Result<()> {
    outcome.map_err(|_| OUT_OF_MEMORY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_the_smallest_free_one_that_fits_and_comes_back() {
        let of = |size| allocate(Layout::from_size_align(size, UNIT).unwrap());
        let taken = [(); 4].map(|()| of(100 * KIB));
        let offsets = taken.map(|block| offset_of(block).map(|offset| offset / KIB));
        assert_eq!(offsets, [Some(1536), Some(2048), Some(2560), None]);
        // SAFETY: neither block is used afterwards.
        let freed = unsafe { [deallocate(taken[1]), deallocate(&mut 0)] };
        assert_eq!(freed, [true, false]);
        assert_eq!(of(512 * KIB), taken[1]);
    }
}
