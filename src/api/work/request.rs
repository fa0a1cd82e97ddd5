//! What can be posted to a send queue.

use std::fmt;
use std::marker::PhantomData;

use super::{Sink, Source};
use crate::api::transport::{Connected, Rc, Transport, Ud};
use crate::api::{Access, Destination, Operation, RemoteRegion, SharedSlice, Window};
use softverbs_model::SendFlags;

/// Work for the send queue of a [`QueuePair<T>`](crate::QueuePair).
///
/// It borrows inline data, a window or a destination only until it is posted. Numbers are in this
/// machine's byte order.
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a, T: Transport = Rc> {
    pub(in crate::api) action: Action<'a>,
    /// The data to send or write. For a read, it is the memory to fill.
    pub(in crate::api) data: Source<'a>,
    pub(in crate::api) id: u64,
    pub(in crate::api) flags: SendFlags,
    transport: PhantomData<T>,
}

pub enum Action<'a> {
    Send(Option<u32>),
    SendTo(&'a Destination, Option<u32>),
    SendInvalidating(u32),
    Write(RemoteRegion, Option<u32>),
    Read(RemoteRegion),
    FetchAdd(RemoteRegion, u64),
    CompareSwap(RemoteRegion, u64, u64),
    AtomicWrite(RemoteRegion, u64),
    Flush(RemoteRegion),
    Bind(&'a mut Window, Access),
    Invalidate(&'a Window),
}

impl Action<'_> {
    #[inline]
    pub fn operation(&self) -> Operation {
        match self {
            Self::Send(_) | Self::SendTo(..) | Self::SendInvalidating(_) => Operation::Send,
            Self::Write(..) => Operation::Write,
            Self::Read(_) => Operation::Read,
            Self::FetchAdd(..) => Operation::FetchAdd,
            Self::CompareSwap(..) => Operation::CompareSwap,
            Self::AtomicWrite(..) => Operation::AtomicWrite,
            Self::Flush(_) => Operation::Flush,
            Self::Bind(..) => Operation::Bind,
            Self::Invalidate(_) => Operation::Invalidate,
        }
    }
}

impl<'a, T: Transport> Request<'a, T> {
    #[inline]
    fn new(action: Action<'a>, data: impl Into<Source<'a>>) -> Self {
        Self {
            action,
            data: data.into(),
            id: 0,
            flags: SendFlags::SIGNALED,
            transport: PhantomData,
        }
    }

    /// Sets the id that [`Completion::id`](crate::Completion::id) will return.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// Asks the device not to generate a CQE if the request succeeds.
    ///
    /// A request that has a buffer or a result to return still yields a
    /// [`Completion`](crate::Completion), because the last request of its
    /// [batch](crate::QueuePair::post_all) is signaled on its behalf. Any other unsignaled request
    /// yields none, unless it fails or makes room in a full queue.
    ///
    /// Every request may be unsignaled. The queue pair signals one request after each half a queue
    /// of unsignaled ones, so polling the completion queue always [makes
    /// room](crate::QueuePair::send_room).
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.flags.remove(SendFlags::SIGNALED);
        self
    }

    /// Wakes a receiver that [waits only for solicited
    /// messages](crate::CompletionQueueBuilder::solicited_only).
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.flags.insert(SendFlags::SOLICITED);
        self
    }
}

impl<'a, T: Connected> Request<'a, T> {
    /// Sends `data` to the peer's next receive.
    #[inline]
    pub fn send(data: impl Into<Source<'a>>) -> Self {
        Self::new(Action::Send(None), data)
    }

    /// A send that also delivers `immediate` in the peer's completion.
    #[inline]
    pub fn send_with_immediate(data: impl Into<Source<'a>>, immediate: u32) -> Self {
        Self::new(Action::Send(Some(immediate)), data)
    }

    /// Writes `data` to the start of `to`. The peer's program is not told.
    #[inline]
    pub fn write(data: impl Into<Source<'a>>, to: RemoteRegion) -> Self {
        Self::new(Action::Write(to, None), data)
    }

