//! Listing, opening and closing the device.

use std::ptr::null_mut;

use std::sync::atomic::Ordering::Relaxed;

use super::{cq, cq_ex, dm, domain, fork, mr, mw, post, post_after_fork, qp, query, srq};
use crate::soft::devices::{VerbsDevice, devices};
use crate::soft::entry::exported;
use crate::soft::objects::context::ContextObject;
use crate::soft::objects::table;
use crate::support::arguments::{argument, null_terminated_list, store_result};
use crate::support::convention::{OrMinusOne, OrNull, OrZero, Void};
use softverbs_abi::*;
use softverbs_device::Context;
use softverbs_model::Error;

fn make_verbs_context(device: *mut ibv_device, context: &Context) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        alloc_mw: Some(mw::ibv_alloc_mw),
        bind_mw: Some(mw::ibv_bind_mw),
        dealloc_mw: Some(mw::ibv_dealloc_mw),
        poll_cq: Some(cq::ibv_poll_cq),
        req_notify_cq: Some(cq::ibv_req_notify_cq),
        post_srq_recv: Some(post::ibv_post_srq_recv),
        post_send: Some(post::ibv_post_send),
        post_recv: Some(post::ibv_post_recv),
        ..Zero::ZERO
    };
    verbs_context {
        query_port: Some(query::query_port),
        query_device_ex: Some(query::ibv_query_device_ex),
        query_rt_values: Some(query::ibv_query_rt_values_ex),
        advise_mr: Some(mr::ibv_advise_mr),
        alloc_null_mr: Some(mr::ibv_alloc_null_mr),
        alloc_dm: Some(dm::ibv_alloc_dm),
        reg_dm_mr: Some(dm::ibv_reg_dm_mr),
        free_dm: Some(dm::ibv_free_dm),
        alloc_parent_domain: Some(domain::ibv_alloc_parent_domain),
        alloc_td: Some(domain::ibv_alloc_td),
        dealloc_td: Some(domain::ibv_dealloc_td),
        open_xrcd: Some(domain::ibv_open_xrcd),
        close_xrcd: Some(domain::ibv_close_xrcd),
        create_cq_ex: Some(cq_ex::ibv_create_cq_ex),
        create_qp_ex: Some(qp::ibv_create_qp_ex),
        open_qp: Some(qp::ibv_open_qp),
        create_srq_ex: Some(srq::ibv_create_srq_ex),
        get_srq_num: Some(srq::ibv_get_srq_num),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops: post_after_fork::context_ops(context, ops),
            // There is no command descriptor, but programs expect a valid one.
            cmd_fd: context.events.fd(),
            async_fd: context.events.fd(),
            num_comp_vectors: context.device.limits().num_comp_vectors as c_int,
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..Zero::ZERO
        },
        ..Zero::ZERO
    }
}

exported!(
    fn ibv_get_device_list(count: *mut c_int) -> OrNull<*mut *mut ibv_device> {
        // SAFETY: the count is optional, and the program's to give.
        let set_count = |value| drop(unsafe { store_result(count, "num_devices", value) });
        set_count(0);
        let devices = devices()?;
        set_count(devices.len() as c_int);
        null_terminated_list(&devices.iter().map(VerbsDevice::to_c).collect::<Vec<_>>())
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) -> Void {
        // SAFETY: the program gives up a list that `ibv_get_device_list` made.
        unsafe { libc::free(list.cast()) };
        Ok(())
    }

    fn ibv_get_device_name(device: *mut ibv_device) -> OrNull<*const c_char> {
        // SAFETY: the program gives a device of ours.
        Ok(unsafe { argument(device, "device") }?.name.as_ptr())
    }

    fn ibv_get_device_guid(device: *mut ibv_device) -> OrZero<be64> {
        // SAFETY: the program gives a device of ours.
        Ok(unsafe { VerbsDevice::from_c(device) }?
            .adapter
            .guid()
            .to_be())
    }

    /// The kernel has no index for this device.
    fn ibv_get_device_index(_device: *mut ibv_device) -> OrMinusOne {
        Err(Error::Expected(libc::EOPNOTSUPP))
    }

    fn ibv_open_device(device: *mut ibv_device) -> OrNull<*mut ibv_context> {
        // SAFETY: the program gives a device of ours.
        let opened = ContextObject::open(&unsafe { VerbsDevice::from_c(device) }?.driver, 0)?;
        fork::watch(&opened.context);
        let opened = table::insert(null_mut(), opened, |opened, _| {
            make_verbs_context(device, &opened.context)
        });
        opened.address.store(opened.public().addr(), Relaxed);
        Ok(opened.public())
    }

    fn ibv_close_device(context: *mut ibv_context) -> OrMinusOne {
        table::destroy::<ContextObject>(context)
    }
);
