//! Synchronous ids, which have no channel of the program's. Each call waits for its own event, and the id
//! holds that until the next call.

use std::ptr::null_mut;
use std::sync::Arc;

use super::blocking::CallProgress;
use super::delivery::next_event;
use super::objects::channel::CmaChannel;
use super::objects::event::CmaEvent;
use super::objects::id::CmaId;
use softverbs_abi::*;
use softverbs_device::cm::Id;
use softverbs_model::{Error, Result};

/// Acknowledges the event that a synchronous id holds, and stores `next` in its place.
pub fn replace_event(id: &CmaId, next: Option<Box<CmaEvent>>) {
    let next = next.map_or(null_mut(), |event| Box::into_raw(event).cast());
    let held = id.event().replace(next);
    if !held.is_null() {
        // SAFETY: an id holds only events of ours, and owns them.
        drop(unsafe { Box::from_raw(held.cast::<CmaEvent>()) });
    }
}

/// The channel that an id uses now.
pub fn channel_of(id: &CmaId) -> Result<Arc<CmaChannel>> {
    CmaChannel::find(id.channel().get())
}

/// Ends a call on a synchronous id with the outcome of its next event, if that has come.
pub fn complete(id: &CmaId) -> Result<CallProgress> {
    replace_event(id, None);
    let channel = &channel_of(id)?;
    let Some(event) = next_event(channel)? else {
        return Ok(CallProgress::waits_on(channel));
    };
    let rdma_cm_event {
        event: kind,
        status,
        ..
    } = event.public;
    replace_event(id, Some(event));
    match (kind, status) {
        (_, 0) => Ok(CallProgress::Done),
        (RDMA_CM_EVENT_REJECTED, _) | (_, 1..) => Err(Error::Expected(libc::ECONNREFUSED)),
        (_, errno) => Err(Error::Expected(-errno)),
    }
}

/// Makes a call that causes an event. Another thread may then destroy an asynchronous id at once.
pub fn call_and_complete(id: &CmaId, call: impl FnOnce(&Id) -> Result<()>) -> Result<CallProgress> {
    let is_synchronous = id.is_synchronous();
    call(&id.id)?;
    if is_synchronous {
        complete(id)
    } else {
        Ok(CallProgress::Done)
    }
}

/// Like [`call_and_complete`], but for a call whose event is already queued when it returns.
pub fn complete_without_waiting(id: &CmaId, call: impl FnOnce(&Id) -> Result<()>) -> Result<()> {
    match call_and_complete(id, call)? {
        CallProgress::Done => Ok(()),
        CallProgress::Waiting(_) => Err(Error::Expected(libc::EAGAIN)),
    }
}
