//! Delivers the [`Hint`]s of the device to the checker. With no checker, each costs one branch.

use std::sync::OnceLock;

use softverbs_model::trace::Hint;

/// Takes a hint, perhaps under the device's locks. Returns whether it has explained it to the user.
pub type HintListener = fn(&Hint<'_>) -> bool;

static LISTENER: OnceLock<HintListener> = OnceLock::new();

pub fn listen(listener: HintListener) {
    LISTENER.get_or_init(|| listener);
}

#[inline(always)]
pub fn is_on() -> bool {
    LISTENER.get().is_some()
}

/// Returns whether the checker has explained the hint to the user, so that it need not be logged.
#[inline(always)]
pub fn emit<'a>(hint: impl FnOnce() -> Hint<'a>) -> bool {
    is_on() && deliver(&hint())
}

#[cold]
#[inline(never)]
fn deliver(hint: &Hint<'_>) -> bool {
    LISTENER.get().is_some_and(|listener| listener(hint))
}
