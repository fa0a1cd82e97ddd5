//! Making a connection.

use std::net::ToSocketAddrs;
use std::time::Duration;

use super::{Connection, Queues};
use crate::api::{ConnectRequest, Error, ProtectionDomain, Result};

/// The options of a [`Connection`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionOptions {
    max_message: usize,
    depth: u32,
    timeout: Option<Duration>,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ConnectionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            max_message: 8192,
            depth: 16,
            timeout: None,
        }
    }

    /// The most bytes in a message, 8192 by default. Give both ends the same: a message that is too
    /// long for the receiver ends the connection.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// How many messages can be on their way in each direction, 16 by default.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = depth;
        self
    }

    /// How long [`connect`](Self::connect) waits, and then [each blocking
    /// call](Connection::set_timeout). By default only the connection manager gives up.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// Connects to a [`Listener`](crate::Listener). The peer can then reach the
    /// [shared regions](crate::SharedRegion) of `pd` whose keys it has.
    pub fn connect(
        &self,
        pd: &ProtectionDomain,
        address: impl ToSocketAddrs,
    ) -> Result<Connection> {
        let mut queues = self.queues(pd)?;
        queues.qp.connect_to(address, &[], self.timeout)?;
        self.finish(queues)
    }

    /// As [`connect`](Self::connect), but with no time-out. Cancelling it ends the attempt.
    #[cfg(feature = "tokio")]
    pub async fn connect_async(
        &self,
        pd: &ProtectionDomain,
        address: std::net::SocketAddr,
    ) -> Result<Connection> {
        let mut queues = self.queues(pd)?;
        queues.qp.connect_to_async(address, &[]).await?;
        self.finish(queues)
    }

    /// Accepts a peer. It does not wait.
    pub fn accept(&self, pd: &ProtectionDomain, request: ConnectRequest) -> Result<Connection> {
        let mut queues = self.queues(pd)?;
        request.accept(&mut queues.qp, &[])?;
        self.finish(queues)
    }

    fn queues(&self, pd: &ProtectionDomain) -> Result<Queues> {
        Error::check_positive("max_message", self.max_message, 1u32 << 31)?;
        Error::check_positive("depth", self.depth, pd.device().limits().queue_depth)?;
        Queues::new(pd, self.depth, self.max_message)
    }

    fn finish(&self, queues: Queues) -> Result<Connection> {
        Ok(Connection {
            peer: queues.qp.cm_connection()?.peer,
            queues,
            timeout: self.timeout,
            is_confirmed: false,
        })
    }
}
