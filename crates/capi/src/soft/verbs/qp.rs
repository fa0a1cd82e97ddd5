//! Creating and destroying queue pairs, and their multicast groups.

use std::ptr::null_mut;
use std::sync::Arc;

use super::{post_after_fork, send_ops};
use crate::soft::entry::{exported, ops_functions};
use crate::soft::objects::batch::WrBatchCell;
use crate::soft::objects::context::{check_same_context, find_context};
use crate::soft::objects::memory::{find_pd, find_xrcd};
use crate::soft::objects::queues::{CqObject, QpKind, QpObject};
use crate::soft::objects::table::{self, find, find_optional, from_pointer};
use crate::support::arguments::{argument, check_mask};
use crate::support::convention::{OrErrno, OrNull};
use crate::support::decode;
use softverbs_abi::*;
use softverbs_device::{QpOptions, Srq, Target};
use softverbs_model::profile::{WidestOperation, require};
use softverbs_model::{Capacities, Error, Gid, QpType, Qpn, Result};

pub(crate) fn capacities_to_c(capacities: &Capacities) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacities.sends,
        max_recv_wr: capacities.receives,
        max_send_sge: capacities.send_sges,
        max_recv_sge: capacities.receive_sges,
        max_inline_data: capacities.inline,
    }
}

fn register(base: ibv_qp, kind: QpKind, batch: Option<WrBatchCell>) -> *mut ibv_qp {
    let (qpn, state) = match &kind {
        QpKind::Regular(qp) => (qp.qpn, qp.query().state),
        QpKind::XrcTarget(target) => (target.qpn, target.query().state),
    };
    let functions = post_after_fork::wr_ops(&kind);
    let object = table::insert(base.context, QpObject { kind, batch }, |_, handle| {
        ibv_qp_ex {
            qp_base: ibv_qp {
                handle,
                qp_num: qpn.get(),
                state: state as u32,
                ..base
            },
            ..functions
        }
    });
    object.source().set_tag(object.public().expose_provenance());
    object.public()
}

fn qp_type(number: u32) -> Result<QpType> {
    match number {
        IBV_QPT_RAW_PACKET => Err(Error::Unsupported("a raw packet QP")),
        IBV_QPT_DRIVER => Err(Error::Unsupported("a vendor's type of QP")),
        _ => number.try_into(),
    }
}

/// Creates a QP that has queues, and writes its capacities back.
fn create(
    pd: *mut ibv_pd,
    init: &mut ibv_qp_init_attr,
    flags: u32,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    let ((found, context), qp_type) = (find_pd(pd)?, qp_type(init.qp_type)?);
    if qp_type == QpType::XrcReceive {
        return Err(Error::Invalid(
            "an XRC receive QP needs ibv_create_qp_ex and an XRC domain",
        ));
    }
    let allowed = if qp_type == QpType::Ud {
        IBV_QP_CREATE_BLOCK_SELF_MCAST_LB
    } else {
        0
    };
    check_mask(flags, allowed, "this set of create_flags")?;
    let profile = found.context.device.profile();
    require!(
        profile.features.extended_posting || operations.is_none(),
        "send_ops_flags"
    )?;
    check_mask(
        operations.unwrap_or(0),
        send_ops::supported(qp_type, profile),
        "this set of send_ops_flags on this type of QP",
    )?;
    let (recv_cq, srq) = if qp_type == QpType::XrcSend {
        (null_mut(), null_mut())
    } else {
        (init.recv_cq, init.srq)
    };
    let (receive_cq, shared) = (
        find_optional::<CqObject>(recv_cq)?,
        find_optional::<Arc<Srq>>(srq)?,
    );
    let options = QpOptions {
        qp_type,
        send_cq: &find::<CqObject>(init.send_cq)?.cq,
        receive_cq: receive_cq.as_ref().map(|queue| &queue.cq),
        srq: shared.as_ref().map(|srq| &srq.inner),
        capacities: decode::capacities(&init.cap),
        widest: operations.map_or(WidestOperation::Bind, send_ops::widest),
        signals_all: init.sq_sig_all != 0,
        blocks_own_multicast: flags != 0,
    };
    let qp = find_context(context)?.session.create_qp(&found, options)?;
    init.cap = capacities_to_c(&qp.capacities);
    let base = ibv_qp {
        context,
        qp_context: init.qp_context,
        pd,
        send_cq: init.send_cq,
        recv_cq,
        srq,
        qp_type: init.qp_type,
        ..Zero::ZERO
    };
    Ok(register(
        base,
        QpKind::Regular(qp),
        operations.map(|_| WrBatchCell::default()),
    ))
}

