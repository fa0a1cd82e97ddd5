//! The send queue: requests run in order, inside the post if they can, and otherwise wait for the
//! engine and the timers that the QP was given.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softverbs_model::shake::Shaker;
use softverbs_model::trace::{PendingWqe, TraceEvent};
use softverbs_model::{
    Completion, CompletionError, DeliveryError, EventKind, Operation, QpAttributes, QpState,
    QpType, SendFlags, SendRequest, Status,
};
use softverbs_os::wait::{self, Backoff};
use softverbs_os::{log, trace};

use super::connected::Route;
use super::fast_path::FastPath;
use super::retry::Attempts;
use super::shaken::Delays;
use super::staged::Staging;
use super::unconnected::Routes;
use super::wired::Wired;
use super::work::{Stored, Work};
use super::{Qp, Queue};
use crate::arena::qp_context::Sent;
use crate::memory::access::CHUNK;
use crate::runtime::engine::Alarm;

/// The bytes that one call moves before it leaves the rest to the engine, and that the engine moves
/// before it turns to other work.
pub(super) const BUDGET: i64 = 8 * CHUNK as i64;

/// The pause between two looks at an empty receive queue. Its owner refills it faster undisturbed.
const RECEIVE_PAUSE: Duration = Duration::from_micros(4);

/// The private state of a QP.
#[derive(Debug, Default)]
pub(super) struct SendQueue {
    /// `sq_psn` is that of the next request.
    pub attributes: QpAttributes,
    pub waiting: VecDeque<Stored>,
    /// In SQD: how many of those must finish before the queue has drained.
    pub draining: Option<usize>,
    pub head: Attempts,
    pub route: Route,
    pub routes: Routes,
    pub fast_path: Option<Box<FastPath>>,
    pub staging: Staging,
    /// Takes the place of `route` and `head` if the peer is on the wire.
    pub wired: Option<Box<Wired>>,
    pub delays: Option<Box<Delays>>,
    pub alarm: Alarm,
    pub is_destroyed: bool,
    /// The reads and atomics since the last poll or fence, and the retired count at that time.
    pub reads: (u8, u32),
    /// Whether the last message found no receive.
    pub was_starved: bool,
    has_announced_last_receive: bool,
    /// For waits on the QP's own lock.
    pub lock_backoff: Backoff,
}

impl SendQueue {
    pub fn new(shaker: Option<Shaker>) -> Self {
        Self {
            delays: shaker.map(Delays::new),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn count_sent(&mut self, sent: &Sent, packets: u32, len: u32) {
        self.attributes.sq_psn = self.attributes.sq_psn.after(packets);
        sent.add(len, packets);
    }

    /// The QP's completions have been discarded.
    pub fn reset(&mut self) {
        *self = Self {
            is_destroyed: self.is_destroyed,
            route: std::mem::take(&mut self.route).after_reset(),
            delays: self.delays.as_deref().map(Delays::after_reset),
            ..Self::default()
        };
    }
}

/// What one attempt achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Done,
    /// A chunk has moved, and there is more.
    Partway,
}

impl Qp {
    /// Does all that the QP's state calls for and that can be done now.
    pub(super) fn advance(&self, sends: &mut SendQueue) {
        if !self.settle(sends) {
            return;
        }
        if sends.delays.is_some() {
            self.release_requests(sends, self.shaken_time());
        }
        if sends.wired.is_some() {
            self.pump(sends, &[]);
        } else if sends.delays.is_some() {
            self.drive_shaken(sends);
        } else {
            self.drive_waiting(sends);
        }
        self.report(sends);
    }

    pub(super) fn drive_waiting(&self, sends: &mut SendQueue) {
        let mut budget = BUDGET;
        while self.slot().state() == QpState::Rts
            || self.slot().state() == QpState::Sqd && sends.draining > Some(0)
        {
            let Some(head) = sends.waiting.pop_front() else {
                break;
            };
            let not_before = sends.head.not_before.filter(|time| Instant::now() < *time);
            not_before.inspect(|time| self.wake_at(sends, *time));
            if not_before.is_some() || !self.drive_stored(sends, &head, &mut budget) {
                sends.waiting.push_front(head);
                break;
            }
            sends.draining = sends.draining.map(|left| left.saturating_sub(1));
        }
    }

