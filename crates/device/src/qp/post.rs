//! Posting work requests: the checks that fail a post, and the hand-over to the link.

use softverbs_model::{Error, QpState, QueueKind, Result, SendRequest};
use softverbs_os::biased_mutex::BiasedGuard;
use softverbs_os::emergency_heap;

use super::{Qp, SendSide};
use crate::link::shm::requester::BYTES_PER_CALL;
use crate::queues::qp_core::{QpCore, ReceiveSide, ReceiveSource};
use crate::queues::receive_queue::ReceivePoster;
use crate::queues::send::wqe::{Payload, Piece, SendWr};
use crate::runtime::engine::Task;
use crate::runtime::pacing;

/// How many WQEs may wait in a send queue even while `malloc` fails.
const WQES_WITHOUT_MALLOC: usize = 64;

/// Holds a send queue's lock for one list or batch of requests.
pub struct Poster<'a> {
    qp: &'a QpCore,
    side: BiasedGuard<'a, SendSide>,
    /// How many more bytes this call may move before it leaves the rest to the engine.
    budget: i64,
}

impl Qp {
    #[inline]
    pub fn poster(&self) -> Poster<'_> {
        Poster {
            qp: self,
            side: self.send_side.lock(),
            budget: BYTES_PER_CALL,
        }
    }

    /// Posts one request by the fast path, or returns `None` and does nothing.
    #[inline(always)]
    pub fn post_fast(&self, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        (self.send_side.lock().post_fast(self, request, piece)).inspect(|()| pacing::sent())
    }

    /// Runs `post` on the QP's own receive queue.
    #[inline]
    pub fn post_receives(
        &self,
        post: impl FnOnce(&mut ReceivePoster<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some(ReceiveSide {
            source: ReceiveSource::Own(queue),
            ..
        }) = &self.receive_side
        else {
            return Err(Error::Invalid("the QP has no receive queue of its own"));
        };
        let mut poster = queue.poster();
        // A flush takes the poster after the state has become ERR. So either it finds these receives, or
        // this thread sees that state.
        let state = self.qp_context().state();
        if state == QpState::Reset {
            return Err(Error::WrongState {
                work: "receives",
                state,
                needs: QpState::Init,
            });
        }
        let posted = post(&mut poster);
        drop(poster);
        if state == QpState::Error {
            self.run();
        }
        posted
    }
}

impl SendSide {
    #[inline(always)]
    fn post_fast(&mut self, qp: &QpCore, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        let must_advance = self
            .link
            .as_shm()?
            .post_fast(qp, &mut self.queue, request, piece)?;
        if must_advance {
            self.advance(qp);
        }
        Some(())
    }
}

impl Poster<'_> {
    /// Makes the checks on a request that fail its post. Every other error comes as a CQE.
    #[inline(always)]
    pub fn check(&self, request: &SendRequest, payload: &Payload<'_>) -> Result<()> {
        let capacities = &self.qp.capacities;
        request.check(self.qp.qp_type, &self.qp.device.profile().quirks)?;
        match payload {
            Payload::Registered(list) => {
                Error::check_range("num_sge", list.len() as i64, 0, capacities.send_sges)
            }
            Payload::Inline(bytes) => capacities.check_inline(bytes.len()),
        }
    }

    /// Checks that the QP's state allows sends, and that its queue has room for `requests` more.
    #[inline(always)]
    pub fn check_room(&mut self, requests: usize) -> Result<()> {
        let (state, capacity) = (self.qp.qp_context().state(), self.qp.capacities.sends);
        let wqes = &mut self.side.queue.wqes;
        if state < QpState::Rts {
            Err(Error::WrongState {
                work: "sends",
                state,
                needs: QpState::Rts,
            })
        } else if self.qp.sends_outstanding() as usize + requests > capacity as usize {
            Err(Error::QueueFull {
                queue: QueueKind::Send,
                capacity,
            })
        } else if wqes.len() + requests > WQES_WITHOUT_MALLOC {
            emergency_heap::check()?;
            emergency_heap::reserved(wqes.try_reserve(requests))
        } else {
            Ok(())
        }
    }

    /// Posts a request by the fast path, or returns `None` and does nothing.
    #[inline(always)]
    pub fn post_fast(&mut self, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        (self.budget > 0).then_some(())?;
        self.side.post_fast(self.qp, request, piece)?;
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

    /// Posts a request that has passed [`Poster::check_room`] and [`Poster::check`].
    #[inline]
    pub fn post_checked(&mut self, request: &SendRequest, payload: Payload<'_>) {
        let (qp, side) = (self.qp, &mut *self.side);
        qp.qp_context().sent.posted.increment();
        let wr = SendWr {
            request,
            payload,
            reads_in_flight: side.queue.count_read(qp, request),
        };

        if side.link.post(qp, &mut side.queue, &wr, &mut self.budget) {
            side.advance(qp);
        }
    }
}

/// Sends the packets of all the requests together.
impl Drop for Poster<'_> {
    #[inline]
    fn drop(&mut self) {
        pacing::sent();
        if self.side.link.is_udp() {
            self.side.advance(self.qp);
        }
    }
}
