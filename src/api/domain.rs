//! Protection domains.

use std::fmt;
use std::sync::Arc;

use super::sys::{Owned, check_ptr};
use super::{Access, Buffer, Device, Error, Pool, Result, SharedRegion, Window};
use softverbs_abi::ibv_pd;

/// A protection domain: a set of memory regions, and the queue pairs that may use them.
///
/// A peer can reach a [`SharedRegion`] through any queue pair of the region's domain, and through
/// no other. A clone refers to the same domain.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Owned<ibv_pd, Device>>);

impl ProtectionDomain {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let verbs = device.verbs();
        // SAFETY: the context is live. The new PD holds the device, and only `Owned` deallocates
        // it.
        let raw = unsafe {
            let raw = check_ptr(
                "ibv_alloc_pd",
                (verbs.ibv_alloc_pd)(device.context().as_ptr()),
            )?;
            Owned::new(raw, verbs.ibv_dealloc_pd, device.clone())
        };
        Ok(Self(Arc::new(raw)))
    }

    /// The device that the domain belongs to.
    pub fn device(&self) -> &Device {
        self.0.parents()
    }

    /// Allocates and registers one empty buffer. Registration is slow, so reuse the buffer, or use
    /// a [`Pool`] for many.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.pool(1, capacity)?.take().expect("a new pool is full"))
    }

    /// Allocates `count` buffers of `capacity` bytes each, and registers them as one MR.
    pub fn pool(&self, count: usize, capacity: usize) -> Result<Pool> {
        Pool::new(self, count, capacity)
    }

    /// Allocates and registers `len` bytes of zeros, which peers may use as `access` allows.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<SharedRegion> {
        SharedRegion::new(self, len, access)
    }

    /// Allocates a memory window, which starts unbound.
    pub fn window(&self) -> Result<Window> {
        Window::new(self)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_pd {
        self.0.as_ptr()
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns an error that names `attribute`, unless `owner` is this domain.
    #[inline]
    pub(super) fn check_owns(&self, attribute: &'static str, owner: &Self) -> Result<()> {
        match self.is(owner) {
            true => Ok(()),
            false => Err(Error::invalid(
                attribute,
                "belongs to another protection domain",
            )),
        }
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain")
            .field(self.device())
            .finish()
    }
}