    fn drive_stored(&self, sends: &mut SendQueue, head: &Stored, budget: &mut i64) -> bool {
        self.meet_fate(sends, head)
            .unwrap_or_else(|| head.with(|work| self.drive(sends, work, budget)))
    }

    /// Raises the events and flushes the queues, as the QP's state calls for.
    pub(super) fn report(&self, sends: &mut SendQueue) {
        let state = self.slot().state();
        if sends.delays.is_some() {
            self.release_completions(sends);
        }
        self.slot()
            .take_news()
            .kinds()
            .for_each(|kind| self.raise(kind));
        match state {
            QpState::Sqd
                if sends.draining.take_if(|left| *left == 0).is_some()
                    && sends.attributes.notify_drained =>
            {
                self.raise(EventKind::SendQueueDrained);
            }
            QpState::Sqe => self.flush_sends(sends),
            QpState::Error => {
                self.flush_sends(sends);
                self.finish_receiving(sends);
            }
            _ => {}
        }
    }

    fn flush_sends(&self, sends: &mut SendQueue) {
        sends.draining = None;
        while let Some(stored) = sends.waiting.pop_front() {
            self.complete(sends, &stored.request, Status::Flushed, 0);
        }
        self.release_completions(sends);
    }

    fn finish_receiving(&self, sends: &mut SendQueue) {
        if self.flush_receives() == Err(DeliveryError::Busy) {
            let pause = sends.lock_backoff.next_pause();
            return self.wake_at(sends, Instant::now() + pause);
        }
        let has_srq = self
            .receiving
            .as_ref()
            .is_some_and(|receiving| matches!(receiving.queue, Queue::Shared(_)));
        if has_srq && !std::mem::replace(&mut sends.has_announced_last_receive, true) {
            self.raise(EventKind::LastReceive);
        }
    }

    pub(super) fn wake_at(&self, sends: &mut SendQueue, time: Instant) {
        sends
            .alarm
            .set(&self.device.engine, time, self.this.clone());
    }

    /// Works on the oldest request. Says whether it has ended; if not, the engine will go on with it.
    #[inline]
    pub(super) fn drive(&self, sends: &mut SendQueue, work: &Work<'_>, budget: &mut i64) -> bool {
        let len = match self.measure(work) {
            Ok(len) => len,
            Err(fault) => return self.fail(sends, work, fault),
        };
        self.send_cq.catch_up();
        while *budget > 0 {
            *budget -= i64::from(len.clamp(256, CHUNK));
            let mut outcome = self.attempt(sends, work, len);
            if let Err(DeliveryError::NoReceive(_)) = outcome {
                outcome = self
                    .attempt_until_receive(sends, work, len)
                    .unwrap_or(outcome);
            }
            match outcome {
                Ok(Step::Done) => {
                    sends.was_starved = false;
                    self.open_fast_path(sends, work.request.operation);
                    return self.finish(sends, work, len);
                }
                Ok(Step::Partway) => {
                    sends.head.made_progress();
                    self.facts().wait.clear();
                }
                Err(refusal) => return self.refused(sends, work, len, refusal),
            }
        }
        self.wake_at(sends, Instant::now());
        false
    }

