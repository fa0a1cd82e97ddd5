//! A connection that is used like a socket. It is a thin layer over the driver (`driver/`).

#![forbid(unsafe_code)]

mod halves;
mod options;
#[cfg(feature = "tokio")]
mod stream;

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

pub use self::halves::{ReceiveHalf, SendHalf};
pub use self::options::ConnectionOptions;
#[cfg(feature = "tokio")]
pub use self::stream::ConnectionStream;
use super::driver::{Driver, Interest};
use super::{Error, ProtectionDomain, RemoteRegion, Result};

/// A reliable connection that is used like a `TcpStream`, but carries whole messages.
///
/// Its own methods copy through internal buffers. With the `tokio` feature, `handle` takes
/// registered memory and does not copy, and `into_stream` makes a byte stream.
///
/// The peer may be a `Connection`, a [`QueuePair`](crate::QueuePair), or any `librdmacm` program: a
/// message is one send. A sender waits while the peer has no receive for it.
///
/// # The end of a connection
/// Dropping a connection never blocks. The device's thread delivers what was sent, for up to a
/// minute, and then disconnects. A process that exits waits up to a second for that. To learn the
/// outcome, call [`flush`](Self::flush) first, or await `close`.
///
/// A peer that is a `Connection` gets either every message and then `Ok(None)`, or an error: after
/// an [`abort`](Self::abort) or the death of this process, that is [`Error::Aborted`]. Other peers
/// send no end-of-stream marker, so each of their disconnections counts as a clean end.
pub struct Connection {
    // The receiver is dropped first, so that the sender's drop closes both directions at once.
    receiver: ReceiveHalf,
    sender: SendHalf,
    peer: SocketAddr,
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener), with the default [`ConnectionOptions`].
    pub fn connect(pd: &ProtectionDomain, address: impl ToSocketAddrs) -> Result<Self> {
        ConnectionOptions::new().connect(pd, address)
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The most bytes that a message can have.
    pub fn max_message(&self) -> usize {
        self.sender.max_message
    }

    /// Limits how long each call takes, whether it is blocking or async. After [`Error::TimedOut`]
    /// the connection is as after a cancelled call, and can still be used.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.driver().set_timeout(timeout.into());
    }

    /// Sends one message. It returns once the message is posted, and waits only for a free buffer.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.sender.send(message)
    }

    /// Waits for the next message, and copies it to the start of `room`. Returns `None` after the
    /// peer's last message. A message that does not fit is an error, and remains the next one.
    pub fn receive<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        self.receiver.receive(room)
    }

    /// Fills `into` from the start of the peer's memory `from`, with RDMA reads.
    pub fn read(&mut self, from: RemoteRegion, into: &mut [u8]) -> Result<()> {
        let (driver, deadline) = (self.driver(), self.driver().deadline());
        let mut read = driver.with(|queues| queues.start_read(from, into.len()))?;
        while read.copied < into.len() {
            driver.block(Interest::Progress, deadline, |queues| {
                queues.continue_read(&mut read, into)
            })??;
        }
        Ok(())
    }

    /// Writes `bytes` to the start of the peer's memory `to`, with RDMA writes. They are there before
    /// any later message is received, and once [`flush`](Self::flush) has returned.
    pub fn write(&mut self, to: RemoteRegion, bytes: &[u8]) -> Result<()> {
        let (driver, deadline) = (self.driver(), self.driver().deadline());
        for (to, piece) in self.pieces(to, bytes)? {
            driver.block(Interest::Progress, deadline, |queues| {
                queues.write(to, piece)
            })??;
        }
        Ok(())
    }

    /// Waits until the peer's device has acknowledged all that was sent and written.
    pub fn flush(&mut self) -> Result<()> {
        self.sender.flush()
    }

    /// Splits the connection, so that one thread or task can send while another receives.
    pub fn split(self) -> (SendHalf, ReceiveHalf) {
        (self.sender, self.receiver)
    }

    /// Ends the connection at once. Messages in flight may be lost, and the peer gets
    /// [`Error::Aborted`] after those that have arrived.
    pub fn abort(self) {
        self.sender.abort();
    }

    fn driver(&self) -> &Driver {
        self.sender.driver()
    }

    /// Cuts a write into pieces that fit the internal buffers, each with its destination.
    fn pieces<'a>(
        &self,
        to: RemoteRegion,
        bytes: &'a [u8],
    ) -> Result<impl Iterator<Item = (RemoteRegion, &'a [u8])> + use<'a>> {
        Error::check("the length of the write", bytes.len(), to.len())?;
        let offsets = (0..).step_by(self.max_message());
        let targets = offsets.map_while(move |offset| to.slice(offset..).ok());
        Ok(targets.zip(bytes.chunks(self.max_message())))
    }
}

#[cfg(feature = "tokio")]
impl Connection {
    /// The async form of [`connect`](Self::connect). Cancelling it ends the attempt.
    pub async fn connect_async(pd: &ProtectionDomain, address: SocketAddr) -> Result<Self> {
        ConnectionOptions::new().connect_async(pd, address).await
    }

    /// The connection's queue pair, for requests on registered memory from any number of tasks.
    ///
    /// A clone of the handle does not keep the connection open. Once the connection is closed or
    /// dropped, requests that were posted complete, and new ones fail.
    pub fn handle(&self) -> &super::QueuePairHandle {
        self.sender.handle()
    }

    /// The async form of [`send`](Self::send). If it is cancelled, nothing has been sent.
    pub async fn send_async(&mut self, message: &[u8]) -> Result<()> {
        self.sender.send_async(message).await
    }

    /// The async form of [`receive`](Self::receive). If it is cancelled, no message is lost.
    pub async fn receive_async<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        self.receiver.receive_async(room).await
    }

    /// The async form of [`read`](Self::read). If it is cancelled, a part of `into` may have been
    /// filled, and no more will be.
    pub async fn read_async(&mut self, from: RemoteRegion, into: &mut [u8]) -> Result<()> {
        let (driver, deadline) = (self.driver(), self.driver().deadline());
        let mut read = driver.with(|queues| queues.start_read(from, into.len()))?;
        let bytes = into.len().min(self.max_message());
        while read.copied < into.len() {
            let step = driver.wait(Interest::Progress, deadline, bytes, |queues| {
                queues.continue_read(&mut read, into)
            });
            step.await??;
        }
        Ok(())
    }

    /// The async form of [`write`](Self::write). If it is cancelled, some multiple of
    /// [`max_message`](Self::max_message) bytes is written, which for a shorter write is none.
    pub async fn write_async(&mut self, to: RemoteRegion, bytes: &[u8]) -> Result<()> {
        let (driver, deadline) = (self.driver(), self.driver().deadline());
        for (to, piece) in self.pieces(to, bytes)? {
            let step = driver.wait(Interest::Progress, deadline, piece.len(), |queues| {
                queues.write(to, piece)
            });
            step.await??;
        }
        Ok(())
    }

    /// The async form of [`flush`](Self::flush). It is safe to cancel.
    pub async fn flush_async(&mut self) -> Result<()> {
        self.sender.flush_async().await
    }

    /// Delivers all that was sent, and disconnects. Success means that the peer's device has every
    /// message. Messages that have not been received here are discarded.
    ///
    /// Cancelling it is the same as dropping the connection.
    pub async fn close(self) -> Result<()> {
        self.sender.close_as(super::driver::Marker::Close).await
    }

    /// Turns the connection into a byte stream that implements `AsyncRead` and `AsyncWrite`.
    pub fn into_stream(self) -> ConnectionStream {
        ConnectionStream::new(self)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer).finish()
    }
}
