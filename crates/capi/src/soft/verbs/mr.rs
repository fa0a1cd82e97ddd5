//! Memory regions.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::Arc;

use super::buffer;
use crate::soft::entry::{exported, ops_functions};
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::table::{self, CObject, VerbsObject, find};
use crate::support::arguments::{argument, array, check_mask};
use crate::support::convention::{OrErrno, OrNull, OrReregError};
use crate::support::guard::call;
use softverbs_abi::*;
use softverbs_device::{Advice, Mr, Range};
use softverbs_model::profile::require;
use softverbs_model::{Access, Backing, Error, Quantity, Result};

pub(crate) fn register(
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    mr: Mr,
    addr: *mut c_void,
    length: usize,
) -> *mut ibv_mr {
    table::insert(context, mr, |mr, handle| ibv_mr {
        context,
        pd,
        addr,
        length,
        handle,
        lkey: mr.lkey.0,
        rkey: mr.rkey.0,
    })
    .public()
}

thread_local! {
    /// Set while this thread is in `softverbs_reg_fresh_mr`.
    pub(crate) static IS_FRESH: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn register_range(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<*mut ibv_mr> {
    let (found, context) = find_pd(pd)?;
    if !(addr.addr() ^ iova as usize).is_multiple_of(rustix::param::page_size()) {
        return Err(Error::Invalid(
            "the iova and the address must have the same offset in their page",
        ));
    }
    let is_implicit = access & Access::ON_DEMAND.bits() != 0 && length == usize::MAX;
    let paging = found.context.device.profile().advertised.general_odp_caps;
    require!(
        !is_implicit || paging & IBV_ODP_SUPPORT_IMPLICIT != 0,
        "an implicit on-demand region"
    )?;
    let range = Range {
        address: addr.expose_provenance() as u64,
        len: length as u64,
        iova,
        is_fresh: IS_FRESH.get(),
    };
    Ok(register(
        context,
        pd,
        Mr::register(&found, range, Access::for_region(access)?)?,
        addr,
        length,
    ))
}

/// What libibverbs itself refuses of an `ibv_rereg_mr`, before it asks the driver.
fn check_rereg_input(
    mr: *mut ibv_mr,
    flags: c_int,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> Result<()> {
    let known =
        IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let is_null_region =
        |mr: Arc<CObject<Mr>>| (mr.region()).is_some_and(|region| region.backing == Backing::Null);
    if mr.is_null() {
        Err(Error::Null(Mr::NAME))
    } else if find::<Mr>(mr).is_ok_and(is_null_region) {
        Err(Error::Invalid("a null region cannot be registered again"))
    } else if flags & !known != 0 {
        Err(Error::Unknown {
            what: "set of flags",
            value: flags as u32,
        })
    } else if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 && (addr.is_null() || length == 0) {
        Err(Error::Invalid(
            "IBV_REREG_MR_CHANGE_TRANSLATION needs an address and a length",
        ))
    } else if flags & IBV_REREG_MR_CHANGE_ACCESS == 0 && access != 0 {
        Err(Error::Invalid(
            "access is given without IBV_REREG_MR_CHANGE_ACCESS",
        ))
    } else {
        Ok(())
    }
}

exported!(
    fn ibv_reg_mr(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        access: u32,
    ) -> OrNull<*mut ibv_mr> {
        register_range(pd, addr, length, addr.addr() as u64, access)
    }

    fn ibv_reg_mr_iova(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        access: u32,
    ) -> OrNull<*mut ibv_mr> {
        register_range(pd, addr, length, iova, access)
    }

    fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        access: u32,
    ) -> OrNull<*mut ibv_mr> {
        register_range(pd, addr, length, iova, access)
    }

    fn ibv_reg_buf_mr(
        pd: *mut ibv_pd,
        buf: *mut c_void,
        addr: *mut c_void,
        length: usize,
        access: u32,
    ) -> OrNull<*mut ibv_mr> {
        buffer::check(buf, pd, addr, length)?;
        register_range(pd, addr, length, addr.addr() as u64, access)
    }

    fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr) -> OrNull<*mut ibv_mr> {
        // SAFETY: the program gave the structure, and members past the mask are read only if it says so.
        let (mask, length, access) = unsafe {
            argument(attr, "mr_init_attr")
                .map(|_| ((*attr).comp_mask, (*attr).length, (*attr).access))
        }?;
        check_mask(
            mask,
            IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF,
            "registering a dma-buf or with a DMA handle",
        )?;
        if mask & IBV_REG_MR_MASK_ADDR == 0 {
            return Err(Error::Invalid("comp_mask must have IBV_REG_MR_MASK_ADDR"));
        }
        // SAFETY: the program gives a structure that has these members.
        let (addr, iova) = unsafe { ((*attr).addr, (*attr).iova) };
        if mask & IBV_REG_MR_MASK_BUF != 0 {
            // SAFETY: the mask says that the structure has this member.
            buffer::check(unsafe { (*attr).buf }, pd, addr, length)?;
        }
        register_range(
            pd,
            addr,
            length,
            if mask & IBV_REG_MR_MASK_IOVA == 0 {
                addr.addr() as u64
            } else {
                iova
            },
            access as u32,
        )
    }

    fn ibv_rereg_mr(
        mr: *mut ibv_mr,
        flags: c_int,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        access: u32,
    ) -> OrReregError<IBV_REREG_MR_ERR_CMD> {
        let check = || check_rereg_input(mr, flags, addr, length, access).map(|()| 0);
        let verdict = call::<OrReregError<IBV_REREG_MR_ERR_INPUT>>("ibv_rereg_mr", check);
        if verdict != 0 {
            return Ok(verdict);
        }
        let found = find::<Mr>(mr)?;
        if flags == 0 {
            return Err(Error::Invalid("the flags name nothing to change"));
        }
        let changes = |flag| flags & flag != 0;
        let address = addr.expose_provenance() as u64;
        let range = changes(IBV_REREG_MR_CHANGE_TRANSLATION).then_some(Range {
            address,
            len: length as u64,
            iova: address,
            is_fresh: false,
        });
        let new_pd = changes(IBV_REREG_MR_CHANGE_PD)
            .then(|| find_pd(pd))
            .transpose()?;
        let access = changes(IBV_REREG_MR_CHANGE_ACCESS)
            .then(|| Access::for_region(access))
            .transpose()?;
        found.reregister(new_pd.as_ref().map(|(pd, _)| &**pd), range, access)?;
        // SAFETY: the C structure is a part of `found`, and the program may not use it during this call.
        let mr = unsafe { &mut *found.public() };
        if range.is_some() {
            (mr.addr, mr.length) = (addr, length);
        }
        if new_pd.is_some() {
            mr.pd = pd;
        }

        Ok(0)
    }

    fn ibv_dereg_mr(mr: *mut ibv_mr) -> OrErrno {
        table::destroy::<Mr>(mr)
    }
);

ops_functions!(
    fn ibv_alloc_null_mr(pd: *mut ibv_pd) -> OrNull<*mut ibv_mr> {
        let (found, context) = find_pd(pd)?;
        Ok(register(
            context,
            pd,
            Mr::null(&found)?,
            null_mut(),
            usize::MAX,
        ))
    }

    fn ibv_advise_mr(
        pd: *mut ibv_pd,
        advice: u32,
        flags: u32,
        list: *mut ibv_sge,
        count: u32,
    ) -> OrErrno {
        let advice = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => Advice::Prefetch,
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => Advice::PrefetchForWrite,
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Advice::PrefetchPresent,
            _ => return Err(Error::Unsupported("this advice")),
        };
        Error::check_range("flags", flags, 0, IBV_ADVISE_MR_FLAG_FLUSH)?;
        // SAFETY: the program gave the list.
        find_pd(pd)?.0.advise(advice, unsafe {
            array(list, count, u32::MAX, Quantity::NumSge)
        }?)
    }
);
