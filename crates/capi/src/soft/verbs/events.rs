//! Completion channels and asynchronous events.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use super::inherited::find_or_reopen;
use crate::soft::entry::exported;
use crate::soft::faults::{self, intercept};
use crate::soft::objects::context::find_context;
use crate::soft::objects::queues::{CqObject, QpObject};
use crate::soft::objects::table::{self, find};
use crate::support::arguments::{argument, store_result};
use crate::support::convention::{OrErrno, OrMinusOne, OrNull, Void};
use crate::support::guard::{call, preserving_errno, recv};
use softverbs_abi::*;
use softverbs_device::{Channel, Srq};
use softverbs_model::{Error, EventKind, Port, Result};

exported!(
    fn ibv_create_comp_channel(context: *mut ibv_context) -> OrNull<*mut ibv_comp_channel> {
        let channel = Channel::new(&find_or_reopen(context)?.context)?;
        Ok(
            table::insert(context, channel, |channel, _| ibv_comp_channel {
                context,
                fd: channel.fd(),
                refcnt: 0,
            })
            .public(),
        )
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> OrErrno {
        table::destroy::<Arc<Channel>>(channel)
    }

    fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) -> Void {
        let found = find::<CqObject>(cq)?;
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
        match kind {
            EventKind::CqError => find::<CqObject>(element.cast())?.cq.source.acknowledge(1),
            EventKind::SrqLimit => find::<Arc<Srq>>(element.cast())?.source.acknowledge(1),
            _ => find::<QpObject>(element.cast())?.source().acknowledge(1),
        }
        Ok(())
    }
);

// Programs cancel threads that sleep in the next two calls, and that unwinding must meet neither the
// panic guard nor a value that needs dropping. So each call sleeps between two guarded steps, which
// are kept out of its frame: one finds the descriptor, and one takes the event.

pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    const NAME: &str = "ibv_get_cq_event";
    let fd = guarded_step(NAME, move || {
        intercept!(faults::context_of, ibv_get_cq_event(channel))?;
        if cq.is_null() || cq_context.is_null() {
            return Err(Error::Null("cq or cq_context"));
        }
        let found = find::<Arc<Channel>>(channel)?;
        found.note_sleeper();
        Ok(found.fd())
    });
    let result = wait_for_event(NAME, fd, move |token| {
        let found = find::<Arc<Channel>>(channel)?;
        let Some(tag) = found.take(token) else {
            return Ok(false);
        };
        found.forget_sleeper();
        let fired: *mut ibv_cq = with_exposed_provenance_mut(tag);
        // SAFETY: the program gave room for both, and the CQ lasts until this event is acknowledged.
        unsafe {
            store_result(cq, "cq", fired)?;
            store_result(cq_context, "cq_context", (*fired).cq_context)?;
        }
        Ok(true)
    });
    if fd >= 0 && result < 0 {
        guarded_step(NAME, move || {
            preserving_errno(|| {
                find::<Arc<Channel>>(channel)
                    .inspect(|it| it.forget_sleeper())
                    .is_ok()
            });
            Ok(0)
        });
    }
    result
}

pub unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    const NAME: &str = "ibv_get_async_event";
    let fd = guarded_step(NAME, move || {
        intercept!(faults::context_of, ibv_get_async_event(context))?;
        if event.is_null() {
            return Err(Error::Null("event"));
        }
        Ok(find_context(context)?.context.events.fd())
    });
    wait_for_event(NAME, fd, move |_| {
        let Some((kind, tag)) = find_context(context)?.context.events.take() else {
            return Ok(false);
        };
        let mut element = ibv_async_event_element {
            wq: with_exposed_provenance_mut(tag),
        };
        if !kind.has_object() && kind != EventKind::DeviceFatal {
            element.port_num = Port::NUMBER.into();
        }
        let event_type = kind as u32;
        // SAFETY: the program gave room for the result.
        unsafe {
            store_result(
                event,
                "event",
                ibv_async_event {
                    element,
                    event_type,
                },
            )
        }?;
        Ok(true)
    })
}

/// Runs `step` under the panic guard, in a frame of its own. Returns -1 if it fails.
#[inline(never)]
fn guarded_step(name: &'static str, step: impl FnOnce() -> Result<c_int> + Copy) -> c_int {
    call::<OrMinusOne<c_int>>(name, step)
}

/// Receives tokens from `fd` until `take` finds an event for one. Returns 0, or -1 with `errno` set. An
/// `fd` of -1 means that an earlier step has failed.
///
/// One `recv` obeys the program's `O_NONBLOCK` and `SA_RESTART` as a `read` of the kernel's event file does.
fn wait_for_event(
    name: &'static str,
    fd: c_int,
    take: impl Fn(u32) -> Result<bool> + Copy,
) -> c_int {
    let mut token = 0u32;
    // SAFETY: the buffer is `token`, and the length is its size.
    while fd >= 0 && unsafe { recv(fd, (&raw mut token).cast(), size_of::<u32>(), 0) } >= 0 {
        match guarded_step(name, move || take(token).map(c_int::from)) {
            0 => {}
            taken => return taken.min(0),
        }
    }
    -1
}
