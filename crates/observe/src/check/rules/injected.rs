//! Recognises the effects of injected faults, so that the program is not blamed for them.

use softverbs_model::injection::FaultEffect;
use softverbs_model::{CompletionError, DropReason, Error, QpState};

/// What a process knows of injected faults.
#[derive(Clone, Copy, Debug, Default)]
pub struct InjectedFaults {
    /// A fault is armed in this process, or in another process of the same job.
    pub are_expected: bool,
    /// A fault has fired in this process, or a request has failed because of one.
    pub have_fired: bool,
    /// A fault has made a destroy call fail.
    pub have_failed_destroy: bool,
}

impl InjectedFaults {
    pub fn fired(&mut self, effect: FaultEffect) {
        self.have_fired |= !matches!(effect, FaultEffect::Latency(_) | FaultEffect::Bandwidth(_));
        self.have_failed_destroy |=
            matches!(effect, FaultEffect::Call { call, .. } if call.destroys());
    }

    /// Whether an injected fault caused `error`, or may have.
    pub fn explain(&mut self, error: CompletionError) -> bool {
        let is_explained = match error {
            CompletionError::Injected(_)
            | CompletionError::InjectedReceive(_)
            | CompletionError::RetryExceeded(DropReason::PortDown) => true,
            // These follow when a fault hits the peer or drops packets. If the cause of a NAK is a
            // real mistake, the peer's own checker reports it.
            CompletionError::Nak(_)
            | CompletionError::RetryExceeded(
                DropReason::State(_, QpState::Error)
                | DropReason::Interrupted
                | DropReason::NoQp(_)
                | DropReason::NoProcess(_)
                | DropReason::NoAnswer(..),
            ) => self.are_expected || self.have_fired,
            _ => false,
        };
        self.have_fired |= is_explained;
        is_explained
    }

    /// Whether a call may have failed because a fault put its QP in ERR, or made an earlier destroy
    /// call fail.
    pub fn explain_failed_call(self, error: &Error) -> bool {
        match error {
            Error::InUse(_) => self.have_failed_destroy,
            Error::NoSuchTransition { from, .. } => *from == QpState::Error && self.have_fired,
            _ => false,
        }
    }
}
