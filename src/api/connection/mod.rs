//! A connection that copies, and so needs no buffers or completions of the program's. It is made of
//! the rest of the API.

#![forbid(unsafe_code)]

mod options;
mod queues;

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

pub use self::options::ConnectionOptions;
use self::queues::Queues;
use super::watch::Deadline;
use super::{ProtectionDomain, RemoteRegion, Result};

/// How long dropping a connection waits for the peer to take what was sent.
const LINGER: Duration = Duration::from_secs(1);

/// A reliable connection that is used like a `TcpStream`, but carries whole messages.
///
/// It copies to and from buffers of its own. The peer may be a `Connection`, a
/// [`QueuePair`](crate::QueuePair), or any `librdmacm` program: a message is one send, and there
/// is no other protocol. A sender waits while the peer has no receive for it.
///
/// Dropping it waits up to a second for the peer to take what was sent, and then disconnects. To
/// learn the outcome, or not to block a task, [flush](Self::flush) first.
pub struct Connection {
    queues: Queues,
    peer: SocketAddr,
    timeout: Option<Duration>,
    /// The peer has confirmed the connection, and so is ready for requests.
    is_confirmed: bool,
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
        self.queues.max_message
    }

    /// Limits how long each blocking call waits. After [`Error::TimedOut`](crate::Error::TimedOut)
    /// the connection is as after a cancelled call, and can be used on.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    /// Sends one message. It returns once that is on its way, and waits only for room.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.request(|queues| queues.send(message))
    }

    /// Waits for the next message, and copies it to the start of `room`. There is none once the
    /// peer has disconnected. A message that does not fit is an error, and stays the next.
    pub fn receive<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let len = self.block(Deadline::after(self.timeout), |queues| queues.receive(room))?;
        Ok(len.map(|len| &room[..len]))
    }

    /// Fills `into` from the start of the peer's memory `from`, without the peer's program.
    pub fn read(&mut self, from: RemoteRegion, into: &mut [u8]) -> Result<()> {
        let mut read = self.queues.begin_read(from, into.len())?;
        self.request(|queues| queues.read(&mut read, into))
    }

    /// Writes `bytes` to the start of the peer's memory `to`, without the peer's program. They are
    /// there before any later message is received, and once [`flush`](Self::flush) has returned.
    pub fn write(&mut self, to: RemoteRegion, bytes: &[u8]) -> Result<()> {
        let mut written = 0;
        self.request(|queues| queues.write(to, bytes, &mut written))
    }

    /// Waits until the peer's device has taken all that was sent and written.
    pub fn flush(&mut self) -> Result<()> {
        self.block(Deadline::after(self.timeout), Queues::flush)
    }

    fn request<R>(&mut self, step: impl FnMut(&mut Queues) -> Result<Option<R>>) -> Result<R> {
        let deadline = Deadline::after(self.timeout);
        if !self.is_confirmed {
            self.queues.qp.cm_connection()?.established(deadline)?;
            self.is_confirmed = true;
        }
        self.block(deadline, step)
    }

    /// Repeats `step`, with a completion between, until it has a result.
    fn block<R>(
        &mut self,
        deadline: Deadline,
        mut step: impl FnMut(&mut Queues) -> Result<Option<R>>,
    ) -> Result<R> {
        loop {
            self.queues.catch_up()?;
            if let Some(result) = step(&mut self.queues)? {
                return Ok(result);
            }
            let completion = self.queues.cq.wait_until(deadline)?;
            self.queues.absorb(completion);
        }
    }
}

#[cfg(feature = "tokio")]
impl Connection {
    /// As [`connect`](Self::connect). Cancelling it ends the attempt.
    pub async fn connect_async(pd: &ProtectionDomain, address: SocketAddr) -> Result<Self> {
        ConnectionOptions::new().connect_async(pd, address).await
    }

    /// As [`send`](Self::send). If it is cancelled, nothing has been sent.
    pub async fn send_async(&mut self, message: &[u8]) -> Result<()> {
        self.request_async(|queues| queues.send(message)).await
    }

    /// As [`receive`](Self::receive). If it is cancelled, no message is lost.
    pub async fn receive_async<'a>(&mut self, room: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let len = self.drive(|queues| queues.receive(room)).await?;
        Ok(len.map(|len| &room[..len]))
    }

    /// As [`read`](Self::read). If it is cancelled, a part of `into` may have been filled, and no
    /// more will be.
    pub async fn read_async(&mut self, from: RemoteRegion, into: &mut [u8]) -> Result<()> {
        let mut read = self.queues.begin_read(from, into.len())?;
        self.request_async(|queues| queues.read(&mut read, into))
            .await
    }

    /// As [`write`](Self::write). If it is cancelled, some multiple of
    /// [`max_message`](Self::max_message) bytes is written, which for a shorter write is none.
    pub async fn write_async(&mut self, to: RemoteRegion, bytes: &[u8]) -> Result<()> {
        let mut written = 0;
        self.request_async(|queues| queues.write(to, bytes, &mut written))
            .await
    }

    /// As [`flush`](Self::flush). It can be cancelled.
    pub async fn flush_async(&mut self) -> Result<()> {
        self.drive(Queues::flush).await
    }

    async fn request_async<R>(
        &mut self,
        step: impl FnMut(&mut Queues) -> Result<Option<R>>,
    ) -> Result<R> {
        if !self.is_confirmed {
            self.queues.qp.wait_connected_async().await?;
            self.is_confirmed = true;
        }
        self.drive(step).await
    }

    /// As `block`.
    async fn drive<R>(
        &mut self,
        mut step: impl FnMut(&mut Queues) -> Result<Option<R>>,
    ) -> Result<R> {
        tokio::task::coop::consume_budget().await;
        loop {
            self.queues.catch_up()?;
            if let Some(result) = step(&mut self.queues)? {
                return Ok(result);
            }
            let completion = self.queues.cq.wait_async().await?;
            self.queues.absorb(completion);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.block(Deadline::after(LINGER), Queues::flush);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer).finish()
    }
}
