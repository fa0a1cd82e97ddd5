//! What a Rust program gets of this layer when it is linked in: the functions under their C names,
//! and devices that are in no list. No symbol is exported.

use std::cell::Cell;
use std::sync::Arc;

use super::cm::CmChannel;
pub use super::cm::sockaddr;
use super::entry::{OrNull, call};
pub use super::functions::*;
use super::listed::Listed;
pub use super::tested::Bench;
use softverbs_abi::*;
use softverbs_device::Adapter;
use softverbs_model::{Error, Result, Settings};
use softverbs_os::program;

thread_local! {
    /// The function that this thread saw fail last, and why.
    static REFUSAL: Cell<Option<(&'static str, Error)>> = const { Cell::new(None) };
}

/// Keeps the cause of a failure for the caller, who would otherwise have only the errno.
pub(super) fn note_refusal(function: &'static str, error: &Error) {
    let _ = REFUSAL.try_with(|last| match error {
        // A function that was called on the way has said more.
        Error::Expected(_) => {}
        _ => last.set(Some((function, error.clone()))),
    });
}

/// Why `function` has just failed on this thread.
pub fn take_refusal(function: &str) -> Option<String> {
    let (failed, error) = REFUSAL.try_with(Cell::take).ok()??;
    (failed == function).then(|| error.to_string())
}

/// The name of the first device that the environment describes.
pub fn first_device() -> Result<&'static str> {
    program::set_linked_in();
    Ok(super::process::devices()?[0].adapter.name())
}

/// A device that only its maker can open.
pub struct Private {
    listed: Listed,
    /// Dropped last, so that it sees the connection manager's context close.
    pub bench: Option<Bench>,
}

impl Private {
    pub fn new(settings: &Settings, is_checked: bool) -> Result<Arc<Self>> {
        program::set_linked_in();
        let adapter = Adapter::new(settings)?;
        Ok(Arc::new(Self {
            bench: is_checked.then(|| Bench::new(&adapter)),
            listed: Listed::new(adapter, 0),
        }))
    }

    pub fn adapter(&self) -> &Adapter {
        &self.listed.adapter
    }

    pub fn to_c(&self) -> *mut ibv_device {
        self.listed.to_c()
    }
}

/// `rdma_create_event_channel`, for the ids of `device`.
pub fn create_event_channel(device: &Private) -> *mut rdma_event_channel {
    call::<OrNull<_>>("rdma_create_event_channel", || {
        Ok(CmChannel::open(device.listed.cm()?)?.to_c())
    })
}
