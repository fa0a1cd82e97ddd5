//! Pages that a forked child must not have, as if they had `MADV_DONTFORK`.
//!
//! The child unmaps them in a fork handler. With the real advice they would be missing from its first
//! instruction, and our earlier fork handlers would crash on any of our data that shares a heap page
//! with them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut, without_provenance_mut};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

thread_local! {
    /// The ranges for this thread's fork. The list has a mapping of its own, because the ranges may
    /// include the heap.
    static LIST: Cell<Option<NonNull<[Range<u64>]>>> = const { Cell::new(None) };
}

/// Before a fork, records that the child is to unmap every page that one of `ranges` touches.
///
/// # Safety
/// The program has asked, with `ibv_fork_init`, that its children lack these pages.
pub unsafe fn record(ranges: &[Range<u64>]) {
    let (len, protection) = (size_of_val(ranges), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and has room for the copy. For an empty list `mmap` fails.
    unsafe {
        if let Ok(start) = mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE) {
            let start = start.cast::<Range<u64>>();
            start.copy_from_nonoverlapping(ranges.as_ptr(), ranges.len());
            LIST.set(NonNull::new(std::ptr::slice_from_raw_parts_mut(
                start,
                ranges.len(),
            )));
        }
    }
}

/// Frees the list in the parent, after the fork.
pub fn discard() {
    take(|_| {});
}

/// Unmaps the recorded pages in the child, and frees the list.
pub fn unmap_in_child() {
    let page = rustix::param::page_size() as u64;
    take(|range| {
        let start = range.start - range.start % page;
        let first = without_provenance_mut(start as usize);
        // SAFETY: the caller of `record` has promised that the child may lack these pages.
        let _ = unsafe { munmap(first, (range.end - start) as usize) };
    });
}

fn take(each: impl FnMut(&Range<u64>)) {
    if let Some(list) = LIST.take() {
        // SAFETY: `record` has made and filled the mapping, and nothing else refers to it.
        unsafe {
            let len = size_of_val(list.as_ref());
            list.as_ref().iter().for_each(each);
            let _ = munmap(list.as_ptr().cast::<c_void>(), len);
        }
    }
}
