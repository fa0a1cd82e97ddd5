//! What the Rust API uses when this crate is linked into a program: the functions under their C names, and
//! private devices. No symbol is exported.

use std::sync::{Arc, Mutex};

use crate::soft::cm::objects::channel::CmaChannel;
use crate::soft::cm::objects::device::CmaDevice;
use crate::soft::devices::{VerbsDevice, devices};
use crate::soft::exports::observe;
use crate::support::convention::OrNull;
use crate::support::guard::call;
use softverbs_abi::*;
use softverbs_device::Driver;
use softverbs_model::{Result, Settings};
use softverbs_os::{lock, program};

pub use crate::functions::*;
pub use crate::soft::device_checker::DeviceChecker;
pub use crate::support::failures::take_failure_reason;
pub use crate::support::sockaddr;

/// The name of the first device that the environment describes.
pub fn first_device() -> Result<&'static str> {
    program::set_linked_in();
    Ok(devices()?[0].adapter.name())
}

/// A device that is not in the device list, so that only the test that made it can open it.
pub struct PrivateDevice {
    /// The connection manager's context, which is opened at the first use and closed first.
    cma_device: Mutex<Option<Arc<CmaDevice>>>,
    verbs_device: VerbsDevice,
    /// Dropped last, so that it sees the connection manager's context close.
    pub checker: Option<DeviceChecker>,
}

impl PrivateDevice {
    pub fn new(settings: &Settings, is_checked: bool) -> Result<Arc<Self>> {
        program::set_linked_in();
        let driver = Driver::new(settings)?;
        Ok(Arc::new(Self {
            cma_device: Mutex::default(),
            checker: is_checked.then(|| {
                observe();
                DeviceChecker::new(&driver.adapter)
            }),
            verbs_device: VerbsDevice::new(driver, 0),
        }))
    }

    fn cma_device(&self) -> Result<Arc<CmaDevice>> {
        let mut open = lock(&self.cma_device);
        let device = match open.take() {
            Some(device) => device,
            None => Arc::new(CmaDevice::open(&self.verbs_device)?),
        };
        Ok(Arc::clone(open.insert(device)))
    }

    pub fn driver(&self) -> &Driver {
        &self.verbs_device.driver
    }

    pub fn to_c(&self) -> *mut ibv_device {
        self.verbs_device.to_c()
    }
}

/// `rdma_create_event_channel`, for the ids of `device`.
pub fn create_event_channel(device: &PrivateDevice) -> *mut rdma_event_channel {
    call::<OrNull<_>>("rdma_create_event_channel", || {
        Ok(CmaChannel::open(device.cma_device()?)?.to_c())
    })
}
