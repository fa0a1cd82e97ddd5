//! The callbacks of the libc hooks in `c/hooks`. Each passes a call to the page map, and the result to the
//! checker.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::checker;
use crate::support::guard::preserving_errno;
use softverbs_model::trace::UnmapCause;
use softverbs_os::pagemap::{
    self, CallOutcome, DeniedAccess, MappingChange, PageEffect, RegionWatcher,
};
use softverbs_os::{exit, fd_hooks, inspect, protection_keys};

/// `struct change` in `hooks/memory.c`.
#[derive(Default)]
struct Call {
    change: MappingChange,
    /// The checker's epoch before the call, since another thread may register the same addresses after it.
    epoch: u64,
}

type Pending = Option<Box<Call>>;

/// `struct memory_callbacks` in `hooks/memory.c`.
#[repr(C)]
struct MemoryCallbacks {
    retain: unsafe extern "C" fn(Pending, u64, u64, PageEffect, UnmapCause) -> Pending,
    hold: extern "C" fn(Pending, u64, u64, bool) -> Pending,
    hold_heaps: extern "C" fn() -> Pending,
    record_populated: extern "C" fn(Pending) -> Pending,
    protect: extern "C" fn(u64, u64, c_int, bool) -> Pending,
    finish: unsafe extern "C" fn(Box<Call>, &CallOutcome),
    after_trim: extern "C" fn(UnmapCause),
    refresh: extern "C" fn(u64, u64),
    free_lazily: unsafe extern "C" fn(u64, u64) -> bool,
    segment_end: extern "C" fn(u64) -> u64,
    before_exit: extern "C" fn(),
}

static MEMORY_CALLBACKS: MemoryCallbacks = MemoryCallbacks {
    retain,
    hold,
    hold_heaps,
    record_populated,
    protect,
    finish,
    after_trim,
    refresh,
    free_lazily,
    segment_end,
    before_exit: exit::wait_until_idle,
};

/// `struct attachment` in `hooks/memory.c`.
#[repr(C)]
struct Attachment {
    watch: RegionWatcher,
    has_keys: &'static AtomicBool,
}

/// `struct descriptor_callbacks` in `hooks/descriptors.c`.
#[repr(C)]
struct DescriptorCallbacks {
    enter: extern "C" fn(),
    leave: extern "C" fn(),
    first_hidden: extern "C" fn(c_int, c_int) -> c_int,
    move_away: extern "C" fn(c_int) -> bool,
    shares_only_with_us: extern "C" fn() -> bool,
    spread_capabilities: extern "C" fn(),
}

static DESCRIPTOR_CALLBACKS: DescriptorCallbacks = DescriptorCallbacks {
    enter: fd_hooks::enter,
    leave: fd_hooks::leave,
    first_hidden: fd_hooks::first_hidden,
    move_away: fd_hooks::move_away,
    shares_only_with_us: fd_hooks::shares_only_with_us,
    spread_capabilities: softverbs_os::thread::capabilities::spread,
};

/// Gives the hooks our callbacks, and returns whether the hooks are loaded. They serve only the shared
/// object, and not a copy of this crate that a Rust program has linked in.
pub fn attach() -> bool {
    type Attach = extern "C" fn(&'static MemoryCallbacks, u64) -> Attachment;
    type AttachDescriptors = extern "C" fn(&'static DescriptorCallbacks);
    static IS_ATTACHED: AtomicBool = AtomicBool::new(false);
    if !softverbs_os::program::is_linked_in() && !IS_ATTACHED.load(Acquire) {
        // SAFETY: the hooks' library defines the functions with these types, and is never unloaded.
        let (attach, attach_descriptors) = unsafe {
            let find = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            (
                transmute::<*mut c_void, Option<Attach>>(find(c"softverbs_hooks_attach")),
                transmute::<*mut c_void, Option<AttachDescriptors>>(find(
                    c"softverbs_hooks_attach_descriptors",
                )),
            )
        };
        if let Some((attach, attach_descriptors)) = attach.zip(attach_descriptors) {
            attach_descriptors(&DESCRIPTOR_CALLBACKS);
            let attachment = attach(&MEMORY_CALLBACKS, pagemap::arena_heap());
            pagemap::set_watcher(attachment.watch);
            protection_keys::set_flag(attachment.has_keys);
            IS_ATTACHED.store(true, Release);
        }
    }
    IS_ATTACHED.load(Acquire)
}

/// Runs a callback's body. It leaves `errno` unchanged, and stops a panic from reaching C.
fn guarded<T: Default>(body: impl FnOnce() -> T) -> T {
    preserving_errno(|| catch_unwind(AssertUnwindSafe(body))).unwrap_or_default()
}

fn extend(pending: Pending, step: impl FnOnce(&mut MappingChange)) -> Pending {
    guarded(|| {
        let fresh = || Call {
            change: MappingChange::default(),
            epoch: checker::epoch(),
        };
        let mut call = pending.map_or_else(fresh, |call| *call);
        step(&mut call.change);
        (!call.change.is_empty()).then(|| pagemap::boxed(call))
    })
}

unsafe extern "C" fn retain(
    pending: Pending,
    start: u64,
    end: u64,
    effect: PageEffect,
    how: UnmapCause,
) -> Pending {
    // SAFETY: the hook goes on to make the call that has this effect.
    extend(pending, |change| unsafe {
        change.retain(start..end, effect, how)
    })
}

extern "C" fn hold(pending: Pending, start: u64, end: u64, may_move: bool) -> Pending {
    extend(pending, |change| change.hold(start..end, may_move))
}

extern "C" fn hold_heaps() -> Pending {
    extend(None, MappingChange::hold_heaps)
}

extern "C" fn record_populated(pending: Pending) -> Pending {
    extend(pending, MappingChange::record_populated)
}

extern "C" fn protect(start: u64, end: u64, protection: c_int, has_key: bool) -> Pending {
    let allows = |flag| protection & flag != 0;
    let mut denied = DeniedAccess::new(allows(libc::PROT_READ), allows(libc::PROT_WRITE));
    denied.set(DeniedAccess::KEYED, has_key);
    extend(None, |change| change.protect(start..end, denied))
}

unsafe extern "C" fn finish(call: Box<Call>, outcome: &CallOutcome) {
    guarded(move || {
        let Call { change, epoch } = *call;
        // SAFETY: the hook reports what its call has done.
        checker::pages_departed(unsafe { change.finish(*outcome) }, epoch);
    });
}

extern "C" fn after_trim(how: UnmapCause) {
    let epoch = checker::epoch();
    guarded(|| checker::pages_departed(MappingChange::after_trim(how), epoch));
}

extern "C" fn refresh(start: u64, end: u64) {
    guarded(|| (MappingChange::refresh(start..end).into_iter()).for_each(checker::pages_returned));
}

unsafe extern "C" fn free_lazily(start: u64, end: u64) -> bool {
    // SAFETY: the program has called `madvise` with `MADV_FREE` on these pages.
    guarded(|| unsafe { MappingChange::free_lazily(start..end) })
}

extern "C" fn segment_end(start: u64) -> u64 {
    guarded(|| inspect::segment_end(start)).unwrap_or(start)
}
