//! The contexts that a forked child has inherited from its parent.

use std::ptr::null_mut;
use std::sync::Arc;

use super::fork;
use crate::soft::devices::{VerbsDevice, successor};
use crate::soft::objects::context::{ContextObject, find_context};
use crate::soft::objects::table::{self, CObject};
use softverbs_abi::*;
use softverbs_model::{Error, Result};

/// The device that has taken the place of an inherited context's.
pub fn device_of_inherited(context: *const ibv_context) -> Result<&'static VerbsDevice> {
    // SAFETY: an ancestor's structures are never freed, and each is at least a pointer long.
    let device = unsafe { (*context).device };
    successor(device)
}

/// Like [`find_context`], for a call that creates an object. The kernel lets a forked child create objects
/// on a context that it has inherited, so such a context is opened again at the same address, with no
/// objects.
pub fn find_or_reopen(context: *mut ibv_context) -> Result<Arc<CObject<ContextObject>>> {
    match find_context(context) {
        Err(Error::Inherited) => {}
        found => return found,
    }
    let verbs_device = device_of_inherited(context)?;

    let opened = ContextObject::open(&verbs_device.driver, context.addr())?;
    fork::watch(&opened.context);
    // The program goes on using the inherited structure, and never sees the new one.
    let opened = table::insert(null_mut(), opened, |_, _| Zero::ZERO);
    if table::move_to_inherited_address(&opened, context) {
        let fd = opened.context.events.fd();
        // SAFETY: `context` is this process's copy of the structure. The fork has closed its descriptors.
        unsafe { ((*context).cmd_fd, (*context).async_fd) = (fd, fd) };
    } else {
        opened.session.close(|| {});
    }
    find_context(context)
}
