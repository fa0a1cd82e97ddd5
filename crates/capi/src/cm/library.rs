//! What all the ids of a device share: one open context, a PD, and the connection manager. Like
//! librdmacm's, they stay for as long as the device does. A forked child gets its own.

use std::ffi::c_int;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::verbs::{self, check_pointer};
use crate::arguments::{null_terminated_list, store_result};
use crate::context;
use crate::entry::{OrNull, Void, exported};
use crate::listed::VerbsDevice;
use crate::process;
use softverbs_abi::*;
use softverbs_device::cm::Manager;
use softverbs_model::{Error, ReadDepths, Result};
use softverbs_os::{ForkGeneration, lock};

pub(crate) struct CmaDevice {
    generation: ForkGeneration,
    pub manager: Arc<Manager>,
    pub context: *mut ibv_context,
    /// For programs that give none.
    pub pd: *mut ibv_pd,
    /// The most reads and atomics that a QP can have outstanding.
    pub max_depth: ReadDepths,
    is_first_of_several: bool,
    xrcd: Mutex<*mut ibv_xrcd>,
}

// SAFETY: the pointers are verbs objects, which any thread may use.
unsafe impl Send for CmaDevice {}
// SAFETY: as above.
unsafe impl Sync for CmaDevice {}

impl CmaDevice {
    /// That of the first device that the environment describes.
    pub fn get() -> Result<Arc<Self>> {
        process::devices()?[0].cm()
    }

    /// Only [`VerbsDevice::cm`] calls this, once.
    pub fn open(device: &VerbsDevice) -> Result<Self> {
        // SAFETY: each object is used only while it is live.
        let (context, pd) = unsafe {
            let context = check_pointer(verbs::ibv_open_device(device.to_c()))?;
            let pd = check_pointer(verbs::ibv_alloc_pd(context));
            (
                context,
                pd.inspect_err(|_| _ = verbs::ibv_close_device(context))?,
            )
        };
        let device = &context::find(context)?.context.device;
        let adapter = &device.adapter;
        Ok(Self {
            generation: ForkGeneration::current(),
            manager: Manager::start(device),
            context,
            pd,
            max_depth: device.limits().read_depths(),
            is_first_of_several: adapter.place == 0 && adapter.settings.devices.get() > 1,
            xrcd: Mutex::new(null_mut()),
        })
    }

    /// The library of another device, if that is the one on which an id with this address lives.
    ///
    /// A process's devices have the same addresses, and as in Linux the first takes them. So that
    /// the others can be reached, 127.0.0.2 stands for the second, and so on.
    pub fn device_for_address(&self, source: IpAddr) -> Option<Arc<Self>> {
        let IpAddr::V4(source) = source else {
            return None;
        };
        let [127, 0, 0, number @ 2..=255] = source.octets() else {
            return None;
        };
        let devices = process::devices()
            .ok()
            .filter(|_| self.is_first_of_several)?;
        devices.get(usize::from(number) - 1)?.cm().ok()
    }

    /// Refuses what a forked child has inherited.
    pub fn check_not_inherited(&self) -> Result<()> {
        self.generation
            .is_current()
            .then_some(())
            .ok_or(Error::Inherited)
    }

    /// The XRC domain for programs that give none.
    pub fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let mut xrcd = lock(&self.xrcd);
        if xrcd.is_null() {
            let mut attr = ibv_xrcd_init_attr {
                comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                fd: -1,
                oflags: libc::O_CREAT,
            };
            // SAFETY: the context is never closed.
            *xrcd = check_pointer(unsafe { verbs::ibv_open_xrcd(self.context, &mut attr) })?;
        }
        Ok(*xrcd)
    }
}

impl Drop for CmaDevice {
    fn drop(&mut self) {
        // SAFETY: no id is left to use the context. Closing it destroys the domains too.
        unsafe { verbs::ibv_close_device(self.context) };
    }
}

exported!(
    fn rdma_get_devices(num_devices: *mut c_int) -> OrNull<*mut *mut ibv_context> {
        // SAFETY: the program gives room for the count, or does not want it.
        let set_count = |value| drop(unsafe { store_result(num_devices, "num_devices", value) });
        set_count(0);
        let contexts = process::devices()?
            .iter()
            .map(|device| Ok(device.cm()?.context));
        let contexts = contexts.collect::<Result<Vec<_>>>()?;
        set_count(contexts.len() as c_int);
        null_terminated_list(&contexts)
    }

    fn rdma_free_devices(list: *mut *mut ibv_context) -> Void {
        // SAFETY: the program gives up a list that `rdma_get_devices` made.
        unsafe { libc::free(list.cast()) };
        Ok(())
    }
);
