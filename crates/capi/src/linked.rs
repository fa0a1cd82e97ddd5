//! What a Rust program gets of this layer when it is linked in: the functions under their C names,
//! and devices that are in no list. No symbol is exported.

use std::cell::Cell;
use std::sync::Arc;

use super::cm::CmaChannel;
pub use super::cm::sockaddr;
use super::entry::{OrNull, call};
pub use super::functions::*;
use super::listed::VerbsDevice;
pub use super::tested::DeviceChecker;
use softverbs_abi::*;
use softverbs_device::Adapter;
use softverbs_model::{Error, Result, Settings};
use softverbs_os::program;

thread_local! {
    /// The function that this thread saw fail last, and why.
    static LAST_FAILURE: Cell<Option<(&'static str, Error)>> = const { Cell::new(None) };
}

/// Keeps the cause of a failure for the caller, who would otherwise have only the errno.
pub(super) fn remember_failure(function: &'static str, error: &Error) {
    let _ = LAST_FAILURE.try_with(|last| match error {
        // A function that was called on the way has said more.
        Error::Expected(_) => {}
        _ => last.set(Some((function, error.clone()))),
    });
}

/// Why `function` has just failed on this thread.
pub fn take_failure_reason(function: &str) -> Option<String> {
    let (failed, error) = LAST_FAILURE.try_with(Cell::take).ok()??;
    (failed == function).then(|| error.to_string())
}

/// The name of the first device that the environment describes.
pub fn first_device() -> Result<&'static str> {
    program::set_linked_in();
    Ok(super::process::devices()?[0].adapter.name())
}

/// A device that only its maker can open.
pub struct PrivateDevice {
    verbs_device: VerbsDevice,
    /// Dropped last, so that it sees the connection manager's context close.
    pub checker: Option<DeviceChecker>,
}

impl PrivateDevice {
    pub fn new(settings: &Settings, is_checked: bool) -> Result<Arc<Self>> {
        program::set_linked_in();
        let adapter = Adapter::new(settings)?;
        Ok(Arc::new(Self {
            checker: is_checked.then(|| DeviceChecker::new(&adapter)),
            verbs_device: VerbsDevice::new(adapter, 0),
        }))
    }

    pub fn adapter(&self) -> &Adapter {
        &self.verbs_device.adapter
    }

    pub fn to_c(&self) -> *mut ibv_device {
        self.verbs_device.to_c()
    }
}

/// `rdma_create_event_channel`, for the ids of `device`.
pub fn create_event_channel(device: &PrivateDevice) -> *mut rdma_event_channel {
    call::<OrNull<_>>("rdma_create_event_channel", || {
        Ok(CmaChannel::open(device.verbs_device.cm()?)?.to_c())
    })
}
