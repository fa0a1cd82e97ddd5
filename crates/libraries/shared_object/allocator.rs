//! The shared object's global allocator. With the hooks loaded it calls glibc's allocator directly, and
//! otherwise `malloc`. If that fails, it uses the [`emergency_heap`].
//!
//! `malloc` and `free` must be avoided for two reasons. An allocator such as tcmalloc calls `madvise`
//! with its locks held, and the hooks then enter the page map, which allocates. And the hook of `free`
//! may enter the page map, which we must not do under the device's locks. While a thread holds the lock
//! of the page map, it allocates from the [`pool`].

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
    /// glibc's functions, if the hooks are loaded. The answer is the same throughout a process's life.
    #[inline]
    fn if_hooked() -> Option<&'static Self> {
        static FOUND: OnceLock<Option<Glibc>> = OnceLock::new();
        softverbs_internal_avoids_malloc()
            .then(|| softverbs_os::get_or_init_unlocked(&FOUND, Self::find).as_ref())?
    }

    /// Looks the functions up in libc's own handle, because other allocators define the `__libc_` names
    /// too.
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

// SAFETY: each block goes back to the allocator that it came from. A process always uses the same one
// of glibc and `System`, and blocks of the emergency heap and the pool are recognised by address.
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

    /// Uses `calloc` where it can, because that does not touch fresh pages.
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
