//! The exported verbs that a software device cannot have. Each fails with `EOPNOTSUPP`.
//!
//! The functions declare no parameters: in the C calling convention the caller cleans up.

use std::ffi::c_void;

use super::entry::{OrErrno, OrMinusOne, OrNegative, OrNull, Void};

/// Defines functions that refuse, as `"what they are about": Convention { names }`.
macro_rules! refused {
    ($($what:literal: $($convention:ty { $($name:ident)* })*;)*) => {$($(
        $crate::capi::entry::exported!($(
            fn $name() -> $convention {
                Err($crate::model::Error::Unsupported($what))
            }
        )*);
    )*)*};
}

pub(super) use refused;

refused! {
    "sharing objects between processes through a kernel handle":
        OrNull<*mut c_void> { ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm }
        Void { ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm };
    "dma-buf":
        OrNull<*mut c_void> { ibv_reg_dmabuf_mr }
        OrMinusOne { ibv_dm_export_dmabuf_fd ibv_export_buf_dmabuf_fd };
    "enhanced connection establishment":
        OrErrno { ibv_query_ece ibv_set_ece };
    "resolving a GID to an Ethernet address":
        OrNegative { ibv_resolve_eth_l2_from_gid };
    "a DMA handle":
        OrNull<*mut c_void> { ibv_alloc_dmah }
        OrErrno { ibv_dealloc_dmah };
    "a completion counter":
        OrNull<*mut c_void> { ibv_create_comp_cntr }
        OrErrno {
            _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_qp_attach_comp_cntr
            ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr
            ibv_set_comp_cntr ibv_set_err_comp_cntr
        };
}
