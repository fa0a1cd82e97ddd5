//! The tap by which the checker sees what happens. With no listener, it costs one branch.

use std::sync::OnceLock;

use softverbs_model::trace::TraceEvent;

/// Takes an event, perhaps under the device's locks. Says whether it has explained it to the user.
pub type TraceListener = fn(&TraceEvent<'_>) -> bool;

static LISTENER: OnceLock<TraceListener> = OnceLock::new();

pub fn listen(listener: TraceListener) {
    LISTENER.get_or_init(|| listener);
}

#[inline(always)]
pub fn is_on() -> bool {
    LISTENER.get().is_some()
}

/// Says whether the event has been explained, and so need not be logged.
#[inline(always)]
pub fn emit<'a>(event: impl FnOnce() -> TraceEvent<'a>) -> bool {
    is_on() && deliver(&event())
}

#[cold]
#[inline(never)]
fn deliver(event: &TraceEvent<'_>) -> bool {
    LISTENER.get().is_some_and(|listener| listener(event))
}
