//! What a shared object may decide for itself but a Rust library may not. Both shared objects have this.

#[cfg(target_env = "gnu")]
#[path = "allocator.rs"]
mod allocator;

/// Gives functions of the module `$from` their C symbols.
///
/// Each symbol is one jump. It leaves the arguments as they are and adds no stack frame, so it needs no
/// signature, and a cancelled thread or a backtrace never meets it. The data path is reached through
/// function tables, and takes no such jump.
macro_rules! export_from {
    ($from:ident: $($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                #[cfg(target_arch = "x86_64")]
                "jmp {}",
                #[cfg(target_arch = "aarch64")]
                "b {}",
                ".cfi_endproc",
                sym softverbs_capi::$from::$name,
            )
        }
    )*};
}

/// Runs after the program's exit handlers and destructors, which may destroy objects.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINISH: extern "C" fn() = softverbs_capi::finish_checking;

/// Brings the checker's files up to date, for the pytest plugin. Returns 0.
#[unsafe(no_mangle)]
extern "C" fn softverbs_flush_findings() -> libc::c_int {
    softverbs_capi::flush_findings();
    0
}

/// Replaces libc's `getrandom`, which is a cancellation point. The standard library calls it to seed
/// each thread's first hash table, possibly on the data path. `exports.map` keeps this symbol local.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, flags: u32) -> isize {
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags as usize) as isize }
}
