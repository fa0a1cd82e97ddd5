//! What a Rust program gets of this layer when it is linked in: the functions under their C names,
//! and devices that are in no list. No symbol is exported.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

pub use super::address::{ibv_create_ah, ibv_create_ah_from_wc, ibv_destroy_ah};
use super::cm::CmChannel;
pub use super::cm::linked::*;
pub use super::cm::sockaddr;
pub use super::context::{
    ibv_close_device, ibv_free_device_list, ibv_get_device_list, ibv_open_device,
};
pub use super::cq::{ibv_create_cq, ibv_destroy_cq, ibv_resize_cq};
pub use super::domain::{ibv_alloc_pd, ibv_dealloc_pd};
use super::entry::{OrNull, call};
pub use super::events::{
    ibv_ack_async_event, ibv_ack_cq_events, ibv_create_comp_channel, ibv_destroy_comp_channel,
    softverbs_internal_async_fd, softverbs_internal_channel_fd,
    softverbs_internal_take_async_event, softverbs_internal_take_cq_event,
    softverbs_internal_wait_failed,
};
use super::listed::Listed;
pub use super::qp::{ibv_create_qp, ibv_destroy_qp, ibv_qp_to_qp_ex};
pub use super::qp_state::{ibv_modify_qp, ibv_query_qp};
pub use super::query::{_ibv_query_gid_ex, ibv_query_device, ibv_query_port};
pub use super::region::{ibv_dereg_mr, softverbs_reg_fresh_mr};
pub use super::srq::{ibv_create_srq, ibv_destroy_srq, ibv_modify_srq};
pub use super::tested::Bench;
use softverbs_abi::*;
use softverbs_device::Adapter;
use softverbs_model::{Error, Result, Settings};
use softverbs_os::program;

thread_local! {
    /// The function that this thread saw fail last, and why.
    static REFUSAL: Cell<Option<(&'static str, Error)>> = const { Cell::new(None) };
}

/// Keeps the cause of a failure for the caller, who would otherwise have only the errno.
pub(super) fn note_refusal(function: &'static str, error: &Error) {
    let _ = REFUSAL.try_with(|last| match error {
        // A function that was called on the way has said more.
        Error::Expected(_) => {}
        _ => last.set(Some((function, error.clone()))),
    });
}

/// Why `function` has just failed on this thread.
pub fn take_refusal(function: &str) -> Option<String> {
    let (failed, error) = REFUSAL.try_with(Cell::take).ok()??;
    (failed == function).then(|| error.to_string())
}

/// The name of the first device that the environment describes.
pub fn first_device() -> Result<&'static str> {
    program::set_linked_in();
    Ok(super::process::devices()?[0].adapter.name())
}

/// A device that only its maker can open.
pub struct Private {
    listed: Listed,
    /// Dropped last, so that it sees the connection manager's context close.
    pub bench: Option<Bench>,
}

impl Private {
    pub fn new(settings: &Settings, is_checked: bool) -> Result<Arc<Self>> {
        program::set_linked_in();
        let adapter = Adapter::new(settings)?;
        Ok(Arc::new(Self {
            bench: is_checked.then(|| Bench::new(&adapter)),
            listed: Listed::new(adapter, 0),
        }))
    }

    pub fn adapter(&self) -> &Adapter {
        &self.listed.adapter
    }

    pub fn to_c(&self) -> *mut ibv_device {
        self.listed.to_c()
    }
}

/// `rdma_create_event_channel`, for the ids of `device`.
pub fn create_event_channel(device: &Private) -> *mut rdma_event_channel {
    call::<OrNull<_>>("rdma_create_event_channel", || {
        Ok(CmChannel::open(device.listed.cm()?)?.to_c())
    })
}

/// As the loops of `wait.c`, which is not linked in. Nobody cancels a Rust thread.
fn take_event(fd: c_int, take: impl Fn(u32) -> c_int) -> c_int {
    let mut token = 0u32;
    // SAFETY: there is room for one token.
    while fd >= 0 && unsafe { libc::recv(fd, (&raw mut token).cast(), 4, 0) } >= 0 {
        match take(token) {
            0 => {}
            taken => return taken.min(0),
        }
    }
    -1
}

/// # Safety
/// As the manual says.
pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let fd = softverbs_internal_channel_fd(channel, cq, cq_context);
        let result = take_event(fd, |token| {
            softverbs_internal_take_cq_event(channel, token, cq, cq_context)
        });
        if result < 0 {
            softverbs_internal_wait_failed();
        }
        result
    }
}

/// # Safety
/// As the manual says.
pub unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let fd = softverbs_internal_async_fd(context, event);
        take_event(fd, |_| softverbs_internal_take_async_event(context, event))
    }
}
