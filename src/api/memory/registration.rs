//! An MR together with the owner of the memory that it covers.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;

use super::RemoteRegion;
use crate::api::sys::{Owned, Owner, Pages, check_ptr};
use crate::api::{Error, ProtectionDomain, RegisterError, Result};
use softverbs_abi::{ibv_mr, ibv_sge};
use softverbs_model::{Access, Key};

pub struct Registration {
    raw: Owned<ibv_mr, (Owner, ProtectionDomain)>,
    /// The address by which requests name the first byte. Except in a dma-buf, it is also that
    /// byte's address in this process, and its provenance has been exposed.
    address: usize,
    pub len: usize,
    pub access: Access,
    lkey: u32,
    rkey: u32,
}

impl Registration {
    /// Maps `len` bytes of zeros, and registers them for local writes and for `access`.
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        check_len(pd, len)?;
        let (owner, start) = Owner::new(Pages::map(len)?, |pages| pages.start().as_ptr());
        let (address, access) = (start.expose_provenance(), access | Access::LOCAL_WRITE);
        let register = pd.device().verbs().softverbs_reg_fresh_mr;
        // SAFETY: the PD is live, and `owner` has the pages.
        unsafe {
            let mr = register(pd.as_ptr(), start.cast(), len, access.bits());
            let mr = check_ptr("ibv_reg_mr", mr)?;
            Ok(Self::wrap(mr, pd, owner, (address, len), access))
        }
    }

    /// Registers the bytes of `owner` for local writes and for `access`.
    pub fn writable<T: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        access: Access,
    ) -> Result<Self, RegisterError<T>> {
        let bytes = |owner: &mut T| NonNull::from(owner.as_mut());
        // SAFETY: the bytes are borrowed mutably from the owner.
        unsafe { Self::of_range(pd, owner, bytes, access | Access::LOCAL_WRITE) }
    }

    /// Registers the bytes of `owner` for reading only, and by peers too if `is_public`.
    pub fn read_only<T: AsRef<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        is_public: bool,
    ) -> Result<Self, RegisterError<T>> {
        let bytes = |owner: &mut T| NonNull::from((*owner).as_ref());
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, is_public);
        // SAFETY: the bytes are borrowed from the owner, and `access` lets nobody write them.
        unsafe { Self::of_range(pd, owner, bytes, access) }
    }

    /// Registers the range that `bytes` finds in `owner`.
    ///
    /// # Safety
    /// While the owner is left alone, the range must stay valid for all that `access` allows.
    pub unsafe fn of_range<T: Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        bytes: impl FnOnce(&mut T) -> NonNull<[u8]>,
        access: Access,
    ) -> Result<Self, RegisterError<T>> {
        let (owner, bytes) = Owner::new(owner, bytes);
        let (start, len) = (bytes.cast::<u8>().as_ptr(), bytes.len());
        let (address, register) = (start.expose_provenance(), pd.device().verbs().ibv_reg_mr);
        let mr = check_len(pd, len).and_then(|()| {
            // SAFETY: the PD is live, and the caller guarantees the range.
            check_ptr("ibv_reg_mr", unsafe {
                register(pd.as_ptr(), start.cast(), len, access.bits())
            })
        });
        match mr {
            // SAFETY: the MR is new, and `owner` keeps its range valid.
            Ok(mr) => Ok(unsafe { Self::wrap(mr, pd, owner, (address, len), access) }),
            Err(error) => Err(RegisterError::new(error, owner.into_inner())),
        }
    }

    /// Registers `len` bytes at `offset` of a dma-buf, for local writes and for `access`.
    ///
    /// # Safety
    /// The program's own accesses to these bytes must not race with the device's.
    pub unsafe fn of_dma_buf(
        pd: &ProtectionDomain,
        fd: BorrowedFd<'_>,
        (offset, len): (usize, usize),
        access: Access,
    ) -> Result<Self> {
        check_len(pd, len)?;
        Error::check("offset", offset, usize::MAX - len)?;
        let register = pd.device().verbs().ibv_reg_dmabuf_mr()?;
        let (iova, access) = (offset as u64, access | Access::LOCAL_WRITE);
        // SAFETY: the PD is live. The kernel keeps the dma-buf for the MR, so that needs no owner.
        unsafe {
            let mr = register(pd.as_ptr(), iova, len, iova, fd.as_raw_fd(), access.bits());
            let (mr, (owner, ())) = (check_ptr("ibv_reg_dmabuf_mr", mr)?, Owner::new((), |_| ()));
            Ok(Self::wrap(mr, pd, owner, (offset, len), access))
        }
    }

    /// # Safety
    /// `mr` must be a new MR of `pd`, whose memory stays valid for as long as `owner` lives.
    unsafe fn wrap(
        mr: NonNull<ibv_mr>,
        pd: &ProtectionDomain,
        owner: Owner,
        (address, len): (usize, usize),
        access: Access,
    ) -> Self {
        let deregister = pd.device().verbs().ibv_dereg_mr;
        // SAFETY: the MR is live, and holds its owner and its PD until it is deregistered.
        unsafe {
            Self {
                lkey: mr.as_ref().lkey,
                rkey: mr.as_ref().rkey,
                raw: Owned::new(mr, deregister, (owner, pd.clone())),
                address,
                len,
                access,
            }
        }
    }

    /// Deregisters the memory and returns its owner, if that is a `T` and the device agrees.
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        if !self.raw.parents().0.is::<T>() {
            return Err(self);
        }
        match self.raw.into_parents() {
            Ok((owner, _)) => Ok(owner.into_inner()),
            Err(raw) => Err(Self { raw, ..self }),
        }
    }

    /// The first byte. For a dma-buf, the pointer must not be used.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub fn address(&self, offset: usize) -> u64 {
        (self.address + offset) as u64
    }

    /// The descriptor by which a peer names `len` bytes at `offset`.
    pub fn remote(&self, offset: usize, len: usize) -> RemoteRegion {
        RemoteRegion::new(self.address(offset), len as u64, self.rkey)
    }

    #[inline]
    pub fn pd(&self) -> &ProtectionDomain {
        &self.raw.parents().1
    }

    pub fn as_ptr(&self) -> *mut ibv_mr {
        self.raw.as_ptr()
    }

    /// Returns the SGE for `length` bytes at `offset`.
    #[inline]
    pub fn sge(&self, offset: usize, length: u32) -> ibv_sge {
        ibv_sge {
            addr: self.address(offset),
            length,
            lkey: Key(self.lkey),
        }
    }
}

fn check_len(pd: &ProtectionDomain, len: usize) -> Result<()> {
    let most = pd.device().limits().region_len;
    Error::check_positive("the length of the memory", len, most)
}

/// `N` registered bytes for each slot of a queue. The device writes a datagram's GRH or an atomic's
/// result there, and the completion returns it by value.
pub struct Scratch<const N: usize> {
    registration: Registration,
    slots: usize,
}

impl<const N: usize> Scratch<N> {
    pub fn new(pd: &ProtectionDomain, slots: usize) -> Result<Self> {
        Ok(Self {
            registration: Registration::new(pd, slots * N, Access::empty())?,
            slots,
        })
    }

    pub fn sge(&self, slot: usize) -> ibv_sge {
        assert!(slot < self.slots);
        self.registration.sge(slot * N, N as u32)
    }

    /// # Safety
    /// No request that uses this slot may be in flight.
    pub unsafe fn read(&self, slot: usize) -> [u8; N] {
        assert!(slot < self.slots);
        // SAFETY: the slot lies within the pages, and the caller guarantees that the device is not
        // writing it.
        unsafe {
            self.registration
                .start()
                .add(slot * N)
                .cast::<[u8; N]>()
                .read()
        }
    }
}
