//! Queue pairs.

mod builder;
mod connect;
mod create;
mod datagram;
mod endpoint;
mod inner;
mod queue;
mod receive;
mod send;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use self::builder::QueuePairBuilder;
pub use self::datagram::{Destination, Origin};
pub use self::endpoint::Endpoint;
pub use self::inner::{QpInner, QueuePairState};
use self::receive::ReceiveQueue;
use self::send::SendQueue;
use super::cm::CmConnection;
use super::transport::{Rc, Transport, Uc, Ud};
use super::{CompletionQueue, ObjectId, PostError, ProtectionDomain, Request, Result, Sink};

/// A send queue and a receive queue, of the [transport](crate::transport) `T`.
///
/// Receives can be posted as soon as the queue pair is built, and should be posted before it is
/// connected. An [`Rc`] queue pair connects by address, with [`connect_to`](Self::connect_to) and a
/// [`Listener`](crate::Listener). An [`Rc`] or [`Uc`] one connects by hand, with
/// [`endpoint`](Self::endpoint) and [`connect`](Self::connect). A [`Ud`] one needs no connection.
///
/// Dropping a queue pair ends its connection, and does not wait. Its completions can still be
/// polled, and the work that it had in flight follows them as [flushed](crate::Status::Flushed),
/// with its buffers. Until then the queue pair counts against the device's limit.
pub struct QueuePair<T: Transport = Rc> {
    /// The CM connection, if the QP connects by address.
    cm_connection: Option<Arc<CmConnection>>,
    inner: Arc<QpInner>,
    sends: SendQueue,
    /// The receive queue. A QP that uses an SRQ has none.
    receives: Option<ReceiveQueue>,
    transport: PhantomData<T>,
}

impl QueuePair<Rc> {
    /// Returns a builder of RC queue pairs whose work completes in `cq`.
    pub fn rc(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Rc> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl QueuePair<Uc> {
    /// Returns a builder of UC queue pairs whose work completes in `cq`.
    pub fn uc(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Uc> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl QueuePair<Ud> {
    /// Returns a builder of UD queue pairs whose work completes in `cq`.
    pub fn ud(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Ud> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl<T: Transport> QueuePair<T> {
    pub(super) fn inner(&self) -> &QpInner {
        &self.inner
    }

    /// The identifier that completions and events use for this queue pair.
    pub fn id(&self) -> ObjectId {
        self.inner.id
    }

    /// The QP number, by which peers address it. After a drop, another queue pair may get the same
    /// number.
    pub fn number(&self) -> u32 {
        self.inner.number
    }

    /// The protection domain that all memory of its requests must belong to.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        self.inner.pd()
    }

    /// Queries the device for the queue pair's state.
    pub fn state(&self) -> Result<QueuePairState> {
        self.inner.state()
    }

    /// The most bytes of inline data that a request can have.
    pub fn max_inline(&self) -> usize {
        self.sends.max_inline as usize
    }

    /// How many more requests the send queue can take now. Polling the completion queue makes room.
    ///
    /// [Unsignaled](Request::unsignaled) requests yield no completion, unless the queue is full. So
    /// [wait](CompletionQueue::wait) for room only if there is none. To get more room, up to half
    /// the depth, [poll](CompletionQueue::poll) until it is there.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.sends.room() as usize
    }

    /// Posts a request to the send queue.
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_, T>) -> Result<(), PostError> {
        self.sends.post(&self.inner, request)
    }

    /// Posts requests with one call to the device, in their order.
    ///
    /// Posting stops at the first request that is refused. The error says how many requests were
    /// [posted](PostError::posted), and how many more were taken from the iterator and
    /// [refused](PostError::refused). It holds the buffers of the refused ones.
    #[inline]
    pub fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), PostError> {
        self.sends.post_all(&self.inner, requests)
    }

    /// Posts a receive for one message. Messages fill the receives in the order of their posts.
    #[inline(always)]
    pub fn post_receive(&mut self, into: impl Into<Sink>) -> Result<(), PostError> {
        match &mut self.receives {
            Some(queue) => queue.post(&self.inner, into.into()),
            None => receive::refuse(std::iter::once(into.into())),
        }
    }

    /// Posts receives with one call to the device. It stops at the first refusal, as
    /// [`post_all`](Self::post_all) does.
    #[inline]
    pub fn post_receives(
        &mut self,
        receives: impl IntoIterator<Item: Into<Sink>>,
    ) -> Result<(), PostError> {
        let receives = receives.into_iter().map(Into::into);
        match &mut self.receives {
            Some(queue) => queue.post_all(&self.inner, receives),
            None => receive::refuse(receives),
        }
    }

    /// Moves the queue pair to the error state. All work that is in flight, or is posted later,
    /// completes as [flushed](crate::Status::Flushed). If it was connected by address, the peer's
    /// queue pair is flushed too.
    pub fn disconnect(&mut self) -> Result<()> {
        if let Some(cm_connection) = &self.cm_connection {
            cm_connection.disconnect();
        }
        self.inner.fail()
    }
}

impl<T: Transport> Drop for QueuePair<T> {
    fn drop(&mut self) {
        let _ = self.disconnect();
        for member in self.inner.memberships() {
            member.keep_until_drained(&self.inner);
        }
    }
}

impl<T: Transport> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("id", &self.id())
            .field("number", &self.number())
            .finish_non_exhaustive()
    }
}
