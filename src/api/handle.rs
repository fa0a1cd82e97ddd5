//! A queue pair on which each request is a future.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::driver::{Driver, Interest, Queues};
use super::watch::Deadline;
use super::work::LocalMemory;
use super::{
    Completion, CompletionQueue, Error, PostError, QueuePair, RemoteRegion, Request, Result, Sink,
};

/// An RC queue pair on which any number of tasks each await their own requests, with no copy.
///
/// Get one from [`Connection::handle`](crate::Connection::handle), or [wrap](Self::new) a queue pair
/// of your own. A clone refers to the same queue pair, and works on any runtime.
///
/// A request takes its memory by value, and returns it when it has completed. If the send queue is
/// full, the request waits, and the oldest waiters get the room. Futures that run at the same time
/// are posted in any order, so await a write before the send that announces it. A failure is a
/// [`PostError`], which holds the buffers, and which `?` converts to an [`Error`].
///
/// # Cancellation
/// Every future is safe to drop. A request that was still waiting for room is not posted. One that
/// was posted goes on, and its memory is dropped when it completes, so a pool's buffer returns to
/// the pool then. The same happens after a [timeout](crate::ConnectionOptions::timeout).
///
/// Forgetting a future is sound too. It leaks the memory, and the future's turn if it was waiting.
#[derive(Clone)]
pub struct QueuePairHandle(pub(super) Arc<Driver>);

impl QueuePairHandle {
    /// Takes over `qp`, which is connected or connecting, and `cq`, in which its requests complete.
    ///
    /// The send queue must be empty, and no other queue pair may use `cq`, now or later. Receives
    /// that have been posted stay posted. Dropping the last clone drops the queue pair.
    pub fn new(qp: QueuePair, cq: CompletionQueue) -> Result<Self> {
        if !cq.inner().serves_only(qp.inner()) {
            let reason = "must serve this queue pair's send queue, and no other queue pair or SRQ";
            return Err(Error::invalid("the completion queue", reason));
        }
        if qp.send_room() < qp.inner().options.send_depth as usize {
            return Err(Error::invalid("the queue pair", "has requests in flight"));
        }
        if qp.unconnected().is_ok() {
            return Err(Error::NotConnected);
        }
        Driver::new(qp, cq, None).map(Self)
    }

    /// Sends `data` as one message.
    pub async fn send<M: LocalMemory>(&self, data: M) -> Result<M, PostError> {
        self.submit(Request::send(data))
            .await
            .map(M::from_completion)
    }

    /// Writes `data` to the start of `to`. When it returns, the bytes are in the peer's memory.
    pub async fn write<M: LocalMemory>(&self, data: M, to: RemoteRegion) -> Result<M, PostError> {
        self.submit(Request::write(data, to))
            .await
            .map(M::from_completion)
    }

    /// Reads all of `from` into the start of `into`.
    pub async fn read<M>(&self, into: M, from: RemoteRegion) -> Result<M, PostError>
    where
        M: LocalMemory + Into<Sink>,
    {
        self.submit(Request::read(into, from))
            .await
            .map(M::from_completion)
    }

    /// Performs a [fetch-and-add](Request::fetch_add), and returns the word's previous value.
    pub async fn fetch_add(&self, at: RemoteRegion, addend: u64) -> Result<u64> {
        self.atomic(Request::fetch_add(at, addend)).await
    }

    /// Performs a [compare-and-swap](Request::compare_swap), and returns the word's previous value.
    pub async fn compare_swap(&self, at: RemoteRegion, expected: u64, new: u64) -> Result<u64> {
        self.atomic(Request::compare_swap(at, expected, new)).await
    }

    async fn atomic(&self, request: Request<'static>) -> Result<u64> {
        let previous = self.submit(request).await?.previous_value();
        Ok(previous.expect("a successful atomic has a result"))
    }

    /// Posts any request, such as one with inline or immediate data, and returns its successful
    /// completion. The request is always signaled.
    pub async fn submit(&self, request: Request<'_>) -> Result<Completion, PostError> {
        let (deadline, bytes, mut request) = (self.0.deadline(), request.byte_len(), Some(request));
        let post = |queues: &mut Queues| Some(queues.post_request(request.take()?));
        let slot = match self.0.wait(Interest::Room, deadline, bytes, post).await {
            Ok(posted) => posted?,
            Err(error) => {
                let memory = request.map(|request| request.data.memory);
                return Err(PostError::new(error, 0, memory));
            }
        };
        let take = |queues: &mut Queues| queues.take_completion(slot);
        let result = self
            .0
            .wait(Interest::Completion(slot), deadline, 0, take)
            .await;
        result.unwrap_or_else(|error| Err(PostError::after_post(error, None)))
    }

    /// Posts a receive for one message. A [`Connection`](crate::Connection) posts its own receives,
    /// and its handle refuses this.
    pub fn post_receive(&self, into: impl Into<Sink>) -> Result<(), PostError> {
        let sink = into.into();
        self.0.with(|queues| queues.post_receive(sink))
    }

    /// Waits for the next message. Returns `None` after the peer's last message. If it is cancelled,
    /// no message is lost.
    ///
    /// On the handle of a [`Connection`](crate::Connection), the message is in one of the
    /// connection's receive buffers, which is posted again when you drop it. Once the connection or
    /// its receiving half has been dropped or closed, messages are discarded, and this fails.
    pub async fn receive(&self) -> Result<Option<Completion>> {
        let take = |queues: &mut Queues| queues.take_message(usize::MAX);
        self.0.with(|queues| queues.check_receives_here())?;
        (self.0.wait(Interest::Message, self.0.deadline(), 0, take)).await?
    }

    /// Waits until the connection has ended, and returns the reason. It needs no posted receive,
    /// has no timeout, and is safe to cancel.
    ///
    /// | reason | meaning |
    /// |---|---|
    /// | [`Error::Disconnected`] | One end closed the connection. |
    /// | [`Error::Aborted`] | One end aborted it, or the peer's process ended. |
    /// | [`Error::Failed`] | A request or a receive failed. |
    /// | [`Error::QueuePairFailed`] | The peer made a request that it may not. |
    /// | [`Error::DeviceFailed`] | The local device failed. |
    ///
    /// Only two `Connection`s can tell an abort from a close. A queue pair that was connected by
    /// hand, or whose peer's host is down, learns that the peer has gone when a request fails.
    pub async fn closed(&self) -> Error {
        let ended = self
            .0
            .wait(Interest::End, Deadline::after(None), 0, Queues::end);
        ended.await.unwrap_or_else(|error| error)
    }

    /// Ends the connection at once. Requests in flight, on any clone, fail with [`Error::Aborted`].
    pub fn abort(&self) {
        self.0.with(|queues| queues.fail(Error::Aborted));
    }
}

impl fmt::Debug for QueuePairHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairHandle").finish_non_exhaustive()
    }
}
