//! Calls that are made to fail.

use std::sync::Weak;

use softverbs_model::injection::{FaultEffect, FaultableCall};
use softverbs_model::{Error, Qpn, Result};
use softverbs_os::lock;

use super::{FaultPoints, Injector, Subject};
use crate::runtime::events::AsyncEvents;

impl Injector {
    /// Counts a call that is about to be made, and fails if a fault says so. A context is known by its event queue.
    pub fn admit_call(
        &self,
        call: FaultableCall,
        context: Option<&AsyncEvents>,
        qp: Option<Qpn>,
    ) -> Result<()> {
        if !self.awaits(FaultPoints::CALLS) {
            return Ok(());
        }
        if !call.works_after_fatal_error()
            && context.is_some_and(|context| self.has_failed(context))
        {
            return Err(Error::Refused {
                errno: libc::EIO,
                why: "a fatal error was injected into the device: close it, and open it again",
            });
        }
        let concerns =
            |effect| matches!(effect, FaultEffect::Call { call: meant, .. } if meant == call);
        match self.offer_to_first(&qp.map(Subject::of).unwrap_or_default(), concerns) {
            Some(FaultEffect::Call { errno, .. }) => Err(Error::Expected(errno)),
            _ => Ok(()),
        }
    }

    fn has_failed(&self, context: &AsyncEvents) -> bool {
        let failed = &lock(&self.state).running.failed_contexts;
        (failed.iter().map(Weak::as_ptr)).any(|other| std::ptr::eq(other, context))
    }
}