    #[inline]
    fn attempt(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Result<Step, DeliveryError> {
        match (&work.request.operation, &self.device.wire.capture) {
            (local @ (Operation::Bind(_) | Operation::LocalInvalidate(_)), _) => {
                self.attempt_local(local).map(|()| Step::Done)
            }
            (_, None) => self.attempt_transfer(sends, work, len),
            (_, Some(capture)) => self.attempt_captured(capture, sends, work, len),
        }
    }

    pub(super) fn attempt_local(&self, operation: &Operation) -> Result<(), DeliveryError> {
        let windows = &self.device.windows;
        match operation {
            Operation::Bind(bind) => windows.bind(&self.device, bind, self.scope()),
            Operation::LocalInvalidate(key) => windows.invalidate(&self.device, *key, self.scope()),
            _ => unreachable!("all else leaves the requester"),
        }
    }

    #[inline]
    pub(super) fn attempt_transfer(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Result<Step, DeliveryError> {
        if self.qp_type == QpType::Ud {
            self.attempt_datagram(sends, work, len).map(|()| Step::Done)
        } else {
            self.attempt_connected(sends, work, len)
        }
    }

    /// A receiver that keeps pace with an adapter can be a moment behind us, so it is given the time
    /// that a packet would spend on the wire.
    #[cold]
    fn attempt_until_receive(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        len: u32,
    ) -> Option<Result<Step, DeliveryError>> {
        if std::mem::replace(&mut sends.was_starved, true) {
            return None;
        }
        wait::spin_briefly(RECEIVE_PAUSE, || {
            Some(self.attempt(sends, work, len))
                .filter(|outcome| !matches!(outcome, Err(DeliveryError::NoReceive(_))))
        })
    }

    /// Ends a request that has left the port.
    #[inline(always)]
    pub(super) fn finish(&self, sends: &mut SendQueue, work: &Work<'_>, len: u32) -> bool {
        if !matches!(
            work.request.operation,
            Operation::Bind(_) | Operation::LocalInvalidate(_)
        ) {
            let packets = if self.qp_type == QpType::Ud {
                1
            } else {
                sends.attributes.path_mtu.packets(len)
            };
            sends.count_sent(&self.slot().sent, packets, len);
        }
        self.complete(sends, work.request, Status::Success, len);
        true
    }

    #[inline(always)]
    fn complete(&self, sends: &mut SendQueue, request: &SendRequest, status: Status, len: u32) {
        sends.head = Attempts::default();
        if let Some((completion, slots)) = self.conclude(&self.slot().sent, request, status, len) {
            match &mut sends.delays {
                Some(delays) => delays.hold_completion(self, completion, slots),
                None => self.send_cq.complete(completion, slots),
            }
        }
    }

    #[inline(always)]
    pub(super) fn is_signaled(&self, request: &SendRequest) -> bool {
        self.signals_all || request.flags.contains(SendFlags::SIGNALED)
    }

    /// The completion of a request that has ended, if it gets one, with the slots that it gives back.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        sent: &Sent,
        request: &SendRequest,
        status: Status,
        len: u32,
    ) -> Option<(Completion, u32)> {
        sent.ended.increment();
        if status == Status::Success && !self.is_signaled(request) {
            return None;
        }
        let completion = Completion {
            id: request.id,
            status,
            opcode: request.operation.opcode(),
            len,
            qpn: self.qpn,
            ..Completion::default()
        };
        Some((completion, sent.report()))
    }

    /// Ends a request with an error. The caller flushes the rest.
    #[cold]
    pub(super) fn fail(
        &self,
        sends: &mut SendQueue,
        work: &Work<'_>,
        fault: CompletionError,
    ) -> bool {
        let (operation, status) = (work.request.operation.opcode(), fault.status());
        let what = format_args!("{operation} failed with {status}: {fault}");
        self.facts().error.set(what);
        let text = format_args!("QP {}: {what}", self.qpn);
        let request = self.traced(sends, work);
        if !trace::emit(|| TraceEvent::Failed {
            request,
            error: fault,
        }) {
            self.device.log().warn(log::kind(fault.dedup_key()), text);
        }
        if self.qp_type.is_reliable() {
            self.slot().fail();
        } else if !self.slot().change_state(QpState::Rts, QpState::Sqe) {
            self.slot().change_state(QpState::Sqd, QpState::Sqe);
        }
        self.complete(sends, work.request, status, 0);
        true
    }

    /// The oldest request, which is out of `waiting` while it is worked on.
    pub(super) fn traced<'a>(&self, sends: &SendQueue, work: &Work<'a>) -> PendingWqe<'a> {
        PendingWqe {
            qpn: self.qpn,
            request: work.request,
            later: sends.waiting.len(),
        }
    }
}
