//! Gives the functions of our own device their C symbols.

macro_rules! export {
    ($($name:ident)*) => { export_from!(functions: $($name)*); };
}

// The versioned symbols. `build.rs` takes their names from `c/exports.map`.
include!(concat!(env!("OUT_DIR"), "/versioned.rs"));

// Private symbols of libibverbs that tools use. They have no version, so they serve any release.
export!(ibv_query_gid_type ibv_wr_opcode_str);

// Our own interface: `include/softverbs.h`, and one function for the Rust API.
export!(softverbs_fault_arm softverbs_fault_clear softverbs_fault_fired softverbs_reg_fresh_mr);

// What the files in `c/` call. `exports.map` keeps these inside the shared object.
export!(softverbs_internal_forked softverbs_internal_sysfs_count softverbs_internal_sysfs_root);
