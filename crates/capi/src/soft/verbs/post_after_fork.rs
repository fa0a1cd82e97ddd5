//! The posting functions of a device that needs `ibv_fork_init`. They fail a queue that a fork has left
//! stale (see [`super::fork`]), and then call the ordinary ones. Other devices never come here.

use std::sync::Arc;

use super::fork::{has_quirk, is_any_stale, is_stale};
use super::{post, post_batch};
use crate::soft::entry::ops_functions;
use crate::soft::objects::queues::{CqObject, QpKind, QpObject};
use crate::soft::objects::table::{VerbsObject, from_pointer};
use crate::support::convention::{OrZero, Void};
use softverbs_abi::*;
use softverbs_device::{Context, Srq};
use softverbs_model::Result;

/// The function table for a new context: `ops`, or `ops` with the posting functions of this file.
pub fn context_ops(context: &Context, ops: ibv_context_ops) -> ibv_context_ops {
    if !has_quirk(context) {
        return ops;
    }
    ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        ..ops
    }
}

/// The `ibv_wr_*` functions for a new QP.
pub fn wr_ops(kind: &QpKind) -> ibv_qp_ex {
    match kind {
        QpKind::Regular(qp) if has_quirk(&qp.context) => ibv_qp_ex {
            wr_complete: Some(wr_complete),
            ..post_batch::WR_OPS
        },
        _ => post_batch::WR_OPS,
    }
}

/// # Safety
/// As for [`from_pointer`].
unsafe fn is_stale_queue<T: VerbsObject>(queue: *mut T::Public) -> bool {
    // SAFETY: the caller guarantees that `queue` is null or live.
    is_any_stale()
        && unsafe { from_pointer::<T>(queue) }.is_ok_and(|queue| is_stale(queue.handle()))
}

ops_functions!(
    /// Fails a stale QP, as an adapter does when its doorbell is rung and it finds an old WQE. A QP is
    /// never older than its CQs.
    fn fail_if_stale(qp: *mut ibv_qp) -> Void {
        if !is_any_stale() {
            return Ok(());
        }
        // SAFETY: the inline caller has followed `qp`, whose CQs live as long as it does.
        unsafe {
            let pair = from_pointer::<QpObject>(qp)
                .ok()
                .and_then(|qp| qp.regular().ok());
            if let Some(pair) = pair
                && (is_stale_queue::<CqObject>((*qp).send_cq)
                    || !(*qp).recv_cq.is_null() && is_stale_queue::<CqObject>((*qp).recv_cq))
            {
                pair.fail("a fork has left the adapter on a stale copy of its CQ");
            }
        }
        Ok(())
    }

    fn misses_receives(srq: *mut ibv_srq) -> OrZero<u32> {
        // SAFETY: the inline caller has followed `srq`.
        let is_stale = unsafe { is_stale_queue::<Arc<Srq>>(srq) };

        Result::Ok(is_stale.into())
    }
);

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: these are the arguments of `ibv_post_send`.
    unsafe {
        fail_if_stale(qp);
        post::ibv_post_send(qp, wr, bad)
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: these are the arguments of `ibv_post_recv`.
    unsafe {
        fail_if_stale(qp);
        post::ibv_post_recv(qp, wr, bad)
    }
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: these are the arguments of `ibv_post_srq_recv`.
    unsafe {
        match misses_receives(srq) {
            0 => post::ibv_post_srq_recv(srq, wr, bad),
            _ => 0,
        }
    }
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: this is the argument of `ibv_wr_complete`, which begins with a QP.
    unsafe {
        fail_if_stale(qp.cast());
        post_batch::ibv_wr_complete(qp)
    }
}
