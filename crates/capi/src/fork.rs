//! What a fork does under a profile that needs `ibv_fork_init`.
//!
//! There the parent's next store to a page gives it a copy, and the adapter keeps the original. So
//! the regions and queues that exist at a fork are stale from then on. Only such a device has the
//! posting functions of this file, and others pay nothing for them. With `ibv_fork_init` the parent is
//! safe, and the child lacks the pages of the regions.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::cq::CqObject;
use super::entry::{OrErrno, OrMinusOne, OrZero, Void, exported, ops_functions, set_errno};
use super::objects::{self, CObject, VerbsObject, from_pointer};
use super::qp::{QpKind, QpObject};
use super::{batch, post, process};
use softverbs_abi::*;
use softverbs_device::{Context, Mr, Srq};
use softverbs_model::trace::{Handle, TraceEvent};
use softverbs_model::{Error, Result};
use softverbs_os::{dont_fork, inspect, log, trace};

/// Whether a device with the quirk has been opened.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);
/// The handle of the newest object that a fork has left stale. Handles count up from 1.
static LAST_STALE: AtomicU32 = AtomicU32::new(0);

fn has_quirk(context: &Context) -> bool {
    context.device.profile().quirks.needs_fork_init
}

/// Whether the process has a device that needs `ibv_fork_init`.
fn is_needed() -> bool {
    let needs = |adapter: Arc<softverbs_device::Adapter>| adapter.profile().quirks.needs_fork_init;
    IS_WATCHING.load(Acquire) || process::adapter().is_ok_and(needs)
}

/// As in libibverbs, either variable stands for the call, whatever its value.
fn is_initialized() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    IS_INITIALIZED.load(Acquire) || is_set("RDMAV_FORK_SAFE") || is_set("IBV_FORK_SAFE")
}

/// The functions for a new context.
pub(crate) fn watch(context: &Context, ops: ibv_context_ops) -> ibv_context_ops {
    if !has_quirk(context) {
        return ops;
    }
    if !IS_WATCHING.swap(true, AcqRel) {
        extern "C" fn in_parent() {
            dont_fork::discard();
            // SAFETY: it has no arguments.
            unsafe { softverbs_internal_forked() };
        }
        extern "C" fn in_child() {
            LAST_STALE.store(0, Release);
            dont_fork::unmap_in_child();
        }
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        ..ops
    }
}

/// The `ibv_wr_*` functions for a new QP.
pub(crate) fn batch_functions(kind: &QpKind) -> ibv_qp_ex {
    match kind {
        QpKind::Regular(qp) if has_quirk(&qp.context) => ibv_qp_ex {
            wr_complete: Some(wr_complete),
            ..batch::WR_OPS
        },
        _ => batch::WR_OPS,
    }
}

/// The queues of one kind that are pinned, and not stale yet.
fn pinned<T: VerbsObject>(context: impl Fn(&T) -> &Context) -> Vec<Arc<CObject<T>>> {
    let mut all = objects::all::<T>();
    all.retain(|object| !is_stale(object.handle()) && has_quirk(context(object)));
    all
}

/// The same for regions, which `ibv_rereg_mr` makes fresh again.
fn pinned_regions() -> Vec<Arc<CObject<Mr>>> {
    let mut regions = objects::all::<Mr>();
    regions.retain(|mr| has_quirk(&mr.context) && mr.pinned_addresses().is_some());
    regions
}

/// Every QP has a CQ, so these stand for all queues. Gives the context of one.
fn any_pinned_queue() -> Option<Arc<Context>> {
    let cq = pinned::<CqObject>(|queue| &queue.cq.context).pop();
    let srq = || pinned::<Arc<Srq>>(|srq| &srq.context).pop();
    cq.map(|queue| Arc::clone(&queue.cq.context))
        .or_else(|| srq().map(|srq| Arc::clone(&srq.context)))
}

fn is_stale(handle: u32) -> bool {
    handle <= LAST_STALE.load(Acquire)
}

