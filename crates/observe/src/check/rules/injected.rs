//! What a program is not blamed for, because its user has asked for faults.

use softverbs_model::injection::FaultEffect;
use softverbs_model::{CompletionError, DropReason, Error, QpState};

/// What a process knows of injected faults.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// One is armed, here or in another process of the job.
    pub are_expected: bool,
    /// One has fired here, or a request has met the consequences of one.
    pub have_struck: bool,
    /// One has failed a call that was meant to destroy something.
    pub have_spoilt_teardown: bool,
}

impl Faults {
    pub fn fired(&mut self, effect: FaultEffect) {
        self.have_struck |= !matches!(effect, FaultEffect::Latency(_) | FaultEffect::Bandwidth(_));
        self.have_spoilt_teardown |=
            matches!(effect, FaultEffect::Call { call, .. } if call.destroys());
    }

    /// Whether a request's end is, or may well be, the work of an injected fault.
    pub fn explain(&mut self, fault: CompletionError) -> bool {
        let is_explained = match fault {
            CompletionError::Injected(_)
            | CompletionError::InjectedReceive(_)
            | CompletionError::RetryExceeded(DropReason::PortDown) => true,
            // The peer has failed, has given up, or has lost our packets. On the wire, its own
            // checker names a real cause.
            CompletionError::Nak(_)
            | CompletionError::RetryExceeded(
                DropReason::State(_, QpState::Error)
                | DropReason::Interrupted
                | DropReason::NoQp(_)
                | DropReason::NoProcess(_)
                | DropReason::NoAnswer(..),
            ) => self.are_expected || self.have_struck,
            _ => false,
        };
        self.have_struck |= is_explained;
        is_explained
    }

    /// Whether a call may fail because a fault has failed its QP, or an earlier step of a teardown.
    pub fn explain_refusal(self, error: &Error) -> bool {
        match error {
            Error::InUse(_) => self.have_spoilt_teardown,
            Error::NoSuchTransition { from, .. } => *from == QpState::Error && self.have_struck,
            _ => false,
        }
    }
}
