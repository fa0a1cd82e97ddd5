//! Memory windows, of type 2.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Access, RemoteRegion, SharedSlice};
use crate::api::sys::{Owned, check_ptr};
use crate::api::work::KeepAlive;
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_abi::*;
use softverbs_os::lock;

/// A memory window. One request grants a peer access to a part of a
/// [`SharedRegion`](crate::SharedRegion), and another revokes it, with no system call.
///
/// [`Request::bind`](crate::Request::bind) grants the access.
/// [`Request::invalidate`](crate::Request::invalidate) on the same queue pair revokes it, and so
/// does the peer's [`Request::send_with_invalidate`](crate::Request::send_with_invalidate). Only
/// then can the window be bound again.
///
/// Dropping the window also revokes the access. A request that names the window keeps it alive
/// until the request has completed and the completion queue has been polled, even if the request is
/// unsignaled.
pub struct Window {
    raw: Arc<RawWindow>,
}

type RawWindow = Owned<ibv_mw, (Mutex<WindowState>, ProtectionDomain)>;

/// A window's key, and the memory that it was last bound to.
#[derive(Clone)]
struct WindowState {
    key: u32,
    slice: Option<SharedSlice>,
}

/// The objects that a bind request keeps alive while it is in flight.
pub struct Binding {
    window: Arc<RawWindow>,
    /// The previous binding. Its MR must stay registered, because its invalidation may still be in
    /// the send queue.
    earlier: WindowState,
    later: WindowState,
}

impl Binding {
    /// Restores the previous binding, after the device has refused the bind request.
    pub fn undo(&self) {
        let mut state = lock(&self.window.parents().0);
        if state.key == self.later.key {
            *state = self.earlier.clone();
        }
    }
}

impl Window {
    pub(in crate::api) fn new(pd: &ProtectionDomain) -> Result<Self> {
        let device = pd.device();
        let operations = device.context().operations();
        let functions = operations.alloc_mw.zip(operations.dealloc_mw);
        let (alloc_mw, dealloc_mw) = functions
            .filter(|_| device.limits().windows > 0)
            .ok_or(Error::invalid("the device", "has no memory windows"))?;
        // SAFETY: the PD is live, and the new window holds it until it is deallocated.
        unsafe {
            let raw = check_ptr("ibv_alloc_mw", alloc_mw(pd.as_ptr(), IBV_MW_TYPE_2))?;
            let state = Mutex::new(WindowState {
                key: raw.as_ref().rkey,
                slice: None,
            });
            Ok(Self {
                raw: Arc::new(Owned::new(raw, dealloc_mw, (state, pd.clone()))),
            })
        }
    }

    /// The descriptor of the latest [`Request::bind`](crate::Request::bind), if there was one. Each
    /// bind has a new key. Send the descriptor to the peer after the bind, on the same queue pair.
    pub fn remote(&self) -> Option<RemoteRegion> {
        let state = lock(&self.raw.parents().0);
        state.slice.as_ref().map(|slice| {
            let (registration, offset) = slice.location();
            RemoteRegion::new(registration.address(offset), slice.len() as u64, state.key)
        })
    }

    pub(in crate::api) fn pd(&self) -> &ProtectionDomain {
        &self.raw.parents().1
    }

    pub(in crate::api) fn key(&self) -> u32 {
        lock(&self.raw.parents().0).key
    }

    /// Advances the key, as `ibv_inc_rkey` does. Returns the `bind_mw` member of the WR, and the
    /// objects that it points to.
    pub(in crate::api) fn rebind(
        &mut self,
        slice: &SharedSlice,
        access: Access,
    ) -> (ibv_send_wr_bind_mw, KeepAlive) {
        let mut state = lock(&self.raw.parents().0);
        // Providers read the window's current key from `rkey`, and the caller must update it.
        // SAFETY: the window is live. Only the posting of a bind reads `rkey`, and that needs `&mut
        // self`.
        unsafe { (*self.raw.as_ptr()).rkey = state.key };
        let later = WindowState {
            key: state.key & !0xff | state.key.wrapping_add(1) & 0xff,
            slice: Some(slice.clone()),
        };
        let (registration, offset) = slice.location();
        let bind = ibv_send_wr_bind_mw {
            mw: self.raw.as_ptr(),
            rkey: later.key,
            bind_info: ibv_mw_bind_info {
                mr: registration.as_ptr(),
                addr: registration.address(offset),
                length: slice.len() as u64,
                mw_access_flags: access.0.bits(),
            },
        };
        let binding = Binding {
            window: Arc::clone(&self.raw),
            earlier: std::mem::replace(&mut *state, later.clone()),
            later,
        };
        (bind, Arc::new(binding))
    }

    pub(in crate::api) fn keep_alive(&self) -> KeepAlive {
        Arc::clone(&self.raw) as _
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.remote()).finish()
    }
}
