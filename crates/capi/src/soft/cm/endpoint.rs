//! Endpoints: synchronous ids that come with their addresses resolved and their QP made.

use super::blocking::{CallProgress, blocking};
use super::delivery::next_event;
use super::entry::cm_exported;
use super::id::{create, rdma_destroy_id};
use super::objects::id::CmaId;
use super::qp;
use super::synchronous::{channel_of, complete_without_waiting, replace_event};
use crate::support::convention::{OrMinusOne, Void};
use crate::support::sockaddr;
use softverbs_abi::*;
use softverbs_device::cm::Id;
use softverbs_model::{Error, Result};

/// # Safety
/// The arguments are as `rdma_create_ep` takes them.
unsafe fn prepare(
    id: &CmaId,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let qp_type = id.qp_type().get();
    if info.ai_flags & RAI_PASSIVE != 0 {
        // SAFETY: the caller guarantees that the addresses of `info` are null or valid.
        id.id.bind(unsafe { sockaddr::read(info.ai_src_addr) }?)?;
        id.publish_addresses(&id.id.ends()?);
        if !pd.is_null() {
            id.pd().set(pd);
        }
        id.state().qp_template = attr.map(|attr| ibv_qp_init_attr { qp_type, ..*attr });
        return Ok(());
    }
    // SAFETY: the caller guarantees that the addresses of `info` are null or valid.
    let (source, destination) = unsafe {
        (
            sockaddr::read_optional(info.ai_src_addr)?,
            sockaddr::read(info.ai_dst_addr)?,
        )
    };
    complete_without_waiting(id, |id| id.resolve_address(source, destination))?;
    complete_without_waiting(id, Id::resolve_route)?;
    let Some(attr) = attr else { return Ok(()) };
    attr.qp_type = qp_type;
    // SAFETY: the caller guarantees that the PD is null or live, and that the attributes are valid.
    unsafe { qp::create(id, pd, attr) }
}

blocking!(
    fn rdma_get_request(listen: *mut rdma_cm_id, id: *mut *mut rdma_cm_id) {
        // SAFETY: the program gives an id of ours, and room for the result or null.
        let (listener, out) = unsafe {
            (
                CmaId::from_c(listen)?,
                id.as_mut().ok_or(Error::Null("id"))?,
            )
        };
        if !listener.is_synchronous() {
            return Err(Error::Invalid(
                "the listener has an event channel, which gets its requests",
            ));
        }
        replace_event(listener, None);
        let channel = &channel_of(listener)?;
        let Some(event) = next_event(channel)? else {
            return Ok(CallProgress::waits_on(channel));
        };
        if event.public.event != RDMA_CM_EVENT_CONNECT_REQUEST {
            replace_event(listener, Some(event));
            return Err(Error::Invalid("the listener's next event is not a request"));
        }

        // SAFETY: the id of a request is new, and nobody else has seen it.
        let child = unsafe { Box::from_raw(event.public.id.cast::<CmaId>()) };
        let template = listener.state().qp_template;
        if let Some(mut attr) = template {
            // SAFETY: the PD and the attributes are those that the program gave the listener.
            unsafe { qp::create(&child, listener.pd().get(), &mut attr) }?;
        }
        replace_event(&child, Some(event));
        *out = Box::into_raw(child).cast();
        Ok(CallProgress::Done)
    }
);

cm_exported!(
    fn rdma_create_ep(
        id: *mut *mut rdma_cm_id,
        res: *mut rdma_addrinfo,
        pd: *mut ibv_pd,
        qp_init_attr: *mut ibv_qp_init_attr,
    ) -> OrMinusOne {
        // SAFETY: the program gives room for the result and an `rdma_addrinfo`, either of which may be
        // null.
        let (out, info) = unsafe {
            (
                id.as_mut().ok_or(Error::Null("id"))?,
                res.as_ref().ok_or(Error::Null("res"))?,
            )
        };
        if info.ai_route_len != 0 || info.ai_connect_len != 0 {
            return Err(Error::Unsupported(
                "a route or connection data in rdma_addrinfo",
            ));
        }
        let id = create(
            None,
            std::ptr::null_mut(),
            info.ai_port_space as u32,
            info.ai_qp_type as u32,
        )?;
        // SAFETY: `info`, the PD and the attributes are the program's arguments of `rdma_create_ep`.
        unsafe { prepare(&id, info, pd, qp_init_attr.as_mut()) }
            .inspect_err(|_| replace_event(&id, None))?;
        *out = Box::into_raw(id).cast();
        Ok(())
    }

    fn rdma_destroy_ep(id: *mut rdma_cm_id) -> Void {
        // SAFETY: the program gives up an id of ours.
        unsafe {
            qp::rdma_destroy_qp(id);
            qp::rdma_destroy_srq(id);
            rdma_destroy_id(id);
        }
        Ok(())
    }
);
