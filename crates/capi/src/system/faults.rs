//! The faults that `--fault` injects between a program and the system's libraries.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use crate::intercept::Faults;
use crate::support::per_process::PerProcess;
use softverbs_device::fault::StandaloneInjector;
use softverbs_model::injection::{FaultableCall, RequestKind};
use softverbs_model::settings::{FAULT, LOG, SEED};
use softverbs_model::{AttributeMask, Error, QpType, Qpn, Result, Settings, Status};
use softverbs_observe::events::{Call, Event, EventData, Handle, ObjectKind};
use softverbs_os::lock;

/// These are set if there are any faults.
static SETTINGS: OnceLock<Settings> = OnceLock::new();
/// A forked child starts its counts again, as on our own device.
static ARMED: PerProcess<Option<SystemFaults>> = PerProcess::new();

pub struct SystemFaults {
    injector: StandaloneInjector,
    qp_numbers: Mutex<HashMap<Handle, Qpn>>,
}

/// Arms the faults that the environment gives.
pub fn arm() -> Result<()> {
    let variable =
        |name: &str| std::env::var_os(name).filter(|_| [FAULT, SEED, LOG].contains(&name));
    let settings = Settings::from_variables(variable)?;
    let mut faults = settings.faults.0.iter();
    let checked = faults.try_for_each(|fault| fault.check_on_system());
    checked.map_err(|bad| Error::Setting(format!("{FAULT} has {bad}")))?;
    if !settings.faults.0.is_empty() {
        SETTINGS.get_or_init(|| settings);
        armed();
    }
    Ok(())
}

#[inline]
pub fn armed() -> Option<&'static SystemFaults> {
    let settings = SETTINGS.get()?;
    let new = |_| {
        Some(SystemFaults {
            injector: StandaloneInjector::new(settings).ok()?,
            qp_numbers: Mutex::default(),
        })
    };
    ARMED.get_or_init(new).as_ref()
}

impl SystemFaults {
    /// Follows the QPs, by which faults select.
    pub fn read(&self, event: &Event<'_>) {
        match event.data {
            EventData::Created {
                object,
                kind: ObjectKind::Qp(qp),
                ..
            } => {
                lock(&self.qp_numbers).insert(object, qp.qpn);
                self.injector.qp_created(qp.qpn);
            }
            EventData::Destroyed(object) => drop(lock(&self.qp_numbers).remove(&object)),
            EventData::Modified { qpn, change, .. }
                if change.mask.contains(AttributeMask::DEST_QPN) =>
            {
                let given = &change.attributes;
                self.injector
                    .qp_connected(qpn, &given.address, given.dest_qpn);
            }
            _ => {}
        }
    }
}

impl Faults for SystemFaults {
    fn admit_call(&self, call: &Call<'_>) -> Result<()> {
        let Some(faultable) = FaultableCall::named(call.function) else {
            return Ok(());
        };
        let qp = call.object().filter(|_| faultable.takes_qp());
        let qpn = qp.and_then(|qp| lock(&self.qp_numbers).get(&qp).copied());
        self.injector.admit_call(faultable, qpn)
    }

    fn request_status(&self, qpn: Qpn, qp_type: QpType, kind: RequestKind) -> Option<Status> {
        self.injector.request_status(qpn, qp_type, kind)
    }
}
