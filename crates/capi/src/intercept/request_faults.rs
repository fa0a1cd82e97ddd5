//! Makes a request fail on an adapter that knows nothing of injected faults.
//!
//! In its place goes a send with an invalid lkey. That fails in its turn, moves the QP to its error state and
//! flushes what follows, as any failed request does. Its completion then gets the status that was asked for.

use std::collections::HashMap;
use std::sync::Mutex;

use super::scope::Scope;
use crate::support::per_process::PerProcess;
use softverbs_abi::*;
use softverbs_model::injection::RequestKind;
use softverbs_model::{Key, Operation, Qpn, Sge, Status};
use softverbs_observe::events::Handle;

/// No region has an address in the last page, whatever its key.
pub const INVALID_SGE: Sge = Sge {
    addr: !0xfff,
    length: 8,
    lkey: Key(u32::MAX),
};

/// The id and the status of each request that is yet to fail, by its CQ and its QP's number.
type Pending = HashMap<(Handle, Qpn), Vec<(u64, Status)>>;

static PENDING: PerProcess<Mutex<Pending>> = PerProcess::new();

/// # Safety
/// `qp` can be read.
unsafe fn key_of(qp: *mut ibv_qp) -> (Handle, Qpn) {
    // SAFETY: the caller guarantees the QP.
    unsafe { (Handle::of((*qp).send_cq), Qpn::new((*qp).qp_num)) }
}

/// Counts a request that is about to be posted, and returns whether a fault has chosen it.
///
/// # Safety
/// `qp` can be read.
#[inline]
pub unsafe fn must_fail(
    scope: &Scope<'_>,
    qp: *mut ibv_qp,
    id: u64,
    operation: &Operation,
) -> bool {
    let Some(faults) = scope
        .faults()
        .filter(|_| operation.gathers() || operation.scatters())
    else {
        return false;
    };
    // SAFETY: the caller guarantees the QP.
    let (key, qp_type) = unsafe { (key_of(qp), (*qp).qp_type.try_into()) };
    let kind = RequestKind::of(operation.opcode());
    let status = qp_type
        .ok()
        .and_then(|qp_type| faults.request_status(key.1, qp_type, kind));
    status
        .inspect(|status| PENDING.lock().entry(key).or_default().push((id, *status)))
        .is_some()
}

/// Forgets a chosen request, which has not been posted after all.
///
/// # Safety
/// `qp` can be read.
pub unsafe fn cancel(qp: *mut ibv_qp, id: u64) {
    // SAFETY: the caller guarantees the QP.
    take(unsafe { key_of(qp) }, id);
}

fn take(key: (Handle, Qpn), id: u64) -> Option<Status> {
    let mut all = softverbs_os::lock(PENDING.get()?);
    let pending = all.get_mut(&key)?;
    let (_, status) = pending.remove(pending.iter().position(|(chosen, _)| *chosen == id)?);
    all.retain(|_, pending| !pending.is_empty());
    Some(status)
}

/// Gives a failed completion the status of its injected fault, and returns whether it has one.
#[inline]
pub fn apply(cq: Handle, wc: &mut ibv_wc) -> bool {
    if wc.status == Status::Success as u32 {
        return false;
    }
    // A chosen request that is flushed behind an earlier failure keeps that status.
    let chosen = take((cq, Qpn::new(wc.qp_num)), wc.wr_id);
    let status = chosen.filter(|_| wc.status != Status::Flushed as u32);
    status
        .inspect(|status| wc.status = *status as u32)
        .is_some()
}

/// The members of a work request that are replaced to make it fail.
#[derive(Clone, Copy)]
pub struct Replaced {
    pub wr: *mut ibv_send_wr,
    opcode: u32,
    send_flags: u32,
    list: (*mut ibv_sge, c_int),
}

impl Replaced {
    /// Turns `wr` into a send that fails.
    ///
    /// # Safety
    /// `wr` can be read and written.
    pub unsafe fn new(wr: *mut ibv_send_wr) -> Self {
        static LIST: Sge = INVALID_SGE;
        let failing = Self {
            wr,
            opcode: IBV_WR_SEND,
            send_flags: 0,
            list: ((&raw const LIST).cast_mut(), 1),
        };
        // SAFETY: the caller guarantees the request.
        unsafe { failing.swap() }
    }

    /// Stores these members in the request, and returns those that it had.
    ///
    /// # Safety
    /// The request can still be read and written.
    pub unsafe fn swap(self) -> Self {
        use std::ptr::replace;
        let wr = self.wr;
        // SAFETY: the caller guarantees the request.
        unsafe {
            Self {
                wr,
                opcode: replace(&raw mut (*wr).opcode, self.opcode),
                send_flags: replace(&raw mut (*wr).send_flags, self.send_flags),
                list: (
                    replace(&raw mut (*wr).sg_list, self.list.0),
                    replace(&raw mut (*wr).num_sge, self.list.1),
                ),
            }
        }
    }
}