    /// A write that also consumes one of the peer's receives, to deliver `immediate`.
    #[inline]
    pub fn write_with_immediate(
        data: impl Into<Source<'a>>,
        to: RemoteRegion,
        immediate: u32,
    ) -> Self {
        Self::new(Action::Write(to, Some(immediate)), data)
    }

    /// Lets this queue pair's peer use `slice` through `window`, as `access` says. The region needs
    /// [`Access::WINDOWS`]. Once this is posted, [`Window::remote`] has the new key.
    pub fn bind(window: &'a mut Window, slice: SharedSlice, access: Access) -> Self {
        Self::new(Action::Bind(window, access), slice)
    }

    /// Revokes the access that `window` grants.
    pub fn invalidate(window: &'a Window) -> Self {
        Self::new(Action::Invalidate(window), &[])
    }
}

impl Request<'_, Rc> {
    pub(in crate::api) fn signaled(mut self) -> Self {
        self.flags.insert(SendFlags::SIGNALED);
        self
    }

    /// The number of bytes that the request sends, writes or reads.
    pub(in crate::api) fn byte_len(&self) -> usize {
        match (&self.action, &self.data.memory) {
            (Action::Read(from), _) => from.len() as usize,
            (Action::Bind(..), _) => 0,
            (_, memory) => memory.len() + self.data.inline.len(),
        }
    }
}

impl<'a> Request<'a, Rc> {
    /// A send that also invalidates the peer's window.
    pub fn send_with_invalidate(data: impl Into<Source<'a>>, window: RemoteRegion) -> Self {
        Self::new(Action::SendInvalidating(window.key()), data)
    }

    /// Reads all of `from`.
    #[inline]
    pub fn read(into: impl Into<Sink>, from: RemoteRegion) -> Self {
        let Sink { memory, id } = into.into();
        Self::new(
            Action::Read(from),
            Source {
                memory,
                inline: &[],
            },
        )
        .id(id)
    }

    /// Adds to the word at the start of `at`, whose address must be a multiple of 8. The completion
    /// has its [previous value](crate::Completion::previous_value).
    #[inline]
    pub fn fetch_add(at: RemoteRegion, addend: u64) -> Self {
        Self::new(Action::FetchAdd(at, addend), &[])
    }

    /// Replaces the word at the start of `at` with `new`, if it is `expected`. Otherwise as
    /// [`Request::fetch_add`].
    #[inline]
    pub fn compare_swap(at: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(Action::CompareSwap(at, expected, new), &[])
    }

    /// Writes the word at the start of `to` atomically, so that nobody sees it half written. The
    /// queue pair needs [`placement_operations`](crate::QueuePairBuilder::placement_operations).
    pub fn atomic_write(to: RemoteRegion, value: u64) -> Self {
        Self::new(Action::AtomicWrite(to, value), &[])
    }

    /// Completes once the earlier writes to `range` are visible to all at the peer. The region
    /// needs [`Access::FLUSH`], and the queue pair
    /// [`placement_operations`](crate::QueuePairBuilder::placement_operations).
    pub fn flush(range: RemoteRegion) -> Self {
        Self::new(Action::Flush(range), &[])
    }

    /// Makes the request wait until the reads and atomics before it have completed.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.flags.insert(SendFlags::FENCE);
        self
    }
}

impl<'a> Request<'a, Ud> {
    /// Sends `data` as one datagram.
    #[inline]
    pub fn send_to(data: impl Into<Source<'a>>, to: &'a Destination) -> Self {
        Self::new(Action::SendTo(to, None), data)
    }

    /// A datagram that also delivers `immediate` in the peer's completion.
    #[inline]
    pub fn send_to_with_immediate(
        data: impl Into<Source<'a>>,
        to: &'a Destination,
        immediate: u32,
    ) -> Self {
        Self::new(Action::SendTo(to, Some(immediate)), data)
    }
}

impl<T: Transport> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("operation", &self.action.operation())
            .field("id", &self.id)
            .field("data", &self.data)
            .finish_non_exhaustive()
    }
}
