//! What carries out the calls.

use std::sync::OnceLock;

use super::{Cm, Verbs};
use softverbs_abi::ibv_context;
use softverbs_observe::events::Device;

pub trait Backend: Sync {
    fn verbs(&self) -> &'static Verbs;

    fn cm(&self) -> &'static Cm;

    /// What the device of `context` reports.
    ///
    /// # Safety
    /// `context` is an open context of this back end.
    unsafe fn describe(&self, context: *mut ibv_context) -> Option<Device>;
}

/// A library has one back end. This is set once its calls are observed.
static OBSERVED: OnceLock<&'static dyn Backend> = OnceLock::new();

/// Emits events for every call from now on. Contexts that are open already keep their data path as it is.
pub fn observe(backend: &'static dyn Backend) {
    OBSERVED.get_or_init(|| backend);
}

#[inline]
pub fn is_observing() -> bool {
    OBSERVED.get().is_some()
}

#[inline]
pub(super) fn backend() -> &'static dyn Backend {
    *(OBSERVED.get()).expect("wrappers are reached only while calls are observed")
}
