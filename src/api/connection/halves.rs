//! The two directions of a connection.

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "tokio")]
use crate::api::QueuePairHandle;
#[cfg(feature = "tokio")]
use crate::api::driver::Marker;
use crate::api::driver::{Driver, Interest, Queues};
use crate::api::{Completion, Error, Result};

/// Without the `tokio` feature there is no public handle, and the halves hold this instead.
#[cfg(not(feature = "tokio"))]
struct QueuePairHandle(Arc<Driver>);

/// The sending half of a [split](crate::Connection::split) connection.
///
/// Dropping it ends this direction, and a peer that is a `Connection` then receives `None`. The
/// connection closes when both halves are gone.
pub struct SendHalf {
    handle: QueuePairHandle,
    pub(super) max_message: usize,
}

/// The receiving half of a [split](crate::Connection::split) connection.
///
/// After it is dropped, further messages from the peer are discarded.
pub struct ReceiveHalf {
    handle: QueuePairHandle,
    max_message: usize,
}

pub(super) fn new(driver: Arc<Driver>, max_message: usize) -> (SendHalf, ReceiveHalf) {
    let sender = SendHalf {
        handle: QueuePairHandle(Arc::clone(&driver)),
        max_message,
    };
    let handle = QueuePairHandle(driver);
    (
        sender,
        ReceiveHalf {
            handle,
            max_message,
        },
    )
}

impl SendHalf {
    /// See [`Connection::send`](crate::Connection::send).
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let driver = self.driver();
        driver.block(Interest::Progress, driver.deadline(), |queues| {
            queues.send(message)
        })?
    }

    /// See [`Connection::flush`](crate::Connection::flush).
    pub fn flush(&mut self) -> Result<()> {
        let driver = self.driver();
        driver.block(Interest::Progress, driver.deadline(), Queues::flush)?
    }

    /// [Aborts](crate::Connection::abort) the connection, in both directions.
    pub fn abort(self) {
        self.driver().with(|queues| queues.fail(Error::Aborted));
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.handle.0
    }
}

#[cfg(feature = "tokio")]
impl SendHalf {
    /// See [`Connection::handle`](crate::Connection::handle).
    pub fn handle(&self) -> &QueuePairHandle {
        &self.handle
    }

    /// See [`Connection::send_async`](crate::Connection::send_async).
    pub async fn send_async(&mut self, message: &[u8]) -> Result<()> {
        let (driver, send) = (self.driver(), |queues: &mut Queues| queues.send(message));
        (driver.wait(Interest::Progress, driver.deadline(), message.len(), send)).await?
    }

    /// See [`Connection::flush_async`](crate::Connection::flush_async).
    pub async fn flush_async(&mut self) -> Result<()> {
        let driver = self.driver();
        (driver.wait(Interest::Progress, driver.deadline(), 0, Queues::flush)).await?
    }

    /// Ends this direction, and waits until the peer's device has every message.
    pub async fn close(self) -> Result<()> {
        self.close_as(Marker::Finish).await
    }

    pub(super) async fn close_as(&self, how: Marker) -> Result<()> {
        let (driver, result) = (self.driver(), |queues: &mut Queues| {
            queues.closing_result(how)
        });
        driver.with(|queues| queues.start_closing(how));
        (driver.wait(Interest::Progress, driver.deadline(), 0, result)).await?
    }
}

impl ReceiveHalf {
    /// The most bytes that a message can have.
    pub fn max_message(&self) -> usize {
        self.max_message
    }

    /// See [`Connection::receive`](crate::Connection::receive).
    pub fn receive<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let (driver, len) = (&self.handle.0, room.len());
        let take = |queues: &mut Queues| queues.take_message(len);
        let message = driver.block(Interest::Message, driver.deadline(), take)??;
        Ok(message.map(|message| copy(&message, room)))
    }

    /// See [`Connection::receive_async`](crate::Connection::receive_async).
    #[cfg(feature = "tokio")]
    pub async fn receive_async<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let (driver, len) = (&self.handle.0, room.len());
        let (bytes, take) = (len.min(self.max_message), |queues: &mut Queues| {
            queues.take_message(len)
        });
        let message = driver.wait(Interest::Message, driver.deadline(), bytes, take);
        Ok(message.await??.map(|message| copy(&message, room)))
    }

    /// See [`Connection::handle`](crate::Connection::handle).
    #[cfg(feature = "tokio")]
    pub fn handle(&self) -> &QueuePairHandle {
        &self.handle
    }
}

fn copy<'a>(message: &Completion, room: &'a mut [u8]) -> &'a [u8] {
    let room = &mut room[..message.bytes().len()];
    room.copy_from_slice(message.bytes());
    room
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.handle.0.with(Queues::drop_sender);
    }
}

impl Drop for ReceiveHalf {
    fn drop(&mut self) {
        self.handle.0.with(Queues::drop_receiver);
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendHalf").finish_non_exhaustive()
    }
}

impl fmt::Debug for ReceiveHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveHalf").finish_non_exhaustive()
    }
}
