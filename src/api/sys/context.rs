//! A device context, and the device list that it is opened from.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Owned, Verbs, check_ptr, check_status, text};
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked::{self, PrivateDevice};

pub struct Context {
    pub verbs: &'static Verbs,
    pub name: String,
    pub attributes: ibv_device_attr,
    /// A test device is in no device list, so its context holds it.
    raw: Owned<ibv_context, Option<Arc<PrivateDevice>>>,
}

/// The result of `ibv_get_device_list`. Its devices can be opened until it is dropped.
struct DeviceList {
    verbs: &'static Verbs,
    devices: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new(verbs: &'static Verbs) -> Result<Self> {
        let mut count = 0;
        // SAFETY: `count` is writable.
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
            // SAFETY: the list has that many entries, and their devices are live until it is freed.
            unsafe {
                let device = self.devices.add(index).read();
                (text(&(*device).name), device)
            }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from this library, and is freed once. Devices that were opened stay
        // valid.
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
        // SAFETY: `list` keeps the device live during the call.
        unsafe { Self::new(verbs, device, None) }
    }

    pub fn open_private(device: Arc<PrivateDevice>) -> Result<Self> {
        // SAFETY: `device` is a built-in device, and the context holds it.
        unsafe { Self::new(Verbs::BUILT_IN, device.to_c(), Some(device)) }
    }

    /// # Safety
    /// `device` must be a live device of `verbs`.
    unsafe fn new(
        verbs: &'static Verbs,
        device: *mut ibv_device,
        private: Option<Arc<PrivateDevice>>,
    ) -> Result<Self> {
        let mut attributes = ibv_device_attr::ZERO;
        // SAFETY: the caller guarantees the device, and `attributes` is writable.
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

    /// The provider's data path functions.
    pub fn operations(&self) -> ibv_context_ops {
        // SAFETY: the context is live, and its function table never changes.
        unsafe { (*self.as_ptr()).ops }
    }

    /// Returns the provider's extended function table, if that has the member at `offset`. The
    /// table grows downwards from the context, as `verbs_get_ctx_op` in `verbs.h` expects.
    pub fn extensions(&self, offset: usize) -> Option<*const verbs_context> {
        let before = std::mem::offset_of!(verbs_context, context);
        let whole = self
            .as_ptr()
            .wrapping_byte_sub(before)
            .cast::<verbs_context>();
        // SAFETY: the context is live. `sz` is read only if the context is an extended one, and
        // then it lies just before the context.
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

    /// The descriptor that is readable while an asynchronous event is pending.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the context is closed, and the result borrows the
        // context.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// Creates a CM event channel that serves this device.
    pub fn new_cm_channel(&self) -> Result<NonNull<rdma_event_channel>> {
        let channel = match self.raw.parents() {
            Some(device) => linked::create_event_channel(device),
            // SAFETY: the function has no preconditions.
            None => unsafe { (self.verbs.cm()?.rdma_create_event_channel)() },
        };
        check_ptr("rdma_create_event_channel", channel)
    }
}
