//! Pages that a forked child must not have, as if they had `MADV_DONTFORK`.
//!
//! The child unmaps them in a fork handler. With the advice itself it would lack them from its first
//! instruction, and our earlier handlers would crash on whatever of ours shares a heap page with them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut, without_provenance_mut};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

thread_local! {
    /// The ranges for this thread's fork. They lie in a mapping of their own, since the heap may be
    /// among them.
    static LIST: Cell<Option<NonNull<[Range<u64>]>>> = const { Cell::new(None) };
}

/// Before a fork: the child is to lack every page that one of `ranges` touches.
pub fn record(ranges: &[Range<u64>]) {
    let (len, protection) = (size_of_val(ranges), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and has room for the copy. An empty one is refused.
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

/// In the parent, after the fork.
pub fn discard() {
    take(|_| {});
}

/// In the child.
pub fn unmap_in_child() {
    let page = rustix::param::page_size() as u64;
    take(|range| {
        let start = range.start - range.start % page;
        let first = without_provenance_mut(start as usize);
        // SAFETY: the program has asked, by `ibv_fork_init`, for its children to lack these pages.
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
