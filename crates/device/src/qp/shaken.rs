//! A send queue under `--shake`: requests start late, and their completions come later still.
//!
//! Both keep their order, so one that is very late holds up a burst behind it. Only a QP in RTS is
//! shaken: in any other state all that is held goes on at once, ahead of flushes and events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use softverbs_model::shake::{ShakenQueue, Shaker, scramble_grh};
use softverbs_model::{Completion, DeliveryError, QpState, QpType, grh};
use softverbs_os::wait::Backoff;

use super::Qp;
use super::send_queue::SendQueue;
use super::work::{Stored, Work};
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::process::Device;
use crate::queues::cq::Cq;

#[derive(Debug)]
pub(super) struct Delays {
    shaker: Shaker,
    /// Requests that the adapter has not read yet.
    unread: Late<Stored>,
    /// Completions, each with the slots that it gives back.
    unwritten: Late<(Completion, u32)>,
}

#[derive(Debug)]
struct Late<T>(VecDeque<(Instant, T)>);

impl<T> Late<T> {
    fn hold(&mut self, delay: Duration, item: T) {
        self.0.push_back((Instant::now() + delay, item));
    }

    /// The oldest, if it is due at `now`, or in any case if there is no `now`.
    fn release(&mut self, now: Option<Instant>) -> Option<T> {
        let is_due = |(due, _): &mut (Instant, T)| now.is_none_or(|now| *due <= now);
        self.0.pop_front_if(is_due).map(|(_, item)| item)
    }

    fn due(&self) -> Option<Instant> {
        self.0.front().map(|(due, _)| *due)
    }
}

impl Delays {
    pub fn new(shaker: Shaker) -> Box<Self> {
        Box::new(Self {
            shaker,
            unread: Late(VecDeque::new()),
            unwritten: Late(VecDeque::new()),
        })
    }

    pub fn after_reset(&self) -> Box<Self> {
        Self::new(self.shaker.clone())
    }

    pub fn hold_request(&mut self, work: &Work<'_>) {
        self.unread.hold(self.shaker.start_delay(), work.store());
    }

    pub fn hold_completion(&mut self, qp: &Qp, completion: Completion, slots: u32) {
        let delay = self.shaker.completion_delay() * u32::from(!qp.has_ordered_events());
        self.unwritten.hold(delay, (completion, slots));
    }
}

impl Qp {
    /// The time, while the QP is shaken.
    pub(super) fn shaken_time(&self) -> Option<Instant> {
        (self.slot().state() == QpState::Rts).then(Instant::now)
    }

    /// Whether its sends and its receives have a CQ each, on one channel. An adapter acknowledges a
    /// request before the peer's program can answer it, and perftest counts on events in that order.
    fn has_ordered_events(&self) -> bool {
        let (sends, receives) = (&self.send_cq.cq, self.receiving.as_ref().map(|r| &r.cq.cq));
        let channel = |cq: &Arc<Cq>| cq.channel().map(Arc::as_ptr);
        receives.is_some_and(|receives| {
            !Arc::ptr_eq(sends, receives)
                && channel(sends).is_some()
                && channel(sends) == channel(receives)
        })
    }

    /// Does the work of a shaken queue on this host.
    #[cold]
    pub(super) fn drive_shaken(&self, sends: &mut SendQueue) {
        let is_own_peer = self.qp_type == QpType::Ud || sends.attributes.dest_qpn == self.qpn;
        // The engine may be preempted before it has written a completion, so no answer may come in.
        let door = (self.has_ordered_events() && !is_own_peer && !sends.waiting.is_empty())
            .then(|| QpGuard::enter(self.device.host(), self.context_id(), Purpose::Request));
        if let Some(Err(DeliveryError::Busy)) = door {
            let pause = sends.lock_backoff.next_pause();
            return self.wake_at(sends, Instant::now() + pause);
        }
        sends.lock_backoff = Backoff::default();
        self.drive_waiting(sends);
        self.release_completions(sends);
    }

    /// On an adapter, changing or destroying a QP takes long enough for its requests to start.
    pub(super) fn stop_lagging(&self, sends: &mut SendQueue) {
        if sends.delays.is_some() {
            self.release_requests(sends, None);
            self.advance(sends);
        }
    }

    /// Lets the requests that are due at `now` join the queue, or all if there is no `now`.
    #[cold]
    pub(super) fn release_requests(&self, sends: &mut SendQueue, now: Option<Instant>) {
        while let Some(stored) = sends.delays.as_mut().and_then(|d| d.unread.release(now)) {
            sends.waiting.push_back(stored.with(|work| self.keep(work)));
        }
    }

    /// Writes the completions that are due, and comes back for whatever is held then.
    #[cold]
    pub(super) fn release_completions(&self, sends: &mut SendQueue) {
        let now = self.shaken_time();
        if now.is_none() {
            self.release_requests(sends, None);
        }
        let Some(delays) = &mut sends.delays else {
            return;
        };
        while let Some((completion, slots)) = delays.unwritten.release(now) {
            self.send_cq.catch_up();
            self.send_cq.complete(completion, slots);
        }
        let dues = [delays.unread.due(), delays.unwritten.due()];
        if let Some(due) = dues.into_iter().flatten().min() {
            self.wake_at(sends, due);
        }
    }
}

impl Device {
    pub(crate) fn shaker(&self, queue: ShakenQueue) -> Option<Shaker> {
        let settings = &self.adapter.settings;
        settings.shakes.then(|| Shaker::new(settings.seed, queue))
    }

    #[inline]
    pub(crate) fn shake_grh(&self, mut header: [u8; grh::LEN]) -> [u8; grh::LEN] {
        let settings = &self.adapter.settings;
        if settings.shakes {
            scramble_grh(&mut header, settings.seed);
        }
        header
    }
}
