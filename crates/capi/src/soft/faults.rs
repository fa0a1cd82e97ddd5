//! Makes a call fail when an injected fault says so.

use std::any::Any;
use std::sync::Arc;

use crate::soft::devices::{VerbsDevice, devices_with_faults};
use crate::soft::objects::context::find_context;
use crate::soft::objects::queues::{CqObject, QpKind, QpObject};
use crate::soft::objects::table::{self, CObject, VerbsObject};
use crate::support::arguments::store_result;
use softverbs_abi::*;
use softverbs_device::{Context, Srq};
use softverbs_model::injection::FaultableCall;
use softverbs_model::{Qpn, Result};
use softverbs_os::FaultsArmed;

/// Returns the error of an injected fault, if one fails this call of the function `$name`. The data path
/// checks in [`data_path_object`] instead, where the check costs nothing.
macro_rules! intercept {
    ($context_of:path, $name:ident($($arg:ident),*)) => {{
        use softverbs_model::injection::FaultableCall;
        match const { FaultableCall::outside_data_path(stringify!($name)) } {
            // SAFETY: the program passes its devices and its CM objects only while they are live.
            Some(call) => unsafe {
                $crate::soft::faults::check_call(call, &[$(&$arg),*], $context_of)
            },
            None => Ok(()),
        }
    }};
}
pub(crate) use intercept;

/// Counts a call on the device of the first argument that has one, and fails if a fault says so.
///
/// # Safety
/// An argument that points to a device, or to an object of the connection manager, is null or live.
pub(crate) unsafe fn check_call(
    call: FaultableCall,
    arguments: &[&dyn Any],
    context_of: unsafe fn(&dyn Any) -> Option<*mut ibv_context>,
) -> Result<()> {
    let devices = devices_with_faults();
    if !FaultsArmed::is_any() {
        return Ok(());
    }
    for argument in arguments {
        // SAFETY: the caller guarantees that an id or an event among the arguments is null or live.
        let context = unsafe { context_of(*argument) };
        if let Some(found) = context.and_then(|context| find_context(context).ok()) {
            let context = &found.context;
            let qp = argument.downcast_ref::<*mut ibv_qp>();
            // SAFETY: it has a context, so it is live.
            let qpn = qp.map(|qp| Qpn::new(unsafe { (**qp).qp_num }));
            return context.admit_call(call, qpn);
        }
        // SAFETY: the caller guarantees that a device among the arguments is null or live.
        let verbs_device = |device: &*mut ibv_device| unsafe { VerbsDevice::from_c(*device) }.ok();
        if let Some(verbs_device) = argument.downcast_ref().and_then(verbs_device) {
            return verbs_device.driver.faults.admit_call(call, None, None);
        }
    }
    let Some(first) = devices.first() else {
        return Ok(());
    };
    first
        .driver
        .faults
        .admit_call(call, None, None)
        .inspect_err(|_| {
            // A list of devices comes with its length, also when there is none.
            if let [count] = arguments
                && let Some(count) = count.downcast_ref::<*mut c_int>()
            {
                // SAFETY: the program gave room for the count, or does not want it.
                let _ = unsafe { store_result(*count, "num_devices", 0) };
            }
        })
}

/// The context that `argument` is, or that it belongs to if it is a live verbs object.
pub fn context_of(argument: &dyn Any) -> Option<*mut ibv_context> {
    macro_rules! address_as {
        ($($type:ty),*) => { None$(.or(argument.downcast_ref::<*mut $type>().map(|it| it.addr())))* };
    }
    let object = address_as!(
        ibv_pd,
        ibv_td,
        ibv_xrcd,
        ibv_mr,
        ibv_mw,
        ibv_dm,
        ibv_comp_channel,
        ibv_cq,
        ibv_srq,
        ibv_qp,
        ibv_ah
    );
    (object.and_then(table::context_of)).or(argument.downcast_ref().copied())
}

/// An object of the data path.
pub(crate) trait DataPathObject: VerbsObject {
    fn context(&self) -> &Context;

    fn qpn(&self) -> Option<Qpn> {
        None
    }
}

impl DataPathObject for QpObject {
    fn context(&self) -> &Context {
        match &self.kind {
            QpKind::Regular(qp) => &qp.context,
            QpKind::XrcTarget(target) => &target.context,
        }
    }

    fn qpn(&self) -> Option<Qpn> {
        self.regular().ok().map(|qp| qp.qpn)
    }
}

impl DataPathObject for CqObject {
    fn context(&self) -> &Context {
        &self.cq.context
    }
}

impl DataPathObject for Arc<Srq> {
    fn context(&self) -> &Context {
        &self.context
    }
}

/// Like [`table::from_pointer`], but fails if an injected fault fails `call`. One comparison tests for
/// both.
///
/// # Safety
/// As for [`table::from_pointer`].
#[inline(always)]
pub(crate) unsafe fn data_path_object<'a, T: DataPathObject>(
    pointer: *const T::Public,
    call: FaultableCall,
) -> Result<&'a CObject<T>> {
    // SAFETY: the caller guarantees that `pointer` is null, or that of a `T` that outlives the result.
    unsafe {
        let object = table::from_pointer_unchecked::<T>(pointer)?;
        if !object.is_current_and_unarmed() {
            check_fork_and_faults::<T>(pointer, call)?;
        }
        Ok(object)
    }
}

#[cold]
#[inline(never)]
unsafe fn check_fork_and_faults<T: DataPathObject>(
    pointer: *const T::Public,
    call: FaultableCall,
) -> Result<()> {
    // SAFETY: the promise of `admit`'s caller.
    let object = unsafe { table::from_pointer::<T>(pointer) }?;
    let context = object.context();
    context.admit_call(call, object.qpn())
}
