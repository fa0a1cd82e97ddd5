//! Shared receive queues.

mod inner;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use self::inner::SrqInner;
use super::transport::{Rc, Transport, Uc, Ud};
use super::work::WrId;
use super::{Error, ObjectId, Pool, PostError, ProtectionDomain, Result, Sink};

/// A shared receive queue (SRQ), from which many queue pairs of the [transport](crate::transport)
/// `T` take their receives.
///
/// A receive completes in the completion queue of the queue pair that consumed it. A clone refers
/// to the same SRQ, and any thread may post to it.
pub struct SharedReceiveQueue<T: Transport = Rc>(Arc<SrqInner>, PhantomData<T>);

/// The options of a [`SharedReceiveQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SharedReceiveQueueBuilder<T: Transport = Rc> {
    pd: ProtectionDomain,
    depth: u32,
    segments: u32,
    refill: Option<(Pool, u32)>,
    transport: PhantomData<T>,
}

impl<T: Transport> SharedReceiveQueueBuilder<T> {
    fn new(pd: &ProtectionDomain) -> Self {
        Self {
            pd: pd.clone(),
            depth: 256,
            segments: 1,
            refill: None,
            transport: PhantomData,
        }
    }

    /// How many receives the SRQ can hold, 256 by default.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = depth;
        self
    }

    /// How many buffers a receive can have, 1 by default.
    pub fn segments(mut self, segments: u32) -> Self {
        self.segments = segments;
        self
    }

    /// Makes the SRQ refill itself from `pool`. Drop each received buffer when you are done with
    /// it.
    ///
    /// The SRQ is filled when it is built. Whenever fewer than `limit` receives are left, it is
    /// filled again, and its [limit event](crate::EventKind::LimitReached) is armed again. If the
    /// pool is empty, the SRQ takes each buffer as it returns. It also counts completions, so
    /// refilling works on adapters that never raise the event.
    pub fn refill(mut self, pool: &Pool, limit: u32) -> Self {
        self.refill = Some((pool.clone(), limit));
        self
    }

    /// Creates the SRQ.
    pub fn build(&self) -> Result<SharedReceiveQueue<T>> {
        let limits = self.pd.device().limits();
        let segments = limits
            .shared_queue_segments
            .saturating_sub(T::IS_DATAGRAM.into());
        Error::check_positive(
            "depth",
            self.depth,
            limits.shared_queue_depth.min(WrId::MAX_SRQ_SLOTS),
        )?;
        Error::check_positive("segments", self.segments, segments)?;
        if let Some((pool, limit)) = &self.refill {
            self.pd.check_owns("the pool", pool.pd())?;
            Error::check_positive("limit", *limit, self.depth)?;
        }
        let size = (self.depth, self.segments);
        let inner = SrqInner::new(&self.pd, size, T::IS_DATAGRAM, self.refill.clone())?;
        Ok(SharedReceiveQueue(inner, PhantomData))
    }
}

impl SharedReceiveQueue<Rc> {
    /// Returns a builder of an SRQ for RC queue pairs.
    pub fn rc(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Rc> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl SharedReceiveQueue<Uc> {
    /// Returns a builder of an SRQ for UC queue pairs. Many adapters refuse such queue pairs.
    pub fn uc(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Uc> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl SharedReceiveQueue<Ud> {
    /// Returns a builder of an SRQ for UD queue pairs.
    pub fn ud(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Ud> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl<T: Transport> SharedReceiveQueue<T> {
    /// The identifier that [events](crate::Event) use for this SRQ.
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    /// How many receives are posted, including those whose completions have not been polled.
    pub fn posted(&self) -> usize {
        self.0.posted()
    }

    /// Posts a receive for one message.
    pub fn post_receive(&self, into: impl Into<Sink>) -> Result<(), PostError> {
        self.post_receives([into])
    }

    /// Posts several receives. It stops at the first refusal, as
    /// [`QueuePair::post_all`](crate::QueuePair::post_all) does.
    pub fn post_receives(
        &self,
        receives: impl IntoIterator<Item: Into<Sink>>,
    ) -> Result<(), PostError> {
        for (posted, sink) in receives.into_iter().enumerate() {
            if let Err((error, memory)) = self.0.post(sink.into()) {
                let posted = posted + usize::from(memory.is_none());
                return Err(PostError::new(error, posted, memory));
            }
        }
        Ok(())
    }

    /// Requests one [`LimitReached`](crate::EventKind::LimitReached) event for when fewer than
    /// `limit` receives are left. An SRQ that [refills](SharedReceiveQueueBuilder::refill) does
    /// this itself.
    pub fn arm(&self, limit: u32) -> Result<()> {
        Error::check_positive("limit", limit, self.0.depth)?;
        self.0.arm(limit)
    }

    pub(super) fn inner(&self) -> &Arc<SrqInner> {
        &self.0
    }
}

impl<T: Transport> Clone for SharedReceiveQueue<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0), PhantomData)
    }
}

impl<T: Transport> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("id", &self.id())
            .finish_non_exhaustive()
    }
}
