//! A device as programs see it: the `ibv_device` of one [`Adapter`].

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::arguments::{argument, c_string};
use super::cm::CmaDevice;
use super::process;
use softverbs_abi::*;
use softverbs_device::Adapter;
use softverbs_model::Result;
use softverbs_os::{ForkGeneration, lock};

/// It must outlive the contexts and the event channels that are opened on it. Those that the
/// environment describes are never freed.
#[repr(C)]
pub struct VerbsDevice {
    device: ibv_device,
    /// `mlx5dv_is_supported` reads the pointer that follows the device.
    provider: *const c_void,
    generation: ForkGeneration,
    cm: Mutex<Option<Arc<CmaDevice>>>,
    pub adapter: Arc<Adapter>,
}

// SAFETY: the pointers in it are null, and nothing writes them.
unsafe impl Send for VerbsDevice {}
// SAFETY: as above.
unsafe impl Sync for VerbsDevice {}

impl VerbsDevice {
    /// `place` is its place in its list. It must not move once [`VerbsDevice::to_c`] has been called.
    pub fn new(adapter: Arc<Adapter>, place: usize) -> Self {
        let node = format!("uverbs{place}");
        Self {
            device: ibv_device {
                node_type: IBV_NODE_CA,
                transport_type: IBV_TRANSPORT_IB,
                name: c_string(adapter.name()),
                dev_name: c_string(&node),
                dev_path: c_string(&format!("/sys/class/infiniband_verbs/{node}")),
                ibdev_path: c_string(&format!("/sys/class/infiniband/{}", adapter.name())),
                ..ibv_device::ZERO
            },
            provider: std::ptr::null(),
            generation: ForkGeneration::current(),
            cm: Mutex::default(),
            adapter,
        }
    }

    pub fn to_c(&self) -> *mut ibv_device {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// The device at `device`. In a forked child, that is the one which has taken its place.
    ///
    /// # Safety
    /// `device` is null, or one of ours that outlives the result.
    pub unsafe fn from_c<'a>(device: *mut ibv_device) -> Result<&'a Self> {
        // SAFETY: the caller's promise; the public part comes first.
        let verbs_device = unsafe { argument(device.cast::<Self>(), "device") }?;
        if verbs_device.generation.is_current() {
            return Ok(verbs_device);
        }
        process::successor(device)
    }

    /// Its connection manager, which is started at the first use.
    pub fn cm(&self) -> Result<Arc<CmaDevice>> {
        let mut current = lock(&self.cm);
        let library = match current.take() {
            Some(library) => library,
            None => Arc::new(CmaDevice::open(self)?),
        };
        Ok(Arc::clone(current.insert(library)))
    }
}
