//! Protection, parent, thread and XRC domains.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::inherited::find_or_reopen;
use crate::soft::entry::{exported, ops_functions};
use crate::soft::objects::context::check_same_context;
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::table::{self, find_optional};
use crate::support::arguments::{argument, check_mask};
use crate::support::convention::{OrErrno, OrNull};
use softverbs_abi::*;
use softverbs_device::{Opening, Pd, ThreadDomain, Xrcd};
use softverbs_model::Error;
use softverbs_model::profile::require;

fn register(context: *mut ibv_context, pd: Arc<Pd>) -> *mut ibv_pd {
    table::insert(context, pd, |_, handle| ibv_pd { context, handle }).public()
}

exported!(
    fn ibv_alloc_pd(context: *mut ibv_context) -> OrNull<*mut ibv_pd> {
        Ok(register(
            context,
            find_or_reopen(context)?.session.alloc_pd()?,
        ))
    }

    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno {
        table::destroy::<Arc<Pd>>(pd)
    }
);

ops_functions!(
    /// The allocators are never called: queues must lie in memory that peers can map.
    fn ibv_alloc_parent_domain(
        context: *mut ibv_context,
        attr: *mut ibv_parent_domain_init_attr,
    ) -> OrNull<*mut ibv_pd> {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "attr") }?;
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        check_mask(attr.comp_mask, known, "this comp_mask")?;
        let (pd, _) = find_pd(attr.pd)?;
        check_same_context(context, &pd.context)?;
        let features = pd.context.device.profile().features;
        require!(features.parent_domains, "a parent domain")?;
        let threads = find_optional::<ThreadDomain>(attr.td)?;
        Ok(register(
            context,
            pd.parent(threads.as_deref().map(|threads| &threads.inner))?,
        ))
    }

    fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> OrNull<*mut ibv_td> {
        let features = find_or_reopen(context)?.context.device.profile().features;
        require!(features.parent_domains, "a thread domain")?;
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "init_attr") }?;
        Error::check_range("comp_mask", attr.comp_mask, 0, 0)?;
        Ok(table::insert(context, ThreadDomain::new(), |_, _| ibv_td { context }).public())
    }

    fn ibv_dealloc_td(td: *mut ibv_td) -> OrErrno {
        table::destroy::<ThreadDomain>(td)
    }

    fn ibv_open_xrcd(
        context: *mut ibv_context,
        attr: *mut ibv_xrcd_init_attr,
    ) -> OrNull<*mut ibv_xrcd> {
        // SAFETY: the program gave the structure.
        let attr = unsafe { argument(attr, "xrcd_init_attr") }?;
        let both = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        check_mask(attr.comp_mask, both, "this comp_mask")?;
        if attr.comp_mask != both {
            return Err(Error::Invalid(
                "comp_mask must have IBV_XRCD_INIT_ATTR_FD and IBV_XRCD_INIT_ATTR_OFLAGS",
            ));
        }
        let opening = match (attr.oflags & libc::O_CREAT, attr.oflags & libc::O_EXCL) {
            (0, _) => Opening::Existing,
            (_, 0) => Opening::Either,
            _ => Opening::New,
        };
        if attr.fd < -1 {
            return Err(Error::Os {
                doing: "use the XRC domain's file",
                errno: libc::EBADF,
            });
        }
        let file = match attr.fd {
            -1 => None,
            // SAFETY: the descriptor is used only during this call, and the kernel refuses one that is not
            // open.
            fd => Some(unsafe { BorrowedFd::borrow_raw(fd) }),
        };
        let opened = find_or_reopen(context)?;
        require!(opened.context.device.profile().features.xrc, "XRC")?;
        let xrcd = opened.session.open_xrcd(file, opening)?;
        Ok(table::insert(context, xrcd, |_, _| ibv_xrcd { context }).public())
    }

    fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> OrErrno {
        table::destroy::<Arc<Xrcd>>(xrcd)
    }
);
