//! Protection domains.

use std::fmt;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::sys::{Owned, check_ptr};
use super::{
    Access, Buffer, Device, Error, FrozenBuffer, Pool, RegisterError, Result, SharedRegion, Window,
};
use softverbs_abi::ibv_pd;

/// A protection domain: a set of memory regions, and the queue pairs that may use them.
///
/// A peer can reach a [`SharedRegion`] through any queue pair of the region's domain, and through
/// no other. A clone refers to the same domain.
///
/// # Memory
/// The domain allocates memory, or registers memory that the program has, with no copy.
///
/// | who may change it | type | allocate | register |
/// |---|---|---|---|
/// | its one holder | [`Buffer`] | [`buffer`](Self::buffer) | [`register`](Self::register) |
/// | the holder of each buffer | [`Pool`] | [`pool`](Self::pool) | [`register_pool`](Self::register_pool) |
/// | nobody | [`FrozenBuffer`] | [`Buffer::freeze`] | [`register_read_only`](Self::register_read_only) |
/// | peers too | [`SharedRegion`] | [`shared_region`](Self::shared_region) | [`register_shared`](Self::register_shared) |
///
/// Registering takes the value that owns the memory, such as a `Vec<u8>`, a boxed slice or a memory
/// map, which must not be empty. Each type's `into_owner` gives it back. Otherwise it is dropped once
/// the memory is deregistered, on any thread.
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

    /// Registers the bytes of `owner` as one buffer, which starts with all of them as its contents.
    /// Of a `Vec`, those are the bytes up to its length.
    pub fn register<T>(&self, owner: T) -> Result<Buffer, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Buffer::register(self, owner)
    }

    /// Registers the bytes of `owner`, and divides them into as many buffers of `capacity` bytes as
    /// fit.
    pub fn register_pool<T>(&self, owner: T, capacity: usize) -> Result<Pool, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Pool::register(self, owner, capacity)
    }

    /// Registers bytes that cannot be changed, such as a `Bytes` or a read-only memory map. `access`
    /// is [`Access::NONE`], or [`Access::READ`] to let peers read them.
    pub fn register_read_only<T>(
        &self,
        owner: T,
        access: Access,
    ) -> Result<FrozenBuffer, RegisterError<T>>
    where
        T: AsRef<[u8]> + Send + 'static,
    {
        FrozenBuffer::register(self, owner, access)
    }

    /// Registers the bytes of `owner`, which peers may use as `access` allows.
    pub fn register_shared<T>(
        &self,
        owner: T,
        access: Access,
    ) -> Result<SharedRegion, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        SharedRegion::register(self, owner, access)
    }

    /// Registers a raw range, such as memory of a C library or of a GPU, and keeps `owner` until the
    /// range is deregistered. Use the region's [slices](SharedRegion::slice) in requests.
    ///
    /// # Safety
    /// - The range must be initialised and writable, and stay so until `owner` is dropped or given
    ///   back. Moving `owner` must not invalidate it.
    /// - Any other access to a byte must not overlap in time with an access by a request, a peer or
    ///   the region's methods, unless both only read. A reference is an access for as long as it lives.
    /// - If the CPU cannot access the range, the region's [`read`](SharedRegion::read),
    ///   [`write`](SharedRegion::write) and [`words`](SharedRegion::words) must not be called.
    pub unsafe fn register_raw<T: Send + 'static>(
        &self,
        range: NonNull<[u8]>,
        owner: T,
        access: Access,
    ) -> Result<SharedRegion, RegisterError<T>> {
        // SAFETY: the conditions are the same.
        unsafe { SharedRegion::register_raw(self, range, owner, access) }
    }

    /// Registers `len` bytes at `offset` of a dma-buf, such as exported GPU memory. `fd` may be closed
    /// afterwards. Only requests and peers can access the region, and not its `read` and `write`.
    ///
    /// It needs rdma-core 34 and an adapter whose driver supports dma-buf. The software device
    /// refuses with `EOPNOTSUPP`.
    ///
    /// # Safety
    /// If the program has the bytes mapped too, the rule for other accesses of
    /// [`register_raw`](Self::register_raw) applies to that mapping.
    pub unsafe fn register_dma_buf(
        &self,
        fd: impl AsFd,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<SharedRegion> {
        // SAFETY: the conditions are the same.
        unsafe { SharedRegion::register_dma_buf(self, fd.as_fd(), (offset, len), access) }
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