fn leave_stale() {
    let mut regions = pinned_regions();
    // The pages of a shared mapping are never copied.
    regions.retain(|mr| {
        mr.pinned_addresses()
            .is_some_and(|at| !inspect::is_shared(&at))
    });
    let of_region = || regions.first().map(|mr| Arc::clone(&mr.context));
    let Some(context) = any_pinned_queue().or_else(of_region) else {
        return;
    };
    LAST_STALE.fetch_max(objects::latest_handle(), AcqRel);
    regions.iter().for_each(|mr| mr.set_forked());
    let regions = Vec::from_iter(regions.iter().map(|mr| Handle::of(mr.public())));
    trace::emit(|| TraceEvent::Forked { regions: &regions });
    if !trace::is_on() {
        context.device.log().warn(
            log::kind("fork"),
            "a fork without ibv_fork_init has left this profile's adapter on stale copies of all \
             regions and queues: later posts fail, and bytes go astray",
        );
    }
}

exported!(
    /// Runs in the parent. Every `system` of every program comes here.
    fn softverbs_internal_forked() -> Void {
        if IS_WATCHING.load(Acquire) && !is_initialized() {
            let errno = std::io::Error::last_os_error().raw_os_error();
            leave_stale();
            set_errno(errno.unwrap_or(0));
        }
        Ok(())
    }

    /// Without the quirk there is nothing to do: a region stays with the parent's pages.
    fn ibv_fork_init() -> OrErrno {
        let has_pinned = || any_pinned_queue().is_some() || !pinned_regions().is_empty();
        if IS_WATCHING.load(Acquire) && !is_initialized() && (is_stale(1) || has_pinned()) {
            return Err(Error::Invalid(
                "it comes too late: a region or a queue has been made already",
            ));
        }
        IS_INITIALIZED.store(true, Release);
        Ok(())
    }

    fn ibv_is_fork_initialized() -> OrZero<u32> {
        Ok(match (is_needed(), is_initialized()) {
            (false, _) => IBV_FORK_UNNEEDED,
            (true, false) => IBV_FORK_DISABLED,
            (true, true) => IBV_FORK_ENABLED,
        })
    }

    fn ibv_dontfork_range(_base: *mut c_void, _size: usize) -> OrMinusOne {
        Ok(())
    }

    fn ibv_dofork_range(_base: *mut c_void, _size: usize) -> OrMinusOne {
        Ok(())
    }
);

/// # Safety
/// As for [`trust`].
unsafe fn is_stale_queue<T: VerbsObject>(queue: *mut T::Public) -> bool {
    // SAFETY: the caller's promise.
    LAST_STALE.load(Acquire) != 0
        && unsafe { from_pointer::<T>(queue) }.is_ok_and(|queue| is_stale(queue.handle()))
}

ops_functions!(
    fn before_fork() -> Void {
        if is_initialized() {
            let regions = pinned_regions();
            let ranges = regions.iter().filter_map(|mr| mr.pinned_addresses());
            dont_fork::record(&Vec::from_iter(ranges));
        }
        Ok(())
    }

    /// An adapter that is told of a new entry, and finds an old one, gives up on the QP. A QP is
    /// never older than its CQs.
    fn fail_if_stale(qp: *mut ibv_qp) -> Void {
        if LAST_STALE.load(Acquire) == 0 {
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
                trace::emit(|| TraceEvent::PostedStale(Handle::of(qp)));
                pair.fail_fatally("a fork has left the adapter on a stale copy of its CQ");
            }
        }
        Ok(())
    }

    fn misses_receives(srq: *mut ibv_srq) -> OrZero<u32> {
        // SAFETY: the inline caller has followed `srq`.
        let is_stale = unsafe { is_stale_queue::<Arc<Srq>>(srq) };
        if is_stale {
            trace::emit(|| TraceEvent::PostedStale(Handle::of(srq)));
        }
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
        batch::ibv_wr_complete(qp)
    }
}
