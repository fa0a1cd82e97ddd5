//! What carries out the calls.

use std::sync::OnceLock;

use super::{Cm, Verbs};
use softverbs_abi::ibv_context;
use softverbs_model::injection::RequestKind;
use softverbs_model::{QpType, Qpn, Result, Status};
use softverbs_observe::events::{Call, Device};

pub trait Backend: Sync {
    fn verbs(&self) -> &'static Verbs;

    fn cm(&self) -> &'static Cm;

    /// What the device of `context` reports.
    ///
    /// # Safety
    /// `context` is an open context of this back end.
    unsafe fn describe(&self, context: *mut ibv_context) -> Option<Device>;

    /// The faults to inject in front of it. Our own device injects its own.
    fn faults(&self) -> Option<&'static dyn Faults> {
        None
    }
}

/// Chooses the calls and the requests that are made to fail.
pub trait Faults: Sync {
    /// Counts a call that is about to be made, and fails if a fault says so.
    fn admit_call(&self, call: &Call<'_>) -> Result<()>;

    /// Counts a request that is about to be posted, and gives the status with which it must fail.
    fn request_status(&self, qpn: Qpn, qp_type: QpType, kind: RequestKind) -> Option<Status>;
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
