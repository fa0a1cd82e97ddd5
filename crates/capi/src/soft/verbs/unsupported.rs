//! The exported verbs that a software device cannot have. Each fails with `EOPNOTSUPP`.
//!
//! Most functions declare no parameters: in the C calling convention the caller cleans up.

use std::ffi::{c_int, c_void};

use crate::soft::entry::exported;
use crate::support::convention::{OrErrno, OrMinusOne, OrNegative, OrNull, Void};
use crate::support::guard::call;
use softverbs_abi::{ibv_mr, ibv_pd};
use softverbs_model::Error;

/// Defines functions that refuse, as `"what they are about": ReturnConvention { names }`.
macro_rules! refused {
    ($($what:literal: $($convention:ty { $($name:ident)* })*;)*) => {$($(
        exported!($(
            fn $name() -> $convention {
                Err(softverbs_model::Error::Unsupported($what))
            }
        )*);
    )*)*};
}

/// Fails the call `name`, which only a hardware provider may make. Sets `errno`, and returns it.
pub fn refuse_provider_call(name: &'static str) -> c_int {
    call::<OrErrno>(name, || Err(Error::Unsupported("a hardware provider")))
}

refused! {
    "sharing objects between processes through a kernel handle":
        OrNull<*mut c_void> { ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm }
        Void { ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm };
    "dma-buf":
        OrMinusOne { ibv_dm_export_dmabuf_fd ibv_export_buf_dmabuf_fd };
    "enhanced connection establishment":
        OrErrno { ibv_set_ece };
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

// Programs make these two calls only to learn whether they work, which is not worth a log line.
exported!(
    fn ibv_query_ece() -> OrErrno {
        Err(Error::Expected(libc::EOPNOTSUPP))
    }

    fn ibv_reg_dmabuf_mr(
        _pd: *mut ibv_pd,
        _offset: u64,
        _length: usize,
        _iova: u64,
        fd: c_int,
        _access: u32,
    ) -> OrNull<*mut ibv_mr> {
        Err(match fd {
            -1 => Error::Expected(libc::EOPNOTSUPP),
            _ => Error::Unsupported("dma-buf"),
        })
    }
);
