//! The verbs that the connection manager calls, as a program would.

use std::ffi::c_int;

pub(super) use crate::context::{ibv_close_device, ibv_open_device};
pub(super) use crate::cq::{ibv_create_cq, ibv_destroy_cq};
pub(super) use crate::domain::{ibv_alloc_pd, ibv_open_xrcd};
pub(super) use crate::events::{ibv_create_comp_channel, ibv_destroy_comp_channel};
pub(super) use crate::qp::{ibv_attach_mcast, ibv_create_qp_ex, ibv_destroy_qp, ibv_detach_mcast};
pub(super) use crate::qp_state::ibv_modify_qp;
pub(super) use crate::srq::{ibv_create_srq_ex, ibv_destroy_srq};
use softverbs_model::{Error, Result};

/// The outcome of a verb that returns an errno. The verb has logged the cause.
pub fn check_errno(errno: c_int) -> Result<()> {
    if errno == 0 {
        Ok(())
    } else {
        Err(Error::Expected(errno))
    }
}

/// The outcome of a verb that has just returned `object`, or null.
pub fn check_pointer<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        let errno = std::io::Error::last_os_error().raw_os_error();
        return Err(Error::Expected(errno.unwrap_or(libc::EIO)));
    }
    Ok(object)
}
