//! Connecting a queue pair: with an exchanged endpoint, or by address through the connection
//! manager.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::{Endpoint, QpInner, QueuePair};
use crate::api::cm::{self, CmConnection};
use crate::api::transport::{Connected, Rc, Transport};
use crate::api::watch::Deadline;
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_model::{AttributeMask as Mask, QpState};

/// The default ACK timeout: 4.096 µs × 2¹⁶, or about 0.27 s.
const ACK_TIMEOUT: u8 = 16;

impl<T: Transport> QueuePair<T> {
    /// Returns what a peer needs to [connect](Self::connect) to this queue pair, or to send it
    /// [datagrams](Self::destination).
    pub fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::of::<T>(&self.inner)
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects to the queue pair that `peer` describes, which must do the same. No packet is sent,
    /// so this cannot tell whether the peer exists, or later that it has gone.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        let qp = self.unconnected()?;
        let read_depth = qp.options.read_depth.unwrap_or(0);
        let attr = ibv_qp_attr {
            ah_attr: peer.path_from::<T>(qp)?,
            path_mtu: peer.mtu_with(qp)?,
            dest_qp_num: peer.number(),
            rq_psn: peer.psn(),
            sq_psn: qp.psn,
            max_dest_rd_atomic: read_depth,
            max_rd_atomic: read_depth.min(peer.read_depth()),
            ..Zero::ZERO
        };
        let attr = qp.options.with_timers(attr, ACK_TIMEOUT);
        let (mut receiving, mut sending) = (
            Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN,
            Mask::SQ_PSN,
        );
        if T::IS_RELIABLE {
            receiving |= Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
            sending |= Mask::MAX_QP_RD_ATOMIC | Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        }
        qp.enter(QpState::Rtr, attr, receiving)?;
        qp.enter(QpState::Rts, attr, sending)
            .inspect_err(|_| drop(qp.fail()))?;
        // An earlier, failed attempt to connect by address may have left its CM id.
        self.cm_connection = None;
        Ok(())
    }

    /// Returns the QP, or an error if it already has a peer or is connecting.
    pub(in crate::api) fn unconnected(&self) -> Result<&Arc<QpInner>> {
        if self
            .cm_connection
            .as_ref()
            .is_some_and(|cm_connection| !cm_connection.has_ended())
            || self.inner.accepts_requests()
        {
            return Err(Error::invalid(
                "the queue pair",
                "has been given a peer already",
            ));
        }
        Ok(&self.inner)
    }
}

impl QueuePair<Rc> {
    /// Connects to a [`Listener`](crate::Listener), or to any program that listens with
    /// `librdmacm`. Each address that `address` resolves to is tried in turn.
    ///
    /// The peer gets `private_data`, of up to 56 bytes. The result is the peer's private data,
    /// padded with zeros. When the peer disconnects or its process ends, this queue pair is
    /// flushed.
    ///
    /// If the peer was unreachable or rejected the connection, the queue pair can try again.
    pub fn connect_to(
        &mut self,
        address: impl ToSocketAddrs,
        private_data: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        cm::each_address(address, |address| {
            let cm_connection = self.start_connect(address, private_data)?;
            cm_connection
                .established(deadline)
                .inspect_err(|_| cm_connection.disconnect())
        })
    }

    /// The async form of [`connect_to`](Self::connect_to). If it is cancelled, the attempt
    /// continues: [`wait_connected_async`](Self::wait_connected_async) waits for it again, and
    /// [`disconnect`](Self::disconnect) ends it.
    #[cfg(feature = "tokio")]
    pub async fn connect_to_async(
        &mut self,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<Vec<u8>> {
        self.start_connect(address, private_data)?
            .established_async()
            .await
    }

    /// Waits until a connection that was [accepted](crate::ConnectRequest::accept) or requested is
    /// established, and returns the peer's private data.
    ///
    /// The accepting end need not wait if it only replies. If it sends first without waiting, that
    /// message may arrive before the peer is ready, and be delayed by one ACK timeout.
    pub fn wait_connected(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        self.cm_connection()?.established(Deadline::after(timeout))
    }

    /// The async form of [`wait_connected`](Self::wait_connected). It is safe to cancel.
    #[cfg(feature = "tokio")]
    pub async fn wait_connected_async(&self) -> Result<Vec<u8>> {
        self.cm_connection()?.established_async().await
    }

    /// Waits until a connection by address has ended, and returns the reason. It needs no posted
    /// receive. The reason is [`Error::Disconnected`] if either end disconnected or the peer's
    /// process ended, and [`Error::DeviceFailed`] if the local device failed.
    pub fn wait_disconnected(&self, timeout: impl Into<Option<Duration>>) -> Result<Error> {
        self.cm_connection()?.ended(Deadline::after(timeout))
    }

    /// The async form of [`wait_disconnected`](Self::wait_disconnected). It is safe to cancel.
    #[cfg(feature = "tokio")]
    pub async fn wait_disconnected_async(&self) -> Result<Error> {
        Ok(self.cm_connection()?.ended_async().await)
    }

    /// The peer's address, if the queue pair was connected by address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        let cm_connection = self
            .cm_connection
            .as_ref()
            .filter(|cm_connection| cm_connection.has_peer());
        cm_connection.map(|cm_connection| cm_connection.peer)
    }

    pub(in crate::api) fn cm_connection(&self) -> Result<&CmConnection> {
        self.cm_connection.as_deref().ok_or(Error::NotConnected)
    }

    pub(in crate::api) fn set_cm_connection(
        &mut self,
        cm_connection: Arc<CmConnection>,
    ) -> &CmConnection {
        self.cm_connection.insert(cm_connection)
    }

    fn start_connect(&mut self, address: SocketAddr, private_data: &[u8]) -> Result<&CmConnection> {
        let cm_connection = CmConnection::connect(self.unconnected()?, address, private_data)?;
        Ok(self.set_cm_connection(cm_connection))
    }
}
