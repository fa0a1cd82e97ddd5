//! Device memory.

use std::ptr::null_mut;

use super::inherited::find_or_reopen;
use super::mr;
use crate::soft::entry::ops_functions;
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::table::{self, find};
use crate::support::arguments::{argument, check_mask};
use crate::support::convention::{OrErrno, OrNull};
use softverbs_abi::*;
use softverbs_device::DeviceMemory;
use softverbs_model::{Access, Error, Result};
use softverbs_os::span::Span;

fn address(host: *const c_void) -> Result<u64> {
    if host.is_null() {
        Err(Error::Null("host_addr"))
    } else {
        Ok(host.expose_provenance() as u64)
    }
}

ops_functions!(
    /// Regions of device memory are zero-based, so any alignment that is asked for is met.
    fn ibv_alloc_dm(
        context: *mut ibv_context,
        attr: *mut ibv_alloc_dm_attr,
    ) -> OrNull<*mut ibv_dm> {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "attr") }?;
        check_mask(attr.comp_mask, 0u32, "this comp_mask")?;
        let memory = find_or_reopen(context)?
            .session
            .alloc_device_memory(attr.length)?;
        let describe = |_: &_, handle| ibv_dm {
            context,
            memcpy_to_dm: Some(ibv_memcpy_to_dm),
            memcpy_from_dm: Some(ibv_memcpy_from_dm),
            comp_mask: IBV_DM_MASK_HANDLE,
            handle,
        };
        Ok(table::insert(context, memory, describe).public())
    }

    fn ibv_memcpy_to_dm(
        dm: *mut ibv_dm,
        offset: u64,
        host: *const c_void,
        length: usize,
    ) -> OrErrno {
        // SAFETY: the program gave `length` bytes to read.
        let from = unsafe { Span::new(address(host)?, length as u32) };
        find::<DeviceMemory>(dm)?.copy::<true>(offset, length, |to| to.copy_from(from))
    }

    fn ibv_memcpy_from_dm(
        host: *mut c_void,
        dm: *mut ibv_dm,
        offset: u64,
        length: usize,
    ) -> OrErrno {
        // SAFETY: the program gave `length` bytes to write.
        let to = unsafe { Span::new(address(host)?, length as u32) };
        find::<DeviceMemory>(dm)?.copy::<false>(offset, length, |from| from.copy_to(to))
    }

    fn ibv_reg_dm_mr(
        pd: *mut ibv_pd,
        dm: *mut ibv_dm,
        offset: u64,
        length: usize,
        access: u32,
    ) -> OrNull<*mut ibv_mr> {
        let (found, context) = find_pd(pd)?;
        let mr = find::<DeviceMemory>(dm)?.register(
            &found,
            offset,
            length,
            Access::for_region(access)?,
        )?;
        Ok(mr::register(context, pd, mr, null_mut(), length))
    }

    fn ibv_free_dm(dm: *mut ibv_dm) -> OrErrno {
        table::destroy::<DeviceMemory>(dm)
    }
);
