//! Call faults and request faults for a process whose calls go to the system's libraries. They are
//! selected and counted as on our own device, which is never started.

use std::sync::Arc;

use softverbs_model::injection::{FaultableCall, RequestKind};
use softverbs_model::{AddressVector, QpType, Qpn, Result, Settings, Status};

use super::{Injector, Subject};
use crate::adapter::Adapter;

pub struct StandaloneInjector(Arc<Injector>);

impl StandaloneInjector {
    /// Arms the faults of `settings` that are meant for this program.
    pub fn new(settings: &Settings) -> Result<Self> {
        let injector = Injector::new(Adapter::all(settings)?.swap_remove(0));
        for injection in &settings.faults.0 {
            // This fails only for a fault that names another program.
            let _ = Injector::arm_on([&*injector], injection);
        }
        Ok(Self(injector))
    }

    pub fn qp_created(&self, qpn: Qpn) {
        self.0.note_qp(Subject::of(qpn));
    }

    pub fn qp_connected(&self, qpn: Qpn, address: &AddressVector, peer: Qpn) {
        self.0.note_peer(Subject::toward(qpn, address, peer), true);
    }

    /// Counts a call that is about to be made, and fails if a fault says so.
    pub fn admit_call(&self, call: FaultableCall, qp: Option<Qpn>) -> Result<()> {
        self.0.admit_call(call, None, qp)
    }

    /// Counts a request that is about to be posted, and gives the status with which a fault fails it.
    pub fn request_status(&self, qpn: Qpn, qp_type: QpType, kind: RequestKind) -> Option<Status> {
        let choose = || {
            self.0
                .choose_request_fault(&Subject::of(qpn), qp_type, kind, None)
                .failure
        };
        self.0.has_request_faults().then(choose).flatten()
    }
}
