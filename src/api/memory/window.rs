//! Memory windows, of type 2.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Access, RemoteRegion, SharedSlice};
use crate::api::sys::{Owned, check_ptr};
use crate::api::work::KeepAlive;
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_abi::*;
use softverbs_os::lock;

/// Access to a part of a [`SharedRegion`](crate::SharedRegion) that is granted to one peer by a
/// request, and taken back by another, with no system call.
///
/// [`Request::bind`](crate::Request::bind) grants it.
/// [`Request::invalidate`](crate::Request::invalidate) on the same queue pair takes it back, and so
/// does the peer's [`Request::send_with_invalidate`](crate::Request::send_with_invalidate). Only
/// then can it be bound again.
///
/// Dropping it ends the access too. A request that names it keeps it until that has ended and the
/// completion queue has been polled, even if the request is unsignaled.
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

/// What a bind points to.
pub struct Binding {
    window: Arc<RawWindow>,
    /// The invalidation that frees its region may still be in the queue.
    earlier: WindowState,
    later: WindowState,
}

impl Binding {
    /// For a bind that the device never got.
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
        // SAFETY: the domain is live, and the window keeps it.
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

    /// What a peer needs to use the latest [`Request::bind`](crate::Request::bind), if one has
    /// been made. Each has a new key. Send it behind that request, on the same queue pair.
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

    /// Moves on to the next key. Gives the request's members, and what those point to.
    pub(in crate::api) fn rebind(
        &mut self,
        slice: &SharedSlice,
        access: Access,
    ) -> (ibv_send_wr_bind_mw, KeepAlive) {
        let mut state = lock(&self.raw.parents().0);
        // A provider names the window by this member, and leaves it to us to keep it current.
        // SAFETY: the window is live, and only a bind, which has `self`, reads the member.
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
