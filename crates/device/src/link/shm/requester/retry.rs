//! When a request that a peer on this host has refused is tried again, and when it fails or is lost.

use std::time::Instant;

use softverbs_model::retry::{Retries, RetryPolicy};
use softverbs_model::{CompletionError, DeliveryError, DropReason, QpAttributes, QpType};
use softverbs_os::wait::Backoff;

use crate::link::shm::Peer;

/// How far the request at the head of the send queue has come.
#[derive(Debug, Default)]
pub(super) struct HeadProgress {
    /// How many of its bytes have moved.
    pub offset: u32,
    /// Whether a UC or UD request has waited long enough for its peer's hello.
    pub is_overdue: bool,
    /// Whether it is a datagram that has gone on the peer's socket, and waits to be taken.
    pub is_on_socket: bool,
    /// Whether its packets are in the capture.
    pub is_captured: bool,
    /// The earliest time of its next attempt.
    pub not_before: Option<Instant>,
    /// When its ACK timeout expires, and why it has no answer.
    unanswered: Option<(Instant, DropReason)>,
    retries: Retries,
    lock_backoff: Backoff,
}

/// What follows a refusal.
pub(super) enum Verdict {
    /// The request is tried again at this time. With no time, it waits until the peer says something.
    Retry(Option<Instant>),
    Fail(CompletionError),
    /// The request is UC or UD, so it completes with success although it has not arrived.
    Lose(CompletionError),
}

impl HeadProgress {
    /// Resets the retry counts, because a chunk has moved.
    pub fn made_progress(&mut self) {
        *self = Self {
            offset: self.offset,
            ..Self::default()
        };
    }

    /// Whether the request has found a lock taken for longer than a running thread holds one.
    pub fn is_held_up(&self) -> bool {
        self.lock_backoff.has_grown()
    }

    pub fn on_refusal(
        &mut self,
        qp_type: QpType,
        attributes: &QpAttributes,
        refusal: DeliveryError,
        peer: Option<&Peer>,
    ) -> Verdict {
        let (now, is_reliable) = (Instant::now(), qp_type.is_reliable());
        let next = match refusal {
            // A lock that is taken costs no retry.
            DeliveryError::Busy => Ok(Some(now + self.lock_backoff.next_pause())),
            DeliveryError::Failed(error) if is_reliable || !error.is_remote() => Err(error),
            DeliveryError::NoReceive(timer) if is_reliable => {
                self.await_receive(attributes, timer, now).map(Some)
            }
            DeliveryError::Dropped(reason) if is_reliable => {
                self.await_answer(attributes, reason, now)
            }
            // A UC or UD request is not dropped until the engine has had a chance to read the peer's
            // hello.
            DeliveryError::Dropped(DropReason::Silent(_)) if !self.is_overdue => {
                let deadline = peer.map_or(now, Peer::answer_deadline);
                self.is_overdue = now >= deadline;
                Ok(Some(deadline))
            }
            DeliveryError::Dropped(reason) => {
                return Verdict::Lose(CompletionError::RetryExceeded(reason));
            }
            DeliveryError::NoReceive(_) => return Verdict::Lose(CompletionError::RnrRetryExceeded),
            DeliveryError::Failed(error) => return Verdict::Lose(error),
        };
        next.map_or_else(Verdict::Fail, Verdict::Retry)
    }

    /// When to send again after an RNR NAK that carries `timer`.
    fn await_receive(
        &mut self,
        attributes: &QpAttributes,
        timer: u8,
        now: Instant,
    ) -> Result<Instant, CompletionError> {
        let delay = self
            .retries
            .count_rnr_nak(&RetryPolicy::of(attributes), timer);
        self.unanswered = None;
        Ok(*self
            .not_before
            .insert(now + delay.ok_or(CompletionError::RnrRetryExceeded)?))
    }

    /// When to send again after the request was dropped, as a responder drops a packet that is not for it.
    fn await_answer(
        &mut self,
        attributes: &QpAttributes,
        reason: DropReason,
        now: Instant,
    ) -> Result<Option<Instant>, CompletionError> {
        let (policy, is_silent) = (
            RetryPolicy::of(attributes),
            matches!(reason, DropReason::Silent(_)),
        );
        self.offset = 0;
        let Some(timeout) = policy.timeout else {
            return Ok((!is_silent).then(|| now + self.lock_backoff.next_pause()));
        };
        let (mut due, earlier) = self.unanswered.unwrap_or((now + timeout, reason));
        // While a hello is awaited, the earlier and more specific reason is kept for the error.
        let cause = if is_silent { earlier } else { reason };
        if now >= due {
            if !self.retries.count_timeout(&policy) {
                return Err(CompletionError::RetryExceeded(cause));
            }
            due = now + timeout;
        }
        self.unanswered = Some((due, cause));
        // A hello that is on its way is not a lost packet, so the request goes as soon as that arrives.
        self.not_before = (!is_silent).then_some(due);
        Ok(Some(due))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softverbs_model::Qpn;
    use softverbs_model::timers::retry_timeout;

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
        let (start, mut attempts) = (Instant::now(), HeadProgress::default());
        let mut now = start;
        while let Ok(next) = attempts.await_answer(&attributes(14, 2), NO_QP, now) {
            now = next.unwrap();
        }
        assert_eq!(now - start, 3 * retry_timeout(14).unwrap());
    }

    #[test]
    fn silence_does_not_hide_an_earlier_answer() {
        let (attributes, mut attempts) = (attributes(14, 0), HeadProgress::default());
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
            let mut attempts = HeadProgress::default();
            let mut wait = || attempts.await_receive(&attributes(14, retries), 1, Instant::now());
            (0..1000).take_while(|_| wait().is_ok()).count()
        };
        assert_eq!([waits(0), waits(6), waits(7)], [0, 6, 1000]);
    }
}
