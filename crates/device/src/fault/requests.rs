//! What faults do to the requests of send queues.

use std::time::Instant;

use softverbs_model::injection::{FaultEffect, Injection, RequestKind};
use softverbs_model::{QpType, Status};
use softverbs_os::lock;

use super::rule::Pending;
use super::{FaultPoints, Injector, Subject};

/// What injected faults do to a request when it reaches the head of its send queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestFault {
    pub failure: Option<Status>,
    /// When it reaches a peer on this host.
    pub arrival: Option<Instant>,
}

impl Injector {
    #[inline]
    pub(crate) fn has_request_faults(&self) -> bool {
        self.awaits(FaultPoints::REQUESTS)
    }

    /// Counts a request that has been posted. `shared_len` is its length, unless it is known to
    /// leave as packets, which are delayed one by one.
    pub(crate) fn choose_request_fault(
        &self,
        subject: &Subject,
        qp_type: QpType,
        kind: RequestKind,
        shared_len: Option<u64>,
    ) -> RequestFault {
        let (mut outcome, mut sets_off) = (RequestFault::default(), false);
        let concerns = |injection: &Injection| match injection.effect {
            FaultEffect::Request {
                kind: meant,
                status,
            } => [kind, RequestKind::Any].contains(&meant) && kind.can_end_with(status, qp_type),
            effect => effect.is_port_or_device_fault() && !injection.is_timed(),
        };
        self.offer(subject, concerns, |rule| match rule.injection.effect {
            FaultEffect::Request { status, .. } => {
                let is_first = outcome.failure.is_none();
                outcome.failure.get_or_insert(status);
                is_first
            }
            _ => {
                rule.pending = subject.qp.map_or(Pending::Nothing, Pending::Request);
                sets_off = true;
                false
            }
        });
        if sets_off {
            self.attend_to_faults();
        }
        let qp = (lock(&self.state).running.qps).complete(subject);
        if let Some(len) = shared_len.filter(|_| !qp.is_wired && !kind.is_local()) {
            let now = Instant::now();
            let time = self.transit_time(subject, len, now);
            outcome.arrival = (!time.is_zero()).then_some(now + time);
        }
        outcome
    }
}
