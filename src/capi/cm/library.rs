//! What all the ids of a process share: one open device, a PD, and the connection manager. Like
//! librdmacm's device, they stay until the process ends. A forked child gets its own.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::verbs::{self, made};
use crate::abi::*;
use crate::capi::context;
use crate::capi::entry::{OrNull, Void, exported};
use crate::capi::process::Process;
use crate::device::cm::Manager;
use crate::model::{Error, Result};
use crate::os::{Generation, lock};

pub struct Library {
    generation: Generation,
    pub manager: Arc<Manager>,
    pub context: *mut ibv_context,
    /// For programs that give none.
    pub pd: *mut ibv_pd,
    /// The most reads and atomics that a QP can have outstanding.
    pub max_depth: u8,
    xrcd: Mutex<*mut ibv_xrcd>,
}

// SAFETY: the pointers are verbs objects, which any thread may use.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    pub fn get() -> Result<&'static Self> {
        let mut current = lock(&Process::current().cm);
        match *current {
            Some(library) => Ok(library),
            None => Ok(current.insert(Box::leak(Box::new(Self::open()?)))),
        }
    }

    fn open() -> Result<Self> {
        // SAFETY: the list has our one device, and each object is used only while it is live.
        let (context, pd) = unsafe {
            let list = made(verbs::ibv_get_device_list(null_mut()))?;
            let opened = made(verbs::ibv_open_device(*list));
            verbs::ibv_free_device_list(list);
            let context = opened?;
            let pd = made(verbs::ibv_alloc_pd(context));
            (
                context,
                pd.inspect_err(|_| _ = verbs::ibv_close_device(context))?,
            )
        };
        let device = &context::find(context)?.context.device;
        Ok(Self {
            generation: Generation::current(),
            manager: Manager::start(device),
            context,
            pd,
            max_depth: device.limits().rd_atomic,
            xrcd: Mutex::new(null_mut()),
        })
    }

    /// Refuses what a forked child has inherited.
    pub fn check(&self) -> Result<()> {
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
            *xrcd = made(unsafe { verbs::ibv_open_xrcd(self.context, &mut attr) })?;
        }
        Ok(*xrcd)
    }
}

/// The one device, and the null pointer that ends the list.
type DeviceList = [*mut ibv_context; 2];

exported!(
    fn rdma_get_devices(num_devices: *mut c_int) -> OrNull<*mut *mut ibv_context> {
        let library = Library::get();
        // SAFETY: the program gives room for the count, or does not want it.
        if let Some(count) = unsafe { num_devices.as_mut() } {
            *count = library.is_ok().into();
        }
        Ok(Box::into_raw(Box::<DeviceList>::new([library?.context, null_mut()])).cast())
    }

    fn rdma_free_devices(list: *mut *mut ibv_context) -> Void {
        if !list.is_null() {
            // SAFETY: the program gives up a list of ours.
            drop(unsafe { Box::from_raw(list.cast::<DeviceList>()) });
        }
        Ok(())
    }
);
