//! An id without a channel: each call waits for its own event, which the id holds until the next.

use std::ptr::null_mut;

use std::sync::Arc;

use super::blocking::Progress;
use super::channel::CmChannel;
use super::delivery::{CmEvent, take};
use super::object::CmId;
use softverbs_abi::*;
use softverbs_device::cm::Id;
use softverbs_model::{Error, Result};

/// Acknowledges the event that a synchronous id holds, and has it hold `next` instead.
pub fn hold(id: &CmId, next: Option<Box<CmEvent>>) {
    let next = next.map_or(null_mut(), |event| Box::into_raw(event).cast());
    let held = id.event().replace(next);
    if !held.is_null() {
        // SAFETY: an id holds only events of ours, and owns them.
        drop(unsafe { Box::from_raw(held.cast::<CmEvent>()) });
    }
}

/// The channel that an id uses now.
pub fn channel_of(id: &CmId) -> Result<Arc<CmChannel>> {
    CmChannel::find(id.channel().get())
}

/// Ends a call on a synchronous id with the outcome of its next event, if that has come.
pub fn finish(id: &CmId) -> Result<Progress> {
    hold(id, None);
    let channel = &channel_of(id)?;
    let Some(event) = take(channel)? else {
        return Ok(Progress::waits_on(channel));
    };
    let rdma_cm_event {
        event: kind,
        status,
        ..
    } = event.public;
    hold(id, Some(event));
    match (kind, status) {
        (_, 0) => Ok(Progress::Done),
        (RDMA_CM_EVENT_REJECTED, _) | (_, 1..) => Err(Error::Expected(libc::ECONNREFUSED)),
        (_, errno) => Err(Error::Expected(-errno)),
    }
}

/// Makes a call that causes an event. Another thread may then destroy an asynchronous id at once.
pub fn start(id: &CmId, call: impl FnOnce(&Id) -> Result<()>) -> Result<Progress> {
    let is_synchronous = id.is_synchronous();
    call(&id.id)?;
    if is_synchronous {
        finish(id)
    } else {
        Ok(Progress::Done)
    }
}

/// As [`start`], for a call whose event is queued before it returns.
pub fn finish_at_once(id: &CmId, call: impl FnOnce(&Id) -> Result<()>) -> Result<()> {
    match start(id, call)? {
        Progress::Done => Ok(()),
        Progress::Waiting(_) => Err(Error::Expected(libc::EAGAIN)),
    }
}