fn register_target(
    context: *mut ibv_context,
    qp_context: *mut std::ffi::c_void,
    target: Arc<Target>,
) -> *mut ibv_qp {
    register(
        ibv_qp {
            context,
            qp_context,
            qp_type: IBV_QPT_XRC_RECV,
            ..Zero::ZERO
        },
        QpKind::XrcTarget(target),
        None,
    )
}

exported!(
    fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrNull<*mut ibv_qp> {
        // SAFETY: the program gave the structure.
        create(
            pd,
            unsafe { init.as_mut() }.ok_or(Error::Null("qp_init_attr"))?,
            0,
            None,
        )
    }

    fn ibv_destroy_qp(qp: *mut ibv_qp) -> OrErrno {
        table::destroy::<QpObject>(qp)
    }

    /// Some programs call this for every batch, and some to ask whether a QP is extended.
    fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> OrNull<*mut ibv_qp_ex> {
        // SAFETY: the program gave a QP.
        let object = unsafe { from_pointer::<QpObject>(qp) }?;
        object
            .batch
            .as_ref()
            .map(|_| object.c())
            .ok_or(Error::Expected(libc::EOPNOTSUPP))
    }

    fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> OrErrno {
        // SAFETY: the program gave the GID.
        find::<QpObject>(qp)?
            .regular()?
            .attach(Gid(*unsafe { argument(gid.cast(), "gid") }?))
    }

    fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> OrErrno {
        // SAFETY: the program gave the GID.
        find::<QpObject>(qp)?
            .regular()?
            .detach(Gid(*unsafe { argument(gid.cast(), "gid") }?))
    }
);

ops_functions!(
    fn ibv_create_qp_ex(
        context: *mut ibv_context,
        init: *mut ibv_qp_init_attr_ex,
    ) -> OrNull<*mut ibv_qp> {
        // An older program's structure ends after the members that its mask can name, so each is read alone.
        // SAFETY: the program gave the structure, which begins as the plain one does.
        unsafe {
            let plain = init
                .cast::<ibv_qp_init_attr>()
                .as_ref()
                .copied()
                .ok_or(Error::Null("qp_init_attr_ex"));
            let (mut plain, mask) = (plain?, (*init).comp_mask);
            let known = IBV_QP_INIT_ATTR_PD
                | IBV_QP_INIT_ATTR_XRCD
                | IBV_QP_INIT_ATTR_CREATE_FLAGS
                | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            check_mask(mask, known, "segmentation offload or receive-side scaling")?;
            let has = |flag| mask & flag != 0;
            if plain.qp_type == IBV_QPT_XRC_RECV {
                let xrcd = has(IBV_QP_INIT_ATTR_XRCD).then(|| (*init).xrcd);
                let xrcd = find_xrcd(context, xrcd.unwrap_or_default())?;
                let target = Target::create(&xrcd)?;
                return Ok(register_target(context, plain.qp_context, target));
            }
            let pd = has(IBV_QP_INIT_ATTR_PD).then(|| (*init).pd);
            let flags = has(IBV_QP_INIT_ATTR_CREATE_FLAGS).then(|| (*init).create_flags);
            let operations = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags);
            let pd = pd.unwrap_or_default();
            check_same_context(context, &find_pd(pd)?.0.context)?;
            let qp = create(pd, &mut plain, flags.unwrap_or(0), operations)?;
            (*init).cap = plain.cap;
            Ok(qp)
        }
    }

    fn ibv_open_qp(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> OrNull<*mut ibv_qp> {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "qp_open_attr") }?;
        let required = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        check_mask(
            attr.comp_mask,
            required | IBV_QP_OPEN_ATTR_CONTEXT,
            "this comp_mask",
        )?;
        if attr.comp_mask & required != required || attr.qp_type != IBV_QPT_XRC_RECV {
            return Err(Error::Invalid(
                "opening a QP needs its number, its XRC domain and the type IBV_QPT_XRC_RECV",
            ));
        }
        let qp_context = if attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT == 0 {
            null_mut()
        } else {
            attr.qp_context
        };
        let xrcd = find_xrcd(context, attr.xrcd)?;
        Error::check_range("qp_num", attr.qp_num, 0, Qpn::MULTICAST.get())?;
        let target = Target::open(&xrcd, Qpn::new(attr.qp_num))?;
        Ok(register_target(context, qp_context, target))
    }
);
