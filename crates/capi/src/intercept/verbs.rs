//! The exported functions of libibverbs that are observed. The others name a value, convert one, or make
//! objects that only a vendor's adapter has.

use super::backend::backend;
use super::object_events::*;
use super::scope::Scope;
use super::{batch, context_ops};
use crate::support::convention::*;
use softverbs_abi::*;
use softverbs_observe::events::{EventData, Handle, ObjectKind};

/// Calls the macro `$then` with the list. `intercept/wrappers.rs` explains the entries.
#[macro_export]
macro_rules! with_verbs {
    ($then:ident!($($header:tt)*)) => { $then! { $($header)*;
        #[first] Control "C" fn ibv_fork_init() -> OrErrno;
        #[first] Control "C" fn ibv_get_device_list(num_devices: *mut c_int) -> OrNull<*mut *mut ibv_device>;
        Control "C" fn ibv_free_device_list(list: *mut *mut ibv_device) -> Void;
        Control "C" fn ibv_open_device(device: *mut ibv_device) -> OrNull<*mut ibv_context>, after opened();
        Control "C" fn ibv_close_device(context: *mut ibv_context) -> OrMinusOne,
            before destroying(context), after destroyed(context);

        Control "C" fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> OrErrno;
        Control "C" fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> OrErrno;
        Control "C" fn ibv_query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> OrErrno;
        Control "C" fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> OrMinusOne;
        Control "C" fn _ibv_query_gid_ex(
            context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32, size: usize
        ) -> OrErrno;
        Control "C" fn _ibv_query_gid_table(
            context: *mut ibv_context, entries: *mut ibv_gid_entry, max_entries: usize, flags: u32, size: usize
        ) -> OrNegative<isize>;
        Control "C" fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut be16) -> OrMinusOne;
        Control "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: be16) -> OrMinusOne<c_int>;

        Control "C" fn ibv_alloc_pd(context: *mut ibv_context) -> OrNull<*mut ibv_pd>,
            before creating(ObjectKind::Pd), after created(ObjectKind::Pd, &[]);
        Control "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno, before destroying(pd), after destroyed(pd);

        Control "C" fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32) -> OrNull<*mut ibv_mr>,
            before registering(pages(addr, length, None, access)), after registered(pages(addr, length, None, access));
        Control "C" fn ibv_reg_mr_iova(
            pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: u32
        ) -> OrNull<*mut ibv_mr>,
            before registering(pages(addr, length, Some(iova), access)),
            after registered(pages(addr, length, Some(iova), access));
        Control "C" fn ibv_reg_mr_iova2(
            pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: u32
        ) -> OrNull<*mut ibv_mr>,
            before registering(pages(addr, length, Some(iova), access)),
            after registered(pages(addr, length, Some(iova), access));
        Control "C" fn ibv_reg_buf_mr(
            pd: *mut ibv_pd, buf: *mut c_void, addr: *mut c_void, length: usize, access: u32
        ) -> OrNull<*mut ibv_mr>,
            before registering(pages(addr, length, None, access)), after registered(pages(addr, length, None, access));
        Control "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr) -> OrNull<*mut ibv_mr>,
            before registering(region_of(attr)), after registered(region_of(attr));
        Control "C" fn ibv_reg_dmabuf_mr(
            pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: u32
        ) -> OrNull<*mut ibv_mr>,
            before registering(without_pages(iova, length, access)), after registered(without_pages(iova, length, access));
        Control "C" fn ibv_rereg_mr(
            mr: *mut ibv_mr, flags: c_int, pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32
        ) -> OrReregError<IBV_REREG_MR_ERR_CMD>, after reregistered(mr, flags, pages(addr, length, None, access));
        Control "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> OrErrno, before destroying(mr), after destroyed(mr);
        Control "C" fn ibv_alloc_buf(pd: *mut ibv_pd, size: usize, buf: *mut *mut c_void) -> OrNull<*mut c_void>,
            after buffer_allocated(pd, buf);
        Control "C" fn ibv_free_buf(buf: *mut c_void) -> Void, before destroying(buf), after destroyed(buf);

        Control "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> OrNull<*mut ibv_comp_channel>,
            after channel_created();
        Control "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> OrErrno,
            before destroying(channel), after destroyed(channel);
        Control "C" fn ibv_create_cq(
            context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: c_int
        ) -> OrNull<*mut ibv_cq>,
            before creating(ObjectKind::Cq(plain_cq(cqe, channel))), after cq_created(plain_cq(cqe, channel));
        Control "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> OrErrno;
        Control "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> OrErrno, before destroying(cq), after destroyed(cq);
        Wait "C-unwind" fn ibv_get_cq_event(
            channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void
        ) -> OrMinusOne, after cq_event_taken(cq);
        Control "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, nevents: u32) -> Void, before acknowledging_cq(cq, nevents);
        Wait "C-unwind" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> OrMinusOne,
            after async_event_taken(event);
        Control "C" fn ibv_ack_async_event(event: *mut ibv_async_event) -> Void, before acknowledging_async(event);

        Control "C" fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> OrNull<*mut ibv_srq>,
            before creating_srq(attr), after srq_created(attr, None);
        Control "C" fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> OrErrno,
            after srq_modified(srq, attr, mask);
        Control "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> OrErrno;
        Control "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> OrErrno, before destroying(srq), after destroyed(srq);

        Control "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> OrNull<*mut ibv_qp>,
            before creating_qp(attr), after qp_created(attr);
        Control "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> OrErrno,
            before modifying(qp, attr, mask), after qp_modified(qp, attr, mask);
        Control "C" fn ibv_query_qp(
            qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int, init_attr: *mut ibv_qp_init_attr
        ) -> OrErrno;
        Control "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> OrErrno, before destroying_qp(qp), after destroyed(qp);
        Control "C" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> OrErrno;
        Control "C" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> OrErrno;

        Control "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> OrNull<*mut ibv_ah>,
            before creating_ah(attr), after ah_created(attr);
        Control "C" fn ibv_init_ah_from_wc(
            context: *mut ibv_context, port: u8, wc: *mut ibv_wc, grh: *mut ibv_grh, attr: *mut ibv_ah_attr
        ) -> OrMinusOne;
        Control "C" fn ibv_create_ah_from_wc(
            pd: *mut ibv_pd, wc: *mut ibv_wc, grh: *mut ibv_grh, port: u8
        ) -> OrNull<*mut ibv_ah>, after reply_ah_created(wc, grh, port);
        Control "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> OrErrno, before destroying(ah), after destroyed(ah);
    }};
}

with_verbs!(exported_wrappers!(Verbs verbs));

/// # Safety
/// The back end has just opened `context`.
unsafe fn opened(scope: &Scope<'_>, context: *mut ibv_context) {
    // SAFETY: the context is open, and no other thread has it yet.
    let (async_fd, device) = unsafe {
        let device = backend().describe(context);
        context_ops::wrap(context);
        ((*context).async_fd, device)
    };
    let context = Handle::of(context);
    scope.emit(EventData::Created {
        object: context,
        kind: ObjectKind::Context { async_fd },
        uses: &[],
    });
    if let Some(device) = &device {
        scope.emit(EventData::Opened { context, device });
    }
}

/// # Safety
/// `ibv_modify_qp` has just succeeded with these arguments.
unsafe fn qp_modified(
    scope: &Scope<'_>,
    _: c_int,
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) {
    // SAFETY: the call has succeeded, so the QP is live and the attributes can be read.
    unsafe {
        batch::wrap_again(qp);
        modified(scope, qp, &*attr, mask);
    }
}

fn destroying_qp(scope: &Scope<'_>, qp: *mut ibv_qp) {
    batch::forget(qp);
    destroying(scope, qp);
}
