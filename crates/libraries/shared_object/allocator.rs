//! Where the shared object's own memory comes from: glibc's own allocator, or without the hooks
//! `malloc`. If that fails, it comes from the [`spare`] blocks.
//!
//! An allocator such as tcmalloc calls `madvise` with its locks held, and the hooks then enter the page
//! map, which allocates. And a `free` of ours, made under the device's locks, must not enter it.
//! The page map itself has a [`pool`].

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use softverbs_os::emergency_heap;
use softverbs_os::pagemap::pool;

unsafe extern "C" {
    safe fn softverbs_internal_avoids_malloc() -> bool;
    fn softverbs_internal_block_to_free(block: *mut u8) -> *mut u8;
}

/// What `calloc` aligns to.
const ALIGNMENT: usize = 16;

type Allocate = unsafe extern "C" fn(usize, usize) -> *mut u8;
type Free = unsafe extern "C" fn(*mut u8);

struct Glibc {
    memalign: Allocate,
    calloc: Allocate,
    free: Free,
}

impl Glibc {
    /// The answer never changes.
    #[inline]
    fn if_hooked() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Glibc>> = OnceLock::new();
        softverbs_internal_avoids_malloc().then(|| {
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
                memalign: transmute::<*mut c_void, Option<Allocate>>(find(c"__libc_memalign"))?,
                calloc: transmute::<*mut c_void, Option<Allocate>>(find(c"__libc_calloc"))?,
                free: transmute::<*mut c_void, Option<Free>>(find(c"__libc_free"))?,
            })
        }
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: both are allocators, and a process uses only one of them. Spare blocks and those of the
// pool are told by their address.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe {
            match Glibc::if_hooked() {
                Some(glibc) => match pool::allocate(layout) {
                    block if block.is_null() => (glibc.memalign)(layout.align(), layout.size()),
                    block => block,
                },
                None => System.alloc(layout),
            }
        };
        if block.is_null() {
            emergency_heap::allocate(layout)
        } else {
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            match Glibc::if_hooked() {
                _ if emergency_heap::deallocate(block) => {}
                Some(_) if pool::deallocate(block, layout) => {}
                Some(glibc) => (glibc.free)(softverbs_internal_block_to_free(block)),
                None => System.dealloc(block, layout),
            }
        }
    }

    /// `calloc` leaves fresh pages untouched.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise, and a block that is not null has the layout's size.
        unsafe {
            let block = match Glibc::if_hooked() {
                Some(glibc) if layout.align() <= ALIGNMENT && !pool::is_in_use() => {
                    (glibc.calloc)(1, layout.size())
                }
                Some(_) => std::ptr::null_mut(),
                None => System.alloc_zeroed(layout),
            };
            if !block.is_null() {
                return block;
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }
}
