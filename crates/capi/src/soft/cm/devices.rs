//! `rdma_get_devices` and `rdma_free_devices`.

use super::entry::cm_exported;
use super::objects::device::CmaDevice;
use crate::soft::devices::devices;
use crate::support::arguments::{null_terminated_list, store_result};
use crate::support::convention::{OrNull, Void};
use softverbs_abi::*;
use softverbs_model::Result;

cm_exported!(
    fn rdma_get_devices(num_devices: *mut c_int) -> OrNull<*mut *mut ibv_context> {
        // SAFETY: the program gives room for the count, or does not want it.
        let set_count = |value| drop(unsafe { store_result(num_devices, "num_devices", value) });
        set_count(0);
        let contexts = devices()?
            .iter()
            .map(|device| Ok(CmaDevice::of(device)?.context));
        let contexts = contexts.collect::<Result<Vec<_>>>()?;
        set_count(contexts.len() as c_int);
        null_terminated_list(&contexts)
    }

    fn rdma_free_devices(list: *mut *mut ibv_context) -> Void {
        // SAFETY: the program gives up a list that `rdma_get_devices` made.
        unsafe { libc::free(list.cast()) };
        Ok(())
    }
);
