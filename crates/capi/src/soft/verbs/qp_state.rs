//! Modifying and querying queue pairs.

use super::ah;
use super::qp::capacities_to_c;
use crate::soft::entry::exported;
use crate::soft::objects::queues::{QpKind, QpObject};
use crate::soft::objects::table::find;
use crate::support::arguments::{argument, store_result, store_result_sized};
use crate::support::convention::{OrErrno, OrZero};
use crate::support::decode;
use softverbs_abi::*;
use softverbs_device::QpStatus;
use softverbs_model::{AttributeMask, Error, QpType};

fn status_to_c(
    QpStatus {
        state,
        attributes,
        is_draining,
    }: QpStatus,
    cap: ibv_qp_cap,
) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: state as u32,
        cur_qp_state: state as u32,
        path_mtu: attributes.path_mtu as u32,
        qkey: attributes.qkey,
        rq_psn: attributes.rq_psn.get(),
        sq_psn: attributes.sq_psn.get(),
        dest_qp_num: attributes.dest_qpn.get(),
        qp_access_flags: attributes.access.bits(),
        cap,
        ah_attr: ah::to_c(&attributes.address),
        pkey_index: attributes.pkey_index,
        en_sqd_async_notify: attributes.notify_drained.into(),
        sq_draining: is_draining.into(),
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
        min_rnr_timer: attributes.min_rnr_timer,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        ..Zero::ZERO
    }
}

exported!(
    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> OrErrno {
        let found = find::<QpObject>(qp)?;
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "attr") }?;
        let migrates = mask as u32 & AttributeMask::PATH_MIG_STATE.bits() != 0;
        if migrates && attr.path_mig_state != IBV_MIG_MIGRATED {
            return Err(Error::Unsupported("path migration"));
        }
        let change = decode::qp_change(attr, mask)?;
        let state = match &found.kind {
            QpKind::Regular(qp) => qp.modify(&change.normalized(qp.qp_type)),
            QpKind::XrcTarget(target) => target.modify(&change.normalized(QpType::XrcReceive)),
        }?;
        // SAFETY: the C structure is a part of `found`, which we hold.
        unsafe { (*found.public()).state = state as u32 };
        Ok(())
    }

    /// Every attribute is filled in, whatever the mask.
    fn ibv_query_qp(
        qp: *mut ibv_qp,
        attr: *mut ibv_qp_attr,
        _mask: c_int,
        init: *mut ibv_qp_init_attr,
    ) -> OrErrno {
        let found = find::<QpObject>(qp)?;
        let (status, cap, signals_all) = match &found.kind {
            QpKind::Regular(qp) => (qp.query(), capacities_to_c(&qp.capacities), qp.signals_all),
            QpKind::XrcTarget(target) => (target.query(), Zero::ZERO, false),
        };
        // SAFETY: `qp` is part of `found`, and the program gave room for the results.
        unsafe {
            (*qp).state = status.state as u32;
            let ibv_qp {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                qp_type,
                ..
            } = *qp;
            store_result(attr, "attr", status_to_c(status, cap))?;
            // In the extended structure, which programs pass too, `comp_mask` lies in this one's padding.
            let size = std::mem::offset_of!(ibv_qp_init_attr_ex, comp_mask);
            let made = ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all: signals_all.into(),
            };
            store_result_sized(init, size, "init_attr", made)
        }
    }

    /// The answer is no: only a message's last word is certain to arrive last.
    fn ibv_query_qp_data_in_order(_qp: *mut ibv_qp, _opcode: u32, _flags: u32) -> OrZero<c_int> {
        Ok(0)
    }
);
