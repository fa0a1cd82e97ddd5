//! The entry macro for the functions of librdmacm.

use std::any::Any;

use super::objects::channel::CmaChannel;
use super::objects::event::CmaEvent;
use super::objects::id::CmaId;
use crate::soft::faults;
use softverbs_abi::*;

/// Like `exported!`, but for functions whose arguments may be ids, event channels or events.
macro_rules! cm_exported {
    ($($functions:tt)*) => {
        $crate::soft::entry::c_functions!(
            pub, true, $crate::soft::cm::entry::context_of, $($functions)*
        );
    };
}
pub(super) use cm_exported;

/// The context that `argument` belongs to, if it is an object of librdmacm or of libibverbs.
///
/// # Safety
/// An argument that points to an id or to an event is null or live.
pub unsafe fn context_of(argument: &dyn Any) -> Option<*mut ibv_context> {
    if let Some(id) = argument.downcast_ref() {
        // SAFETY: the caller guarantees that the id is null or live.
        Some(unsafe { CmaId::from_c(*id) }.ok()?.cma_device.context)
    } else if let Some(event) = argument.downcast_ref::<*mut rdma_cm_event>() {
        // SAFETY: the caller guarantees that the event is null or live, and each event is a `CmaEvent`.
        Some(
            unsafe { event.cast::<CmaEvent>().as_ref() }?
                .cma_device
                .context,
        )
    } else if let Some(channel) = argument.downcast_ref() {
        Some(CmaChannel::find(*channel).ok()?.cma_device.context)
    } else {
        faults::context_of(argument)
    }
}
