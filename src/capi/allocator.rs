//! Where the shared object's own memory comes from: `malloc`, or under the checker glibc's own. If that
//! fails, it comes from the [`spare`] blocks.
//!
//! An allocator such as tcmalloc calls `madvise` with its locks held, and the hooks then enter the
//! checker, which allocates. And a `free` of ours, made under the device's locks, must not enter it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use crate::os::spare;

unsafe extern "C" {
    safe fn softverbs_internal_has_hooks() -> bool;
}

type Memalign = unsafe extern "C" fn(usize, usize) -> *mut u8;
type Free = unsafe extern "C" fn(*mut u8);

struct Glibc {
    memalign: Memalign,
    free: Free,
}

impl Glibc {
    /// The answer never changes.
    #[inline]
    fn if_checked() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Glibc>> = OnceLock::new();
        softverbs_internal_has_hooks().then(|| {
            // The look-up is slow, and a child that was forked during it must not wait for it.
            let found = FOUND.get().unwrap_or_else(|| {
                let found = Self::find();
                FOUND.get_or_init(|| found)
            });
            found.as_ref()
        })?
    }

    /// Other allocators define the `__libc_` names too, so only libc's own handle leads there.
    fn find() -> Option<Self> {
        // SAFETY: libc is never unloaded, and its functions have these types.
        unsafe {
            let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            let find = |name: &CStr| libc::dlsym(libc, name.as_ptr());
            Some(Self {
                memalign: transmute::<*mut c_void, Option<Memalign>>(find(c"__libc_memalign"))?,
                free: transmute::<*mut c_void, Option<Free>>(find(c"__libc_free"))?,
            })
        }
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: both are allocators, and a process uses only one of them. Spare blocks are told by
// their address.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe {
            match Glibc::if_checked() {
                Some(glibc) => (glibc.memalign)(layout.align(), layout.size()),
                None => System.alloc(layout),
            }
        };
        if block.is_null() {
            spare::take(layout)
        } else {
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            match Glibc::if_checked() {
                _ if spare::give_back(block) => {}
                Some(glibc) => (glibc.free)(block),
                None => System.dealloc(block, layout),
            }
        }
    }

    /// `calloc` leaves fresh pages untouched.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise, and a block that is not null has the layout's size.
        unsafe {
            if Glibc::if_checked().is_none() {
                let block = System.alloc_zeroed(layout);
                if !block.is_null() {
                    return block;
                }
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }
}
