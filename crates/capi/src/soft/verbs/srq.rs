//! Shared receive queues.

use std::sync::Arc;

use crate::soft::entry::{exported, ops_functions};
use crate::soft::objects::context::{check_same_context, find_context};
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::queues::CqObject;
use crate::soft::objects::table::{self, find};
use crate::support::arguments::{argument, check_mask, store_result};
use crate::support::convention::{OrErrno, OrNull};
use softverbs_abi::*;
use softverbs_device::{Pd, Session, Srq, SrqSize, Xrcd};
use softverbs_model::{Error, Result};

/// # Safety
/// `attr` can be read and written.
unsafe fn create(
    pd: *mut ibv_pd,
    srq_context: *mut c_void,
    attr: *mut ibv_srq_attr,
    make: impl FnOnce(&Session, &Pd, SrqSize) -> Result<Arc<Srq>>,
) -> Result<*mut ibv_srq> {
    // SAFETY: the caller guarantees that `attr` can be read and written.
    let (attr, (found, context)) = (unsafe { &mut *attr }, find_pd(pd)?);
    let srq = make(
        &find_context(context)?.session,
        &found,
        SrqSize {
            depth: attr.max_wr,
            sges: attr.max_sge,
        },
    )?;
    SrqSize {
        depth: attr.max_wr,
        sges: attr.max_sge,
    } = srq.size();
    let object = table::insert(context, srq, |_, handle| ibv_srq {
        context,
        srq_context,
        pd,
        handle,
        ..Zero::ZERO
    });
    object.source.set_tag(object.public().expose_provenance());
    Ok(object.public())
}

exported!(
    fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> OrNull<*mut ibv_srq> {
        // SAFETY: the program gave the structure.
        unsafe {
            create(
                pd,
                argument(init, "srq_init_attr")?.srq_context,
                &raw mut (*init).attr,
                Session::create_srq,
            )
        }
    }

    fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> OrErrno {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "srq_attr") }?;
        if mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) != 0 {
            return Err(Error::Unknown {
                what: "srq_attr_mask",
                value: mask as u32,
            });
        }
        let given = |flag, value| (mask & flag != 0).then_some(value);
        let (found, limit) = (find::<Arc<Srq>>(srq)?, given(IBV_SRQ_LIMIT, attr.srq_limit));
        found.modify(given(IBV_SRQ_MAX_WR, attr.max_wr), limit)?;
        Ok(())
    }

    fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> OrErrno {
        let srq = find::<Arc<Srq>>(srq)?;
        let SrqSize { depth, sges } = srq.size();
        // SAFETY: the program gave room for the result.
        unsafe {
            store_result(
                attr,
                "srq_attr",
                ibv_srq_attr {
                    max_wr: depth,
                    max_sge: sges,
                    srq_limit: srq.limit(),
                },
            )
        }
    }

    fn ibv_destroy_srq(srq: *mut ibv_srq) -> OrErrno {
        table::destroy::<Arc<Srq>>(srq)
    }
);

ops_functions!(
    fn ibv_create_srq_ex(
        context: *mut ibv_context,
        init: *mut ibv_srq_init_attr_ex,
    ) -> OrNull<*mut ibv_srq> {
        // SAFETY: the program gave the structure.
        let &ibv_srq_init_attr_ex {
            srq_context,
            comp_mask,
            srq_type,
            pd,
            xrcd,
            cq,
            ..
        } = unsafe { argument(init, "srq_init_attr_ex") }?;
        let xrc = IBV_SRQ_INIT_ATTR_TYPE
            | IBV_SRQ_INIT_ATTR_PD
            | IBV_SRQ_INIT_ATTR_XRCD
            | IBV_SRQ_INIT_ATTR_CQ;
        check_mask(comp_mask, xrc, "tag matching")?;
        let srq_type = match comp_mask & IBV_SRQ_INIT_ATTR_TYPE {
            0 => IBV_SRQT_BASIC,
            _ => srq_type,
        };
        let make = |session: &Session, pd: &Pd, size| match srq_type {
            IBV_SRQT_BASIC => session.create_srq(pd, size),
            IBV_SRQT_XRC if comp_mask == xrc => session.create_xrc_srq(
                pd,
                size,
                &find::<Arc<Xrcd>>(xrcd)?.inner,
                &find::<CqObject>(cq)?.cq,
            ),
            IBV_SRQT_XRC => Err(Error::Invalid(
                "the comp_mask of an XRC SRQ must name its PD, XRC domain and CQ",
            )),
            _ => Err(Error::Unsupported("this type of SRQ")),
        };
        if comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 {
            return Err(Error::Invalid("comp_mask must have IBV_SRQ_INIT_ATTR_PD"));
        }
        check_same_context(context, &find_pd(pd)?.0.context)?;
        // SAFETY: the program gives a structure that can be read and written, and every version has `attr`.
        unsafe { create(pd, srq_context, &raw mut (*init).attr, make) }
    }

    fn ibv_get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> OrErrno {
        let found = find::<Arc<Srq>>(srq)?
            .number()
            .ok_or(Error::Unsupported("the number of an SRQ that is not XRC"))?;
        // SAFETY: the program gave room for the result.
        unsafe { store_result(number, "srq_num", found.get()) }
    }
);
