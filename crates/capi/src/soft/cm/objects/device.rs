//! What all the ids of a device share: one open context, a PD, and the connection manager. Like
//! librdmacm's, they stay for as long as the device does. A forked child gets its own.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use crate::soft::devices::{VerbsDevice, devices};
use crate::soft::objects::context::find_context;
use crate::soft::verbs::{self, extended};
use crate::support::convention::check_pointer;
use crate::support::per_process::PerProcess;
use softverbs_abi::*;
use softverbs_device::cm::Manager;
use softverbs_model::{Error, ReadDepths, Result};
use softverbs_os::{ForkGeneration, lock};

pub struct CmaDevice {
    generation: ForkGeneration,
    pub manager: Arc<Manager>,
    pub context: *mut ibv_context,
    /// The PD for programs that give none.
    pub pd: *mut ibv_pd,
    /// The most reads and atomics that a QP can have outstanding.
    pub max_depth: ReadDepths,
    is_first_of_several: bool,
    xrcd: Mutex<*mut ibv_xrcd>,
}

// SAFETY: the pointers are verbs objects, which any thread may use.
unsafe impl Send for CmaDevice {}
// SAFETY: the verbs allow calls on one context, PD or XRC domain from several threads at once.
unsafe impl Sync for CmaDevice {}

impl CmaDevice {
    /// The `CmaDevice` of the first device that the environment describes.
    pub fn first() -> Result<Arc<Self>> {
        Self::of(&devices()?[0])
    }

    /// The `CmaDevice` of a device that the environment describes. It is opened at the first use.
    pub fn of(device: &'static VerbsDevice) -> Result<Arc<Self>> {
        static OPEN: PerProcess<Mutex<BTreeMap<usize, Arc<CmaDevice>>>> = PerProcess::new();
        Ok(match OPEN.lock().entry(device.to_c().addr()) {
            Entry::Occupied(open) => Arc::clone(open.get()),
            Entry::Vacant(absent) => Arc::clone(absent.insert(Arc::new(Self::open(device)?))),
        })
    }

    /// Opens the context and the PD that the ids of `device` share.
    pub fn open(device: &VerbsDevice) -> Result<Self> {
        // SAFETY: each object is used only while it is live.
        let (context, pd) = unsafe {
            let context = check_pointer((verbs::for_cm().ibv_open_device)(device.to_c()))?;
            let pd = check_pointer((verbs::for_cm().ibv_alloc_pd)(context));
            (
                context,
                pd.inspect_err(|_| _ = (verbs::for_cm().ibv_close_device)(context))?,
            )
        };
        let opened = find_context(context)?;
        let adapter = &opened.context.device.adapter;
        Ok(Self {
            generation: ForkGeneration::current(),
            manager: opened.session.start_cm(),
            context,
            pd,
            max_depth: adapter.limits.read_depths(),
            is_first_of_several: adapter.place == 0 && adapter.settings.devices.get() > 1,
            xrcd: Mutex::new(null_mut()),
        })
    }

    /// The device that an id with this address belongs to, if that is not this one.
    ///
    /// All of a process's devices have the same addresses, and as in Linux the first device gets them. So
    /// that the others can be reached, 127.0.0.2 stands for the second, and so on.
    pub fn device_for_address(&self, source: IpAddr) -> Option<Arc<Self>> {
        let IpAddr::V4(source) = source else {
            return None;
        };
        let [127, 0, 0, number @ 2..=255] = source.octets() else {
            return None;
        };
        let devices = devices().ok().filter(|_| self.is_first_of_several)?;
        Self::of(devices.get(usize::from(number) - 1)?).ok()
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
            *xrcd = check_pointer(unsafe { extended::open_xrcd(self.context, &mut attr) })?;
        }
        Ok(*xrcd)
    }
}

impl Drop for CmaDevice {
    fn drop(&mut self) {
        // SAFETY: no id is left to use the context. Closing it destroys the domains too.
        unsafe { (verbs::for_cm().ibv_close_device)(self.context) };
    }
}
