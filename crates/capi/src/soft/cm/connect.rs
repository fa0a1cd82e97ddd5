//! Connecting, accepting, rejecting and disconnecting.

use super::blocking::{CallProgress, blocking};
use super::entry::cm_exported;
use super::objects::id::CmaId;
use super::qp_state;
use super::synchronous::{call_and_complete, complete};
use crate::support::convention::OrMinusOne;
use softverbs_abi::*;
use softverbs_device::cm::{Id, Offer, VendorOptions};
use softverbs_model::{Error, EventKind, Qpn, Result};
use softverbs_roce::cm::RejectReason;

/// # Safety
/// `data` is null, or points to `len` bytes that outlive the result.
unsafe fn private_data<'a>(data: *const c_void, len: u8) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the pointer is not null, so the caller guarantees `len` bytes.
    unsafe { std::slice::from_raw_parts(data.cast(), len.into()) }
}

/// The connection parameters that the program offers. `usual` has the two read depths to use if it gives
/// none.
///
/// # Safety
/// `param` is null or valid, and so is its private data.
unsafe fn offer(id: &CmaId, param: *const rdma_conn_param, usual: (u8, u8)) -> Result<Offer> {
    // SAFETY: the caller guarantees `param`, and an id's QP is null or live.
    let (param, qp) = unsafe { (param.as_ref(), id.qp().get().as_ref()) };
    if param.is_none() && qp.is_none() && id.ps().get() == RDMA_PS_TCP {
        return Err(Error::Invalid(
            "an id without a QP needs conn_param, for its qp_num",
        ));
    }
    let param = param.copied().unwrap_or(rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Zero::ZERO
    });
    let most = id.cma_device.max_depth;
    let depth = |what, asked: u8, usual, most: u8| match asked {
        _ if id.is_datagram() => Ok(0),
        RDMA_MAX_RESP_RES => Ok(usual),
        _ => Error::check_range(what, asked, 0, most.into()).map(|()| asked),
    };
    Ok(Offer {
        qpn: Qpn::new(qp.map_or(param.qp_num, |qp| qp.qp_num)),
        responder_resources: depth(
            "responder_resources",
            param.responder_resources,
            usual.0,
            most.responder,
        )?,
        initiator_depth: depth(
            "initiator_depth",
            param.initiator_depth,
            usual.1,
            most.initiator,
        )?,
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry_count,
        srq: qp.map_or(param.srq != 0, |qp| !qp.srq.is_null()),
        vendor: id.state().local_options,
        // SAFETY: the caller guarantees the private data of `param`.
        data: unsafe { private_data(param.private_data, param.private_data_len) }.into(),
    })
}

blocking!(
    fn rdma_connect(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) {
        // SAFETY: the program gives an id of ours.
        let id = unsafe { CmaId::from_c(id) }?;
        let most = id.cma_device.max_depth;
        // SAFETY: the program gives parameters that are null or valid.
        let offer = unsafe { offer(id, conn_param, (most.responder, most.initiator)) }?;
        call_and_complete(id, |id| id.connect(&offer))
    } then {
        // SAFETY: the program must not destroy a synchronous id during its own call.
        complete(unsafe { CmaId::from_c(id) }?)
    }

    fn rdma_accept(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param) {
        // SAFETY: the program gives an id of ours.
        let id = unsafe { CmaId::from_c(id) }?;
        let requested = id.state().requested_depths;
        // SAFETY: the program gives parameters that are null or valid.
        let offer = unsafe { offer(id, conn_param, requested) }?;
        if id.is_datagram() {
            return id.id.accept(&offer).map(|()| CallProgress::Done);
        }
        qp_state::move_to_rts(id, Some(&offer))?;
        call_and_complete(id, |inner| inner.accept(&offer).inspect_err(|_| drop(qp_state::move_to_error(id))))
    } then {
        // SAFETY: the program must not destroy a synchronous id during its own call.
        complete(unsafe { CmaId::from_c(id) }?)
    }

    fn rdma_disconnect(id: *mut rdma_cm_id) {
        // SAFETY: the program gives an id of ours.
        let id = unsafe { CmaId::from_c(id) }?;
        // The peer is told even if the program has destroyed the QP with `ibv_destroy_qp`.
        let _ = qp_state::move_to_error(id);
        // No event follows for these, so a synchronous id has nothing to wait for.
        if id.is_datagram() || id.id.is_listening() {
            return id.id.disconnect().map(|()| CallProgress::Done);
        }
        call_and_complete(id, Id::disconnect)
    } then {
        // SAFETY: the program must not destroy a synchronous id during its own call.
        complete(unsafe { CmaId::from_c(id) }?)
    }
);

cm_exported!(
    fn rdma_establish(id: *mut rdma_cm_id) -> OrMinusOne {
        // SAFETY: the program gives an id of ours.
        let id = unsafe { CmaId::from_c(id) }?;
        if !id.qp().get().is_null() {
            return Err(Error::Invalid(
                "an id with a QP of its own is established by its event",
            ));
        }
        id.id.establish()
    }

    fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and private data of the given length or null.
        unsafe {
            CmaId::from_c(id)?
                .id
                .reject(RejectReason::CONSUMER, private_data(data, len))
        }
    }

    fn rdma_reject_ece(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and private data of the given length or null.
        unsafe {
            CmaId::from_c(id)?
                .id
                .reject(RejectReason::VENDOR_OPTION, private_data(data, len))
        }
    }

    fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> OrMinusOne {
        if event != EventKind::Established as u32 {
            return Err(Error::Invalid(
                "the only event to notify of is IBV_EVENT_COMM_EST",
            ));
        }
        // SAFETY: the program gives an id of ours.
        unsafe { CmaId::from_c(id) }?.id.assume_established()
    }

    fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and an `ece` that is null or can be read.
        let (id, ece) = unsafe { (CmaId::from_c(id)?, ece.as_ref().ok_or(Error::Null("ece"))?) };
        if !id.qp().get().is_null() || ece.vendor_id == 0 || ece.comp_mask != 0 {
            return Err(Error::Invalid(
                "options need a vendor, no comp_mask, and an id without a QP",
            ));
        }
        id.state().local_options = VendorOptions {
            vendor: ece.vendor_id,
            options: ece.options,
        };
        Ok(())
    }

    fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and an `ece` that is null or can be written.
        let (id, ece) = unsafe { (CmaId::from_c(id)?, ece.as_mut().ok_or(Error::Null("ece"))?) };
        if !id.qp().get().is_null() {
            return Err(Error::Invalid(
                "only an id without a QP shows the peer's options",
            ));
        }
        let VendorOptions { vendor, options } = id.state().remote_options;
        *ece = ibv_ece {
            vendor_id: vendor,
            options,
            comp_mask: 0,
        };
        Ok(())
    }
);
