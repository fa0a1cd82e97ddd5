//! Gives the functions of `softverbs-capi` their C symbols.
//!
//! Each symbol is one jump. It leaves the arguments as they are and adds no stack frame, so it needs no
//! signature, and a cancelled thread or a backtrace never meets it. The data path is reached through
//! function tables, and takes no such jump.

macro_rules! export {
    ($($name:ident)*) => {$(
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
                sym softverbs_capi::functions::$name,
            )
        }
    )*};
}

// The versioned symbols. `build.rs` takes their names from `c/exports.map`.
include!(concat!(env!("OUT_DIR"), "/versioned.rs"));

// Private symbols of libibverbs that tools use. They have no version, so they serve any release.
export!(ibv_query_gid_type ibv_wr_opcode_str);

// Our own interface: `include/softverbs.h`, and one function for the Rust API.
export!(softverbs_fault_arm softverbs_fault_clear softverbs_fault_fired softverbs_reg_fresh_mr);

// What the files in `c/` call. `exports.map` keeps these inside the shared object.
export!(softverbs_internal_forked softverbs_internal_sysfs_count softverbs_internal_sysfs_root);
