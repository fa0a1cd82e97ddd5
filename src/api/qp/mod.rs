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
/// Receives can be posted as soon as it is built, and should be before it is connected. An
/// [`Rc`] one is connected by address, with [`connect_to`](Self::connect_to) and a
/// [`Listener`](crate::Listener). An [`Rc`] or [`Uc`] one is connected by hand, with
/// [`endpoint`](Self::endpoint) and [`connect`](Self::connect). A [`Ud`] one needs neither.
///
/// Dropping it ends its connection, and does not wait. Its completions can still be taken, and what
/// it had in flight follows them as [flushed](crate::Status::Flushed), with its buffers. Until then
/// it counts against the device's limit.
pub struct QueuePair<T: Transport = Rc> {
    /// Its id at the connection manager.
    cm_connection: Option<Arc<CmConnection>>,
    inner: Arc<QpInner>,
    sends: SendQueue,
    /// It has none if it receives from an SRQ.
    receives: Option<ReceiveQueue>,
    transport: PhantomData<T>,
}

impl QueuePair<Rc> {
    /// Begins a reliable, connected one, whose work completes in `cq`.
    pub fn rc(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Rc> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl QueuePair<Uc> {
    /// Begins an unreliable, connected one, whose work completes in `cq`.
    pub fn uc(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Uc> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl QueuePair<Ud> {
    /// Begins one for datagrams, whose work completes in `cq`.
    pub fn ud(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Ud> {
        QueuePairBuilder::new(pd, cq)
    }
}

impl<T: Transport> QueuePair<T> {
    /// What completions and events name it by.
    pub fn id(&self) -> ObjectId {
        self.inner.id
    }

    /// The number by which peers name it. Once it has been dropped, another may get that.
    pub fn number(&self) -> u32 {
        self.inner.number
    }

    /// The domain that its memory must be of.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        self.inner.pd()
    }

    /// Asks the device what state it is in.
    pub fn state(&self) -> Result<QueuePairState> {
        self.inner.state()
    }

    /// The most bytes of inline data that a request can have.
    pub fn max_inline(&self) -> usize {
        self.sends.max_inline as usize
    }

    /// How many more requests its send queue can take now. Polling its completion queue makes room.
    ///
    /// [Unsignaled](Request::unsignaled) requests end without a completion, unless the queue is
    /// full. So [wait](CompletionQueue::wait) for room only if there is none. For more, up to half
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
    /// It stops at the first that is refused. Of those that it has drawn from the iterator by then,
    /// the first are [posted](PostError::posted) and the others [refused](PostError::refused). The
    /// error has the buffers of those.
    #[inline]
    pub fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), PostError> {
        self.sends.post_all(&self.inner, requests)
    }

    /// Posts a receive: the place for one message. Messages fill the receives in their order.
    #[inline(always)]
    pub fn post_receive(&mut self, into: impl Into<Sink>) -> Result<(), PostError> {
        match &mut self.receives {
            Some(queue) => queue.post(&self.inner, into.into()),
            None => receive::refuse(std::iter::once(into.into())),
        }
    }

    /// Posts receives with one call to the device. It stops as [`post_all`](Self::post_all) does.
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

    /// Ends its use. All that it has in flight, or is given later, completes as
    /// [flushed](crate::Status::Flushed). If it was connected by address, the same happens to the
    /// peer's.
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
