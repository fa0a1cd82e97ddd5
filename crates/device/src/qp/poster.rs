//! Posting sends: the checks that fail a post, and the start of a request that has passed them.

use std::sync::atomic::Ordering::Acquire;

use softverbs_model::{Error, QpState, Quantity, QueueKind, Result, SendFlags, SendRequest};
use softverbs_os::biased_mutex::BiasedGuard;
use softverbs_os::{emergency_heap, trace};

use super::Qp;
use super::fast_path::Piece;
use super::send_queue::{BUDGET, SendQueue};
use super::work::{Payload, Work};
use crate::arena::qp_context::Sent;
use crate::runtime::pacing;

/// This many requests may wait even while `malloc` fails.
const SHALLOW: usize = 64;

/// Holds a send queue for a run of posts.
pub struct Poster<'a> {
    qp: &'a Qp,
    sends: BiasedGuard<'a, SendQueue>,
    budget: i64,
}

impl Poster<'_> {
    /// The checks that fail a post, but for those of [`Poster::check_room`].
    #[inline(always)]
    pub fn check(&self, request: &SendRequest, payload: &Payload<'_>) -> Result<()> {
        let capacities = &self.qp.capacities;
        request.check(self.qp.qp_type, &self.qp.device.profile().quirks)?;
        match payload {
            Payload::Registered(list) => {
                Error::check_range(Quantity::NumSge, list.len() as i64, 0, capacities.send_sges)
            }
            Payload::Inline(bytes) => Error::check_range(
                Quantity::InlineLength,
                bytes.len() as i64,
                0,
                capacities.inline,
            ),
        }
    }

    /// Checks that the queue takes `requests` more.
    #[inline(always)]
    pub fn check_room(&mut self, requests: usize) -> Result<()> {
        let (state, capacity) = (self.qp.slot().state(), self.qp.capacities.sends);
        let used = self.qp.slots_used(&self.qp.slot().sent);
        if state < QpState::Rts {
            Err(Error::WrongState {
                work: "sends",
                state,
                needs: QpState::Rts,
            })
        } else if used as usize + requests > capacity as usize {
            Err(Error::QueueFull {
                queue: QueueKind::Send,
                capacity,
            })
        } else if self.sends.waiting.len() + requests > SHALLOW {
            emergency_heap::check()?;
            emergency_heap::reserved(self.sends.waiting.try_reserve(requests))
        } else {
            Ok(())
        }
    }

    /// Posts the request by the fast path, or does nothing.
    #[inline(always)]
    pub fn post_fast(&mut self, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        (self.budget > 0).then_some(())?;
        self.qp.run_fast(&mut self.sends, request, piece)?;
        self.budget -= i64::from(piece.len());
        Some(())
    }

    #[inline]
    pub fn post(&mut self, request: &SendRequest, payload: Payload<'_>) -> Result<()> {
        self.check_room(1)?;
        self.check(request, &payload)?;
        self.post_checked(request, payload);
        Ok(())
    }

    /// Posts a request that has passed both checks.
    #[inline]
    pub fn post_checked(&mut self, request: &SendRequest, payload: Payload<'_>) {
        let (qp, sends) = (self.qp, &mut *self.sends);
        qp.slot().sent.posted.increment();
        let work = Work {
            request,
            payload,
            outstanding: qp.count_read(sends, request),
        };
        if trace::is_on() {
            qp.trace_post(request, work.list());
        }
        let is_direct = qp.device.adapter.detours.get().is_empty();
        let is_running = is_direct && qp.slot().state() == QpState::Rts && sends.wired.is_none();
        let (is_next, was_settled) = (
            is_running && sends.waiting.is_empty(),
            sends.staging.is_settled(),
        );
        if is_next && qp.try_staging(sends, &work) {
            return;
        }
        // What is taken back from the ring goes first.
        let is_next = is_next && qp.settle(sends) && sends.waiting.is_empty();
        if !(is_next && qp.drive(sends, &work, &mut self.budget)) {
            match &mut sends.delays {
                Some(delays) => delays.hold_request(&work),
                None => sends.waiting.push_back(qp.keep(&work)),
            }
        }
        if !is_direct || !(was_settled || is_next) || qp.slot().state() != QpState::Rts {
            qp.advance(sends);
        }
    }
}

/// A run of posts for the wire leaves together.
impl Drop for Poster<'_> {
    #[inline]
    fn drop(&mut self) {
        pacing::sent();
        if self.sends.wired.is_some() {
            self.qp.advance(&mut self.sends);
        }
    }
}

impl Qp {
    #[inline]
    pub fn poster(&self) -> Poster<'_> {
        Poster {
            qp: self,
            sends: self.sends.lock(),
            budget: BUDGET,
        }
    }

    /// The slots that wait for a completion to be polled.
    #[inline(always)]
    pub(super) fn slots_used(&self, sent: &Sent) -> u32 {
        sent.posted
            .get()
            .wrapping_sub(self.sends_retired.load(Acquire))
    }

    /// Our reads end inside the post, but an adapter's are still in flight when the next is posted,
    /// unless the program has polled or fenced in between.
    #[inline(always)]
    fn count_read(&self, sends: &mut SendQueue, request: &SendRequest) -> u8 {
        let (count, retired) = &mut sends.reads;
        if request.flags.contains(SendFlags::FENCE) {
            *count = 0;
        }
        if !request.operation.scatters() {
            return 0;
        }
        let now = self.sends_retired.load(Acquire);
        *count = if std::mem::replace(retired, now) == now {
            count.saturating_add(1)
        } else {
            1
        };
        sends.attributes.max_rd_atomic.min(*count)
    }
}
