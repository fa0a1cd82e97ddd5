//! An MR together with the pages that it covers.

use std::ptr::NonNull;

use crate::api::sys::{Owned, Pages, check_ptr};
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_abi::{ibv_mr, ibv_sge};
use softverbs_model::{Access, Key};

pub struct Registration {
    raw: Owned<ibv_mr, (Pages, ProtectionDomain)>,
    lkey: u32,
    pub rkey: u32,
}

impl Registration {
    /// Maps `len` bytes of zeros, and registers them for local writes and for `access`.
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        let (device, verbs) = (pd.device(), pd.device().verbs());
        Error::check_positive("the length of the memory", len, device.limits().region_len)?;
        let pages = Pages::map(len)?;
        let (start, access) = (pages.start().as_ptr(), access | Access::LOCAL_WRITE);
        // The device accesses the pages through an integer address.
        start.expose_provenance();
        // SAFETY: the PD and the pages are live, and the new MR holds both until it is
        // deregistered.
        unsafe {
            let raw = (verbs.softverbs_reg_fresh_mr)(pd.as_ptr(), start.cast(), len, access.bits());
            let raw = check_ptr("ibv_reg_mr", raw)?;
            Ok(Self {
                lkey: raw.as_ref().lkey,
                rkey: raw.as_ref().rkey,
                raw: Owned::new(raw, verbs.ibv_dereg_mr, (pages, pd.clone())),
            })
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.raw.parents().0.start()
    }

    #[inline]
    pub fn address(&self, offset: usize) -> u64 {
        (self.start().addr().get() + offset) as u64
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
        unsafe { self.registration.start().add(slot * N).cast().read() }
    }
}
