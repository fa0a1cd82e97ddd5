//! An open device, and the list in which it was found.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Owned, Verbs, check_ptr, check_status, text};
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked::{self, Private};

pub struct Context {
    pub verbs: &'static Verbs,
    pub name: String,
    pub attributes: ibv_device_attr,
    /// Its parent is the device, if no list has that.
    raw: Owned<ibv_context, Option<Arc<Private>>>,
}

/// The devices of a library. They can be opened while this is held.
struct DeviceList {
    verbs: &'static Verbs,
    devices: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new(verbs: &'static Verbs) -> Result<Self> {
        let mut count = 0;
        // SAFETY: there is room for the count.
        let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
        match check_ptr("ibv_get_device_list", list) {
            Ok(devices) => Ok(Self {
                verbs,
                devices,
                len: count as usize,
            }),
            Err(Error::Call {
                errno: libc::ENOSYS,
                ..
            }) => Err(Error::NoDevice {
                reason: "the kernel has no RDMA driver loaded".into(),
            }),
            Err(error) => Err(error),
        }
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        (0..self.len).map(|index| {
            // SAFETY: the list has so many devices.
            unsafe {
                let device = self.devices.add(index).read();
                (text(&(*device).name), device)
            }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: it is this library's list. A device that was opened outlives it.
        unsafe { (self.verbs.ibv_free_device_list)(self.devices.as_ptr()) };
    }
}

impl Context {
    pub fn names(verbs: &'static Verbs) -> Result<Vec<String>> {
        Ok(DeviceList::new(verbs)?
            .iter()
            .map(|(name, _)| name)
            .collect())
    }

    pub fn open(verbs: &'static Verbs, wanted: &str) -> Result<Self> {
        let list = DeviceList::new(verbs)?;
        let Some((_, device)) = list.iter().find(|(name, _)| name == wanted) else {
            let names: Vec<_> = list.iter().map(|(name, _)| name).collect();
            let reason = format!("none is named {wanted:?}; the system has {names:?}");
            return Err(Error::NoDevice { reason });
        };
        // SAFETY: the list is held.
        unsafe { Self::new(verbs, device, None) }
    }

    pub fn open_private(device: Arc<Private>) -> Result<Self> {
        // SAFETY: the context keeps the device.
        unsafe { Self::new(Verbs::BUILT_IN, device.to_c(), Some(device)) }
    }

    /// # Safety
    /// `device` is a live one of `verbs`.
    unsafe fn new(
        verbs: &'static Verbs,
        device: *mut ibv_device,
        private: Option<Arc<Private>>,
    ) -> Result<Self> {
        let mut attributes = ibv_device_attr::ZERO;
        // SAFETY: the caller's promise, and there is room for the attributes.
        let (name, raw) = unsafe {
            let raw = check_ptr("ibv_open_device", (verbs.ibv_open_device)(device))?;
            let raw = Owned::new(raw, verbs.ibv_close_device, private);
            let queried = (verbs.ibv_query_device)(raw.as_ptr(), &mut attributes);
            check_status("ibv_query_device", queried)?;
            (text(&(*device).name), raw)
        };
        Ok(Self {
            verbs,
            name,
            attributes,
            raw,
        })
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    /// The functions of the data path.
    pub fn operations(&self) -> ibv_context_ops {
        // SAFETY: the context is live, and these never change.
        unsafe { (*self.as_ptr()).ops }
    }

    /// The further functions, if the provider has at least those from `offset` on.
    pub fn extensions(&self, offset: usize) -> Option<*const verbs_context> {
        let before = std::mem::offset_of!(verbs_context, context);
        let whole = self
            .as_ptr()
            .wrapping_byte_sub(before)
            .cast::<verbs_context>();
        // SAFETY: the context is live. If it says so, the size lies just before it.
        let has_them = unsafe {
            (*self.as_ptr()).abi_compat == VERBS_ABI_IS_EXTENDED
                && (*whole).sz >= size_of::<verbs_context>() - offset
        };
        has_them.then_some(whole.cast_const())
    }

    pub fn completion_vectors(&self) -> u32 {
        // SAFETY: the context is live.
        unsafe { (*self.as_ptr()).num_comp_vectors as u32 }
    }

    /// Readable while an asynchronous event waits.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// An event channel of the connection manager that serves this device.
    pub fn new_cm_channel(&self) -> Result<NonNull<rdma_event_channel>> {
        let channel = match self.raw.parents() {
            Some(device) => linked::create_event_channel(device),
            // SAFETY: it takes no arguments.
            None => unsafe { (self.verbs.cm()?.rdma_create_event_channel)() },
        };
        check_ptr("rdma_create_event_channel", channel)
    }
}
