//! Moving an id's QP from state to state, or telling a program how to move its own.

use super::entry::cm_exported;
use super::objects::id::CmaId;
use crate::soft::verbs::{self, ah};
use crate::support::convention::{OrMinusOne, check_errno};
use softverbs_abi::*;
use softverbs_device::cm::Offer;
use softverbs_model::transition::QpChange;
use softverbs_model::{AttributeMask, Error, QpState, Result};

fn to_c(
    QpChange {
        mask,
        state,
        attributes,
        ..
    }: QpChange,
) -> (ibv_qp_attr, c_int) {
    let has_path = mask.contains(AttributeMask::AV);
    let attr = ibv_qp_attr {
        qp_state: state as u32,
        path_mtu: if has_path {
            attributes.path_mtu as u32
        } else {
            0
        },
        qkey: attributes.qkey,
        rq_psn: attributes.rq_psn.get(),
        sq_psn: attributes.sq_psn.get(),
        dest_qp_num: attributes.dest_qpn.get(),
        qp_access_flags: attributes.access.bits(),
        ah_attr: ah::to_c(&attributes.address),
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        ..Zero::ZERO
    };
    (attr, mask.bits() as c_int)
}

/// Changes the id's QP, if it has one.
fn modify(id: &CmaId, (mut attr, mask): (ibv_qp_attr, c_int)) -> Result<()> {
    match id.qp().get() {
        qp if qp.is_null() => Ok(()),
        // SAFETY: an id's QP is live.
        qp => check_errno(unsafe { (verbs::for_cm().ibv_modify_qp)(qp, &mut attr, mask) }),
    }
}

fn move_to(id: &CmaId, state: QpState, also: AttributeMask) -> Result<()> {
    let attr = ibv_qp_attr {
        qp_state: state as u32,
        ..Zero::ZERO
    };
    modify(id, (attr, (AttributeMask::STATE | also).bits() as c_int))
}

/// Moves the id's QP to ERR, which flushes it.
pub(crate) fn move_to_error(id: &CmaId) -> Result<()> {
    move_to(id, QpState::Error, AttributeMask::empty())
}

/// Connects the id's QP. The passive end gives the offer that it is about to send.
pub(crate) fn move_to_rts(id: &CmaId, offer: Option<&Offer>) -> Result<()> {
    for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
        let mut change = id.id.qp_change(state)?;
        if let Some(offer) = offer {
            change.attributes.max_dest_rd_atomic = offer.responder_resources;
            change.attributes.max_rd_atomic = offer.initiator_depth;
        }
        modify(id, to_c(change))?;
    }
    Ok(())
}

/// Prepares a new QP, so that it can take receives at once. A datagram QP can then send too.
pub(crate) fn init_new_qp(id: &CmaId) -> Result<()> {
    modify(id, to_c(id.id.qp_change(QpState::Init)?))?;
    if id.is_datagram() {
        move_to(id, QpState::Rtr, AttributeMask::empty())?;
        move_to(id, QpState::Rts, AttributeMask::SQ_PSN)?;
    }
    Ok(())
}

cm_exported!(
    fn rdma_init_qp_attr(
        id: *mut rdma_cm_id,
        qp_attr: *mut ibv_qp_attr,
        qp_attr_mask: *mut c_int,
    ) -> OrMinusOne {
        if qp_attr.is_null() || qp_attr_mask.is_null() {
            return Err(Error::Null("qp_attr or its mask"));
        }
        // SAFETY: the arguments are the program's. An older one's structure ends before `rate_limit`.
        unsafe {
            let (attr, mask) = to_c(
                CmaId::from_c(id)?
                    .id
                    .qp_change((*qp_attr).qp_state.try_into()?)?,
            );
            let len = std::mem::offset_of!(ibv_qp_attr, rate_limit);
            qp_attr
                .cast::<u8>()
                .copy_from_nonoverlapping((&raw const attr).cast(), len);
            *qp_attr_mask = mask;
        }
        Ok(())
    }
);
