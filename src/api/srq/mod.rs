//! Shared receive queues.

mod inner;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use self::inner::SrqInner;
use super::transport::{Rc, Transport, Uc, Ud};
use super::work::WrId;
use super::{Error, ObjectId, Pool, PostError, ProtectionDomain, Result, Sink};

/// Receives that many queue pairs of the [transport](crate::transport) `T` draw on.
///
/// Each completes in the completion queue of the queue pair that used it. A clone is the same
/// queue, and any thread may post to it.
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

    /// How many receives it can hold, 256 by default.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = depth;
        self
    }

    /// How many buffers a receive can have, 1 by default.
    pub fn segments(mut self, segments: u32) -> Self {
        self.segments = segments;
        self
    }

    /// Lets it keep itself filled from `pool`. Drop a buffer when you are done with it.
    ///
    /// It fills itself when it is built. Whenever fewer than `limit` receives are left, it does so
    /// again, and arms its [limit event](crate::EventKind::LimitReached) anew. If the pool is
    /// empty, it takes each buffer as it comes back. It also counts completions, so it works on
    /// adapters whose event never comes.
    pub fn refill(mut self, pool: &Pool, limit: u32) -> Self {
        self.refill = Some((pool.clone(), limit));
        self
    }

    /// Makes one.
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
    /// Begins one for reliable, connected queue pairs.
    pub fn rc(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Rc> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl SharedReceiveQueue<Uc> {
    /// Begins one for unreliable, connected queue pairs. Many adapters refuse such queue pairs.
    pub fn uc(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Uc> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl SharedReceiveQueue<Ud> {
    /// Begins one for datagrams.
    pub fn ud(pd: &ProtectionDomain) -> SharedReceiveQueueBuilder<Ud> {
        SharedReceiveQueueBuilder::new(pd)
    }
}

impl<T: Transport> SharedReceiveQueue<T> {
    /// What an [`Event`](crate::Event) names it by.
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    /// How many receives it holds, with those whose completions have not been taken.
    pub fn posted(&self) -> usize {
        self.0.posted()
    }

    /// Posts a receive: the place for one message.
    pub fn post_receive(&self, into: impl Into<Sink>) -> Result<(), PostError> {
        self.post_receives([into])
    }

    /// Posts receives. It stops as [`QueuePair::post_all`](crate::QueuePair::post_all) does.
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

    /// Asks for one [`LimitReached`](crate::EventKind::LimitReached) event, when fewer than
    /// `limit` receives are left. One that [refills](SharedReceiveQueueBuilder::refill) does this
    /// itself.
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
