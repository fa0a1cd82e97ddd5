//! The calls on event channels and events.

use super::blocking::{CallProgress, blocking};
use super::delivery::next_event;
use super::entry::cm_exported;
use super::objects::channel::CmaChannel;
use super::objects::device::CmaDevice;
use super::objects::event::CmaEvent;
use super::objects::id::CmaId;
use super::synchronous::replace_event;
use crate::support::convention::{OrMinusOne, OrNull, Void};
use softverbs_abi::*;
use softverbs_model::Error;

blocking!(
    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) {
        let channel = &CmaChannel::find(channel)?;
        // SAFETY: the program gave room for the result.
        let out = unsafe { event.as_mut() }.ok_or(Error::Null("event"))?;
        let Some(event) = next_event(channel)? else {
            return Ok(CallProgress::waits_on(channel));
        };
        *out = Box::into_raw(event).cast();
        Ok(CallProgress::Done)
    }
);

cm_exported!(
    fn rdma_create_event_channel() -> OrNull<*mut rdma_event_channel> {
        Ok(CmaChannel::open(CmaDevice::first()?)?.to_c())
    }

    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> Void {
        match CmaChannel::optional(channel) {
            Ok(None) | Err(Error::Inherited) => {}
            Ok(Some(channel)) => channel.close(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> OrMinusOne {
        let event = event.cast::<CmaEvent>();
        // SAFETY: the program gives up an event of ours. An inherited one is left alone.
        unsafe {
            if event
                .as_ref()
                .ok_or(Error::Null("the event"))?
                .cma_device
                .check_not_inherited()
                .is_ok()
            {
                drop(Box::from_raw(event));
            }
        }
        Ok(())
    }

    fn rdma_write_cm_event(id: *mut rdma_cm_id, event: u32, status: c_int, arg: u64) -> OrMinusOne {
        if !matches!(event, RDMA_CM_EVENT_USER) {
            return Err(Error::Invalid(
                "a program can write only RDMA_CM_EVENT_USER",
            ));
        }
        // SAFETY: the program gives an id of ours.
        unsafe { CmaId::from_c(id) }?.id.post(event, status, arg)
    }

    fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> OrMinusOne {
        // SAFETY: the program gives an id of ours.
        let id = unsafe { CmaId::from_c(id) }?;
        let channel = CmaChannel::optional(channel)?;
        let channel = channel.as_deref();
        if id.is_synchronous() {
            if channel.is_none_or(|channel| channel.to_c() == id.channel().get()) {
                return Err(Error::Invalid("the id is synchronous already"));
            }
            replace_event(id, None);
        }
        // This comes before the move, or it would also wait for the events that the new channel delivers.
        id.id.await_acknowledgements();
        id.migrate(channel)
    }
);
