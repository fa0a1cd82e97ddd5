//! The objects behind a program's pointers to domains, regions, windows, device memory and address handles.

use std::sync::Arc;

use super::context::check_same_context;
use super::table::{DestroyOrder, VerbsObject, find};
use softverbs_abi::*;
use softverbs_device::{AddressHandle, DeviceMemory, Mr, Pd, ThreadDomain, Window, Xrcd};
use softverbs_model::Result;

impl VerbsObject for Arc<Pd> {
    type C = ibv_pd;
    type Public = ibv_pd;
    const NAME: &str = "PD";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Domain;

    fn handle(pd: &ibv_pd) -> Option<u32> {
        Some(pd.handle)
    }

    fn destroy(&self) -> Result<()> {
        Pd::destroy(self)
    }
}

impl VerbsObject for ThreadDomain {
    type C = ibv_td;
    type Public = ibv_td;
    const NAME: &str = "thread domain";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Domain;

    fn destroy(&self) -> Result<()> {
        self.destroy()
    }
}

impl VerbsObject for Arc<Xrcd> {
    type C = ibv_xrcd;
    type Public = ibv_xrcd;
    const NAME: &str = "XRC domain";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Domain;

    fn destroy(&self) -> Result<()> {
        self.close()
    }
}

impl VerbsObject for Mr {
    type C = ibv_mr;
    type Public = ibv_mr;
    const NAME: &str = "region";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn handle(mr: &ibv_mr) -> Option<u32> {
        Some(mr.handle)
    }

    fn destroy(&self) -> Result<()> {
        self.deregister()
    }
}

impl VerbsObject for Window {
    type C = ibv_mw;
    type Public = ibv_mw;
    const NAME: &str = "window";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Mw;

    fn handle(mw: &ibv_mw) -> Option<u32> {
        Some(mw.handle)
    }

    fn destroy(&self) -> Result<()> {
        self.destroy()
    }
}

impl VerbsObject for DeviceMemory {
    type C = ibv_dm;
    type Public = ibv_dm;
    const NAME: &str = "device memory";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn handle(dm: &ibv_dm) -> Option<u32> {
        Some(dm.handle)
    }

    fn destroy(&self) -> Result<()> {
        self.destroy()
    }
}

impl VerbsObject for AddressHandle {
    type C = ibv_ah;
    type Public = ibv_ah;
    const NAME: &str = "address handle";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn handle(ah: &ibv_ah) -> Option<u32> {
        Some(ah.handle)
    }

    fn destroy(&self) -> Result<()> {
        self.destroy()
    }
}

/// Finds a live PD, and the context to store in the objects that are created on it.
pub fn find_pd(pd: *const ibv_pd) -> Result<(Arc<Pd>, *mut ibv_context)> {
    let found = find::<Arc<Pd>>(pd)?;
    // SAFETY: the C structure is a part of `found`, which we hold.
    Ok((Arc::clone(&found), unsafe { (*found.public()).context }))
}

/// A live XRC domain of `context`.
pub fn find_xrcd(context: *const ibv_context, xrcd: *const ibv_xrcd) -> Result<Arc<Xrcd>> {
    let found = find::<Arc<Xrcd>>(xrcd)?;
    check_same_context(context, &found.context)?;
    Ok(Arc::clone(&found))
}
