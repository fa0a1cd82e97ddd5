//! What becomes of a request that a peer on this host has refused: when it goes again, and when it
//! fails or is lost.

use std::sync::Arc;
use std::time::Instant;

use softverbs_model::timers::{RNR_RETRY_FOR_EVER, retry_timeout, rnr_delay};
use softverbs_model::trace::TraceEvent;
use softverbs_model::{CompletionError, DeliveryError, DropReason, QpAttributes, QpType};
use softverbs_os::wait::Backoff;
use softverbs_os::{log, trace};

use super::Qp;
use super::send_queue::SendQueue;
use super::work::Work;
use crate::link::shm::Peer;

/// How far the oldest request has come.
#[derive(Debug, Default)]
pub(super) struct Attempts {
    pub offset: u32,
    /// Whether an unreliable request has waited for its peer's hello for as long as is reasonable.
    pub is_overdue: bool,
    /// Whether a datagram has gone on the socket, and waits to be taken.
    pub is_carried: bool,
    /// Whether its packets are in the capture.
    pub is_captured: bool,
    pub not_before: Option<Instant>,
    /// When the ACK timer runs out, and what stands in the way.
    unanswered: Option<(Instant, DropReason)>,
    retries: u8,
    rnr_retries: u8,
    backoff: Backoff,
}

impl Attempts {
    /// A chunk has moved, so the next has all the retries.
    pub fn made_progress(&mut self) {
        *self = Self {
            offset: self.offset,
            ..Self::default()
        };
    }

    /// Whether it has been refused as busy for longer than a running thread holds a lock.
    pub fn is_held_up(&self) -> bool {
        self.backoff.has_grown()
    }

    /// When to send again after the responder had no receive.
    fn await_receive(
        &mut self,
        attributes: &QpAttributes,
        timer: u8,
        now: Instant,
    ) -> Result<Instant, CompletionError> {
        let mut delay = rnr_delay(timer);
        if attributes.rnr_retry == RNR_RETRY_FOR_EVER {
            // An endless wait on a short timer must not keep a core busy.
            delay = delay.max(self.backoff.next_pause() / 16);
        } else if self.rnr_retries >= attributes.rnr_retry {
            return Err(CompletionError::RnrRetryExceeded);
        }
        (self.rnr_retries, self.retries, self.unanswered) =
            (self.rnr_retries.saturating_add(1), 0, None);
        Ok(*self.not_before.insert(now + delay))
    }

    /// When to send again after no answer came, if ever.
    fn await_answer(
        &mut self,
        attributes: &QpAttributes,
        absence: DropReason,
        now: Instant,
    ) -> Result<Option<Instant>, CompletionError> {
        let is_silent = matches!(absence, DropReason::Silent(_));
        self.offset = 0;
        let Some(timeout) = retry_timeout(attributes.timeout) else {
            return Ok((!is_silent).then(|| now + self.backoff.next_pause()));
        };
        let (mut due, earlier) = self.unanswered.unwrap_or((now + timeout, absence));
        // Each new call to a stranger begins with silence, which says less than its last answer.
        let cause = if is_silent { earlier } else { absence };
        if now >= due {
            if self.retries >= attributes.retry_count {
                return Err(CompletionError::RetryExceeded(cause));
            }
            self.retries += 1;
            due = now + timeout;
        }
        self.unanswered = Some((due, cause));
        // A hello that is on its way is no lost packet, so the request goes as soon as that comes.
        self.not_before = (!is_silent).then_some(due);
        Ok(Some(due))
    }
}

