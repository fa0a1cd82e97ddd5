//! Listing, opening and closing the device.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::arguments::{argument, null_terminated_list, store_result};
use super::entry::{OrMinusOne, OrNull, OrZero, Void, exported};
use super::listed::VerbsDevice;
use super::objects::{self, CObject, DestroyOrder, VerbsObject};
use super::{
    cq, cq_ex, device_memory, domain, fork, post, process, qp, query, region, srq, window,
};
use softverbs_abi::*;
use softverbs_device::Context;
use softverbs_model::{Error, Result};

pub(crate) struct ContextObject {
    pub context: Arc<Context>,
    /// The address of its `ibv_context`, under which its objects are registered.
    address: AtomicUsize,
}

impl VerbsObject for ContextObject {
    type C = verbs_context;
    type Public = ibv_context;
    const OFFSET: usize = offset_of!(verbs_context, context);
    const NAME: &str = "context";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Context;

    fn destroy(&self) -> Result<()> {
        self.context
            .close(|| objects::destroy_all_of(self.address.load(Relaxed)));
        Ok(())
    }
}

pub(crate) fn find(context: *const ibv_context) -> Result<Arc<CObject<ContextObject>>> {
    objects::find(context)
}

/// For a call that is given a context, and an object of `owner`: they must be the same.
pub(crate) fn check_same(context: *const ibv_context, owner: &Context) -> Result<()> {
    find(context)?.context.check_same(owner)
}

/// The device that has taken the place of an inherited context's.
pub(crate) fn device_of_inherited(context: *const ibv_context) -> Result<&'static VerbsDevice> {
    // SAFETY: an ancestor's structures are never freed, and each is at least a pointer long.
    let device = unsafe { (*context).device };
    process::successor(device)
}

/// As [`find`], for a call that makes an object. The kernel lets a forked child make objects on a
/// context that it inherited, so such a context is opened again in place, with none in it.
pub(crate) fn find_or_reopen(context: *mut ibv_context) -> Result<Arc<CObject<ContextObject>>> {
    match find(context) {
        Err(Error::Inherited) => {}
        found => return found,
    }
    let verbs_device = device_of_inherited(context)?;
    let device = verbs_device.to_c();
    let opened = ContextObject {
        context: verbs_device.adapter.open()?,
        address: AtomicUsize::new(context.addr()),
    };
    let opened = objects::insert(null_mut(), opened, |opened, _| {
        describe(device, &opened.context)
    });
    if objects::move_to_inherited_address(&opened, context) {
        let fd = opened.context.events.fd();
        // SAFETY: it is this process's copy of a context, whose descriptors the fork closed.
        unsafe { ((*context).cmd_fd, (*context).async_fd) = (fd, fd) };
    } else {
        opened.context.close(|| {});
    }
    find(context)
}

fn describe(device: *mut ibv_device, context: &Context) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        alloc_mw: Some(window::ibv_alloc_mw),
        bind_mw: Some(window::ibv_bind_mw),
        dealloc_mw: Some(window::ibv_dealloc_mw),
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
        advise_mr: Some(region::ibv_advise_mr),
        alloc_null_mr: Some(region::ibv_alloc_null_mr),
        alloc_dm: Some(device_memory::ibv_alloc_dm),
        reg_dm_mr: Some(device_memory::ibv_reg_dm_mr),
        free_dm: Some(device_memory::ibv_free_dm),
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
            ops: fork::watch(context, ops),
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
        let devices = process::devices()?;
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
        let opened = ContextObject {
            // SAFETY: the program gives a device of ours.
            context: unsafe { VerbsDevice::from_c(device) }?.adapter.open()?,
            address: AtomicUsize::new(0),
        };
        let opened = objects::insert(null_mut(), opened, |opened, _| {
            describe(device, &opened.context)
        });
        opened.address.store(opened.public().addr(), Relaxed);
        Ok(opened.public())
    }

    fn ibv_close_device(context: *mut ibv_context) -> OrMinusOne {
        objects::destroy::<ContextObject>(context)
    }
);
