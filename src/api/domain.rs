//! Protection domains.

use std::fmt;
use std::sync::Arc;

use super::sys::{Owned, check_ptr};
use super::{Access, Buffer, Device, Error, Pool, Result, SharedRegion, Window};
use softverbs_abi::ibv_pd;

/// Memory, and the queue pairs that may use it.
///
/// A peer can reach a [`SharedRegion`] through any queue pair of the region's domain, and through
/// no other. A clone is the same domain.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Owned<ibv_pd, Device>>);

impl ProtectionDomain {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let verbs = device.verbs();
        // SAFETY: the context is live, and the domain keeps it.
        let raw = unsafe {
            let raw = check_ptr(
                "ibv_alloc_pd",
                (verbs.ibv_alloc_pd)(device.context().as_ptr()),
            )?;
            Owned::new(raw, verbs.ibv_dealloc_pd, device.clone())
        };
        Ok(Self(Arc::new(raw)))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.parents()
    }

    /// Registers one empty buffer. That is slow, so keep the buffer, or use a [`Pool`] for many.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.pool(1, capacity)?.take().expect("a new pool is full"))
    }

    /// Registers `count` buffers of `capacity` bytes each, all at once.
    pub fn pool(&self, count: usize, capacity: usize) -> Result<Pool> {
        Pool::new(self, count, capacity)
    }

    /// Registers `len` bytes of zeros, which peers may use as `access` says.
    pub fn shared_region(&self, len: usize, access: Access) -> Result<SharedRegion> {
        SharedRegion::new(self, len, access)
    }

    /// Makes a memory window, which is bound to nothing.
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

    /// Refuses `attribute` if it was made in another domain.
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
