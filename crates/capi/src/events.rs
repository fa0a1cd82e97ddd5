//! Completion channels and asynchronous events. The calls that wait for them are in `wait.c`.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use super::arguments::{argument, give};
use super::context;
use super::cq::CompletionQueue;
use super::entry::{OrErrno, OrMinusOne, OrNull, Void, exported};
use super::objects::{self, Rank, Verbs, find};
use super::qp::QueuePair;
use softverbs_abi::*;
use softverbs_device::{Channel, Srq};
use softverbs_model::trace::{Handle, TraceEvent};
use softverbs_model::{Error, EventKind, Port, Result};
use softverbs_os::trace;

impl Verbs for Arc<Channel> {
    type C = ibv_comp_channel;
    type Public = ibv_comp_channel;
    const NAME: &str = "completion channel";
    const RANK: Rank = Rank::Resource;

    fn destroy(&self) -> Result<()> {
        Channel::destroy(self)
    }
}

exported!(
    fn ibv_create_comp_channel(context: *mut ibv_context) -> OrNull<*mut ibv_comp_channel> {
        let channel = Channel::new(&context::find_or_reopen(context)?.context)?;
        Ok(
            objects::register(context, channel, |channel, _| ibv_comp_channel {
                context,
                fd: channel.fd(),
                refcnt: 0,
            })
            .public(),
        )
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> OrErrno {
        objects::destroy::<Arc<Channel>>(channel)
    }

    fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) -> Void {
        let found = find::<CompletionQueue>(cq)?;
        trace::emit(|| TraceEvent::Acknowledged {
            object: Handle::of(cq),
            events,
            are_async: false,
        });
        found.cq.source.acknowledge(events);
        Ok(())
    }

    fn ibv_ack_async_event(event: *mut ibv_async_event) -> Void {
        // SAFETY: the program gave the structure. Every member of the union fits a pointer.
        let (kind, element) =
            unsafe { argument(event, "event").map(|event| (event.event_type, event.element.wq)) }?;
        let kind = EventKind::try_from(kind)?;
        if !kind.has_object() {
            return Ok(());
        }
        trace::emit(|| TraceEvent::Acknowledged {
            object: Handle::of(element),
            events: 1,
            are_async: true,
        });
        match kind {
            EventKind::CqError => find::<CompletionQueue>(element.cast())?
                .cq
                .source
                .acknowledge(1),
            EventKind::SrqLimit => find::<Arc<Srq>>(element.cast())?.source.acknowledge(1),
            _ => find::<QueuePair>(element.cast())?.source().acknowledge(1),
        }
        Ok(())
    }
);

// The two halves of each call in `wait.c`: the descriptor to wait on, and whether the token that came
// from it stood for an event.
exported!(
    fn softverbs_internal_channel_fd(
        channel: *mut ibv_comp_channel,
        cq: *mut *mut ibv_cq,
        cq_context: *mut *mut c_void,
    ) -> OrMinusOne<c_int> {
        if cq.is_null() || cq_context.is_null() {
            return Err(Error::Null("cq or cq_context"));
        }
        let fd = find::<Arc<Channel>>(channel)?.fd();
        trace::emit(|| TraceEvent::Sleeping(Handle::of(channel)));
        Ok(fd)
    }

    /// Leaves `errno` as the wait has set it.
    fn softverbs_internal_wait_failed() -> Void {
        trace::emit(|| TraceEvent::Woken(None));
        Ok(())
    }

    fn softverbs_internal_take_cq_event(
        channel: *mut ibv_comp_channel,
        token: u32,
        cq: *mut *mut ibv_cq,
        cq_context: *mut *mut c_void,
    ) -> OrMinusOne<c_int> {
        let Some(tag) = find::<Arc<Channel>>(channel)?.take(token) else {
            return Ok(0);
        };
        trace::emit(|| TraceEvent::Woken(Some(Handle(tag))));
        let fired: *mut ibv_cq = with_exposed_provenance_mut(tag);
        // SAFETY: the program gave room for both, and the CQ lasts until this event is acknowledged.
        unsafe { give(cq, "cq", fired).and(give(cq_context, "cq_context", (*fired).cq_context)) }
            .map(|()| 1)
    }

    fn softverbs_internal_async_fd(
        context: *mut ibv_context,
        event: *mut ibv_async_event,
    ) -> OrMinusOne<c_int> {
        if event.is_null() {
            return Err(Error::Null("event"));
        }
        Ok(context::find(context)?.context.events.fd())
    }

    fn softverbs_internal_take_async_event(
        context: *mut ibv_context,
        event: *mut ibv_async_event,
    ) -> OrMinusOne<c_int> {
        let Some((kind, tag)) = context::find(context)?.context.events.take() else {
            return Ok(0);
        };
        let mut element = ibv_async_event_element {
            wq: with_exposed_provenance_mut(tag),
        };
        if kind.has_object() {
            let object = Handle(tag);
            trace::emit(|| TraceEvent::Raised { object, kind });
        } else if kind != EventKind::DeviceFatal {
            element.port_num = Port::NUMBER.into();
        }
        // SAFETY: the program gave room for the result.
        unsafe {
            give(
                event,
                "event",
                ibv_async_event {
                    element,
                    event_type: kind as u32,
                },
            )
        }
        .map(|()| 1)
    }
);
