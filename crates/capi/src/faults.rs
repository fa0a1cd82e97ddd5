//! Injected faults at the C boundary: calls that are made to fail, and the functions of
//! `include/softverbs.h`.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use super::arguments::{argument, store_result};
use super::cm::{CmaChannel, CmaEvent, CmaId};
use super::entry::{OrMinusOne, exported};
use super::listed::VerbsDevice;
use super::objects::{self, CObject, VerbsObject};
use super::qp::{QpKind, QpObject};
use super::{context, process};
use softverbs_abi::*;
use softverbs_device::fault::FaultId;
use softverbs_device::{Adapter, Context};
use softverbs_model::injection::{BadSpec, FaultableCall, Injection};
use softverbs_model::{Error, Qpn, Result};
use softverbs_os::FaultsArmed;

/// Lets an injected fault end the function `$name` before it begins. The data path asks in
/// [`admit`], where it costs nothing.
macro_rules! intercept {
    ($name:ident($($arg:ident),*)) => {{
        use softverbs_model::injection::FaultableCall;
        match const { FaultableCall::outside_data_path(stringify!($name)) } {
            // SAFETY: the arguments are the program's, as the manual describes them.
            Some(call) => unsafe { $crate::faults::before(call, &[$(&$arg),*]) },
            None => Ok(()),
        }
    }};
}
pub(super) use intercept;

/// Counts a call with these arguments, on the device of the first that has one, and fails if it must.
///
/// # Safety
/// A device, or an object of the connection manager, is null or live.
pub(crate) unsafe fn before(call: FaultableCall, arguments: &[&dyn Any]) -> Result<()> {
    let devices = process::devices_with_faults();
    if !FaultsArmed::is_any() {
        return Ok(());
    }
    for argument in arguments {
        // SAFETY: the caller's promise.
        if let Some(context) = unsafe { context_of(*argument) } {
            let qp = argument.downcast_ref::<*mut ibv_qp>();
            // SAFETY: it has a context, so it is live.
            let qpn = qp.map(|qp| Qpn::new(unsafe { (**qp).qp_num }));
            return (context.device.adapter).admit_call(call, Some(&context), qpn);
        }
        // SAFETY: the caller's promise.
        let verbs_device = |device: &*mut ibv_device| unsafe { VerbsDevice::from_c(*device) }.ok();
        if let Some(verbs_device) = argument.downcast_ref().and_then(verbs_device) {
            return verbs_device.adapter.admit_call(call, None, None);
        }
    }
    let Some(first) = devices.first() else {
        return Ok(());
    };
    first.adapter.admit_call(call, None, None).inspect_err(|_| {
        // A list of devices comes with its length, also when there is none.
        if let [count] = arguments
            && let Some(count) = count.downcast_ref::<*mut c_int>()
        {
            // SAFETY: the program gave room for the count, or does not want it.
            let _ = unsafe { store_result(*count, "num_devices", 0) };
        }
    })
}

/// # Safety
/// As for [`before`].
unsafe fn context_of(argument: &dyn Any) -> Option<Arc<Context>> {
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
    let channel = (argument.downcast_ref()).and_then(|channel| CmaChannel::find(*channel).ok());
    // SAFETY: the caller's promise.
    let cma_device = unsafe {
        if let Some(id) = argument.downcast_ref() {
            Some(&CmaId::from_c(*id).ok()?.cma_device)
        } else if let Some(event) = argument.downcast_ref::<*mut rdma_cm_event>() {
            Some(&event.cast::<CmaEvent>().as_ref()?.cma_device)
        } else {
            channel.as_ref().map(|channel| &channel.cma_device)
        }
    };
    let context = (object.and_then(objects::context_of))
        .or(cma_device.map(|cma_device| cma_device.context))
        .or(argument.downcast_ref().copied())?;
    Some(Arc::clone(&context::find(context).ok()?.context))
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

impl DataPathObject for super::cq::CqObject {
    fn context(&self) -> &Context {
        &self.cq.context
    }
}

impl DataPathObject for Arc<softverbs_device::Srq> {
    fn context(&self) -> &Context {
        &self.context
    }
}

/// As [`objects::trust`], unless an injected fault ends `call`. One comparison serves for both.
///
/// # Safety
/// As for [`objects::trust`].
#[inline(always)]
pub(crate) unsafe fn data_path_object<'a, T: DataPathObject>(
    pointer: *const T::Public,
    call: FaultableCall,
) -> Result<&'a CObject<T>> {
    // SAFETY: the caller's promise.
    unsafe {
        let object = objects::from_pointer_unchecked::<T>(pointer)?;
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
    let object = unsafe { objects::from_pointer::<T>(pointer) }?;
    let context = object.context();
    (context.device.adapter).admit_call(call, Some(context), object.qpn())
}

fn adapters() -> Result<impl Iterator<Item = &'static Adapter> + Clone> {
    Ok(process::devices()?
        .iter()
        .map(|verbs_device| &*verbs_device.adapter))
}

/// Whether a fault is the one that the program calls `id`. 0 stands for all.
fn selects(id: c_int) -> impl Fn(FaultId) -> bool + Copy {
    move |fault| id == 0 || id.cast_unsigned() == fault.0
}

fn times_fired(id: c_int) -> Result<u64> {
    let counts = adapters()?.filter_map(|adapter| adapter.times_fired(selects(id)));
    let sum = counts.reduce(u64::saturating_add);
    sum.or((id == 0).then_some(0)).ok_or(Error::Refused {
        errno: libc::ENOENT,
        why: "no fault of this process has had this id",
    })
}

exported!(
    fn softverbs_fault_arm(spec: *const c_char) -> OrMinusOne<c_int> {
        // SAFETY: the program gave a string.
        let spec = unsafe { argument(spec, "spec").map(|_| CStr::from_ptr(spec)) }?;
        let refuse = |bad: BadSpec| Error::Setting(bad.to_string());
        let injection = spec
            .to_string_lossy()
            .parse::<Injection>()
            .map_err(refuse)?;
        let id = Adapter::arm_on(adapters()?, &injection).map_err(refuse)?;
        Ok(id.0 as c_int)
    }

    fn softverbs_fault_fired(id: c_int) -> OrMinusOne<c_int> {
        Ok(times_fired(id)?.try_into().unwrap_or(c_int::MAX))
    }

    fn softverbs_fault_clear(id: c_int) -> OrMinusOne {
        times_fired(id)?;
        adapters()?.for_each(|adapter| adapter.disarm(selects(id)));
        Ok(())
    }
);
