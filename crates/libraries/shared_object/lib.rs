//! The root of `libibverbs.so.1`: the C functions of `softverbs-capi`, and what a shared object may
//! decide for itself but a Rust library may not.

#[cfg(target_env = "gnu")]
mod allocator;
mod exports;
mod provider;

/// Runs after the program's exit handlers and destructors, which may destroy objects.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINISH: extern "C" fn() = softverbs_capi::finish_checking;

/// The standard library seeds each thread's first hash table through this, and that can be on the data
/// path. libc's is a cancellation point. `exports.map` keeps this one inside the shared object.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, flags: u32) -> isize {
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags as usize) as isize }
}
