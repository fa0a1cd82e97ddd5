//! The functions of `include/softverbs.h`, with which a program arms and clears injected faults.

use std::ffi::{CStr, c_char, c_int};

use crate::soft::devices::devices;
use crate::soft::entry::exported;
use crate::support::arguments::argument;
use crate::support::convention::OrMinusOne;
use softverbs_device::fault::{FaultId, Injector};
use softverbs_model::injection::{BadSpec, Injection};
use softverbs_model::{Error, Result};

fn injectors() -> Result<impl Iterator<Item = &'static Injector> + Clone> {
    Ok(devices()?
        .iter()
        .map(|verbs_device| &*verbs_device.driver.faults))
}

/// Whether a fault has the program's `id`. An `id` of 0 matches all faults.
fn selects(id: c_int) -> impl Fn(FaultId) -> bool + Copy {
    move |fault| id == 0 || id.cast_unsigned() == fault.0
}

fn times_fired(id: c_int) -> Result<u64> {
    let counts = injectors()?.filter_map(|injector| injector.times_fired(selects(id)));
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
        let id = Injector::arm_on(injectors()?, &injection).map_err(refuse)?;
        Ok(id.0 as c_int)
    }

    fn softverbs_fault_fired(id: c_int) -> OrMinusOne<c_int> {
        Ok(times_fired(id)?.try_into().unwrap_or(c_int::MAX))
    }

    fn softverbs_fault_clear(id: c_int) -> OrMinusOne {
        times_fired(id)?;
        injectors()?.for_each(|injector| injector.disarm(selects(id)));
        Ok(())
    }
);