impl Qp {
    /// Says whether the request has ended; if not, the engine will try it again.
    #[cold]
    pub(super) fn refused(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
        refusal: DeliveryError,
    ) -> bool {
        let now = Instant::now();
        let next = match refusal {
            DeliveryError::Busy => Ok(Some(now + sends.head.backoff.next_pause())),
            DeliveryError::Failed(fault) if self.qp_type.is_reliable() || !fault.is_remote() => {
                Err(fault)
            }
            // It is not given up before the engine has had a turn to read what the peer has sent.
            DeliveryError::Dropped(DropReason::Silent(_))
                if !self.qp_type.is_reliable() && !sends.head.is_overdue =>
            {
                let patience = self.awaited(sends).map_or(now, |peer| peer.patience());
                sends.head.is_overdue = now >= patience;
                Ok(Some(patience))
            }
            _ if !self.qp_type.is_reliable() => {
                return self.drop_silently(sends, work, len, refusal);
            }
            DeliveryError::Failed(fault) => Err(fault),
            DeliveryError::NoReceive(timer) => {
                trace::emit(|| TraceEvent::RnrRetry(self.traced(sends, work)));
                sends
                    .head
                    .await_receive(&sends.attributes, timer, now)
                    .map(Some)
            }
            DeliveryError::Dropped(absence) => {
                sends.head.await_answer(&sends.attributes, absence, now)
            }
        };
        match next {
            Ok(time) => {
                self.publish_refusal(sends, work.request, refusal);
                if let DeliveryError::Dropped(DropReason::Silent(_)) = refusal {
                    let is_carried = sends.head.is_carried;
                    let has_answered =
                        |peer: &Peer| !peer.has_datagrams() && (is_carried || peer.is_reachable());
                    self.awaited(sends)
                        .inspect(|peer| peer.when_heard(self.this.clone(), || has_answered(peer)));
                }
                time.inspect(|time| self.wake_at(sends, *time));
                false
            }
            Err(fault) => self.fail(sends, work, fault),
        }
    }

    /// The peer whose hello the oldest request waits for.
    fn awaited(&self, sends: &SendQueue) -> Option<Arc<Peer>> {
        if self.qp_type == QpType::Ud {
            sends.routes.last.clone()
        } else {
            sends.route.peer.clone()
        }
    }

    /// The program is not told of what UC and UD lose, but its author is.
    fn drop_silently(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
        refusal: DeliveryError,
    ) -> bool {
        let fault = match refusal {
            DeliveryError::Failed(fault) => fault,
            DeliveryError::Dropped(absence) => CompletionError::RetryExceeded(absence),
            DeliveryError::NoReceive(_) | DeliveryError::Busy => CompletionError::RnrRetryExceeded,
        };
        let (qpn, qp_type, opcode) = (self.qpn, self.qp_type, work.request.operation.opcode());
        let text = format_args!("QP {qpn}: a {qp_type} {opcode} was lost: {fault}");
        (self.facts().error).set(format_args!("a {qp_type} {opcode} was lost: {fault}"));
        let request = self.traced(sends, work);
        if !trace::emit(|| TraceEvent::Failed {
            request,
            error: fault,
        }) {
            self.device
                .log()
                .warn(log::kind(("lost", fault.dedup_key())), text);
        }
        self.finish(sends, work, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softverbs_model::Qpn;

    const NO_QP: DropReason = DropReason::NoQp(Qpn::new(1));
    const SILENT: DropReason = DropReason::Silent(Qpn::new(1));

    fn attributes(timeout: u8, retries: u8) -> QpAttributes {
        QpAttributes {
            timeout,
            retry_count: retries,
            rnr_retry: retries,
            ..QpAttributes::default()
        }
    }

    #[test]
    fn an_unanswered_request_fails_one_timeout_after_its_last_retry() {
        let (start, mut attempts) = (Instant::now(), Attempts::default());
        let mut now = start;
        while let Ok(next) = attempts.await_answer(&attributes(14, 2), NO_QP, now) {
            now = next.unwrap();
        }
        assert_eq!(now - start, 3 * retry_timeout(14).unwrap());
    }

    #[test]
    fn silence_does_not_hide_an_earlier_answer() {
        let (attributes, mut attempts) = (attributes(14, 0), Attempts::default());
        let due = attempts
            .await_answer(&attributes, NO_QP, Instant::now())
            .unwrap()
            .unwrap();
        assert_eq!(
            attempts.await_answer(&attributes, SILENT, due),
            Err(CompletionError::RetryExceeded(NO_QP))
        );
    }

    #[test]
    fn only_an_rnr_retry_of_seven_never_runs_out() {
        let waits = |retries| {
            let mut attempts = Attempts::default();
            let mut wait = || attempts.await_receive(&attributes(14, retries), 1, Instant::now());
            (0..1000).take_while(|_| wait().is_ok()).count()
        };
        assert_eq!([waits(0), waits(6), waits(7)], [0, 6, 1000]);
    }
}
