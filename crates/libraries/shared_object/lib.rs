//! The root of `libibverbs.so.1`. It exports the C functions of `softverbs-capi`, and defines what a
//! Rust library must leave to the final binary, such as the global allocator.

#[cfg(target_env = "gnu")]
mod allocator;
mod exports;
mod provider;

/// Runs after the program's exit handlers and destructors, which may destroy objects.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINISH: extern "C" fn() = softverbs_capi::finish_checking;

/// Replaces libc's `getrandom`, which is a cancellation point. The standard library calls it to seed
/// each thread's first hash table, possibly on the data path. `exports.map` keeps this symbol local.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, flags: u32) -> isize {
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags as usize) as isize }
}
