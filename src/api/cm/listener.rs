//! Listening for connections.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::channel::{CmEvent, CmHandler, CmId};
use super::{CmConnection, each_address};
use crate::api::sys::check_status;
use crate::api::watch::{Deadline, Watch};
use crate::api::{
    Connection, ConnectionOptions, Device, Error, ProtectionDomain, QueuePair, Result,
};
use softverbs_capi::linked::sockaddr;

/// Requests that wait for the program. Any more are rejected.
const BACKLOG: usize = 1024;

/// An address at which peers ask for reliable connections, with this crate or with `librdmacm`.
///
/// [`accept`](Self::accept) gives a ready [`Connection`]. [`next_request`](Self::next_request)
/// leaves the answer, and the queue pair, to you. Its ports are not TCP's.
pub struct Listener {
    inner: Arc<ListenerInner>,
    address: SocketAddr,
    pd: ProtectionDomain,
}

struct ListenerInner {
    id: CmId,
    requests: Watch<VecDeque<PendingRequest>>,
}

struct PendingRequest {
    cm_connection: Arc<CmConnection>,
    private_data: Vec<u8>,
    read_depths: (u8, u8),
}

impl Listener {
    /// Listens at `address`, on the device of `pd`. With port 0, [`local_addr`](Self::local_addr)
    /// tells which was chosen. The connections that [`accept`](Self::accept) makes are in `pd`.
    pub fn bind(pd: &ProtectionDomain, address: impl ToSocketAddrs) -> Result<Self> {
        each_address(address, |address| {
            let inner = Arc::new(ListenerInner {
                id: CmId::new(pd.device().monitor().cm()?)?,
                requests: Watch::default(),
            });
            let (id, mut raw) = (&inner.id, sockaddr::to_c(address));
            id.set_handler(Arc::downgrade(&inner) as _);
            // SAFETY: the id is live, and the address is whole.
            check_status("rdma_bind_addr", unsafe {
                (id.cm().rdma_bind_addr)(id.as_ptr(), (&raw mut raw).cast())
            })?;
            id.check_device()?;
            let address = id.addresses()[0].unwrap_or(address);
            // SAFETY: the id is live.
            check_status("rdma_listen", unsafe {
                (id.cm().rdma_listen)(id.as_ptr(), BACKLOG as _)
            })?;
            Ok(Self {
                inner,
                address,
                pd: pd.clone(),
            })
        })
    }

    /// The address that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Sleeps until a peer calls, and accepts it with the default [`ConnectionOptions`].
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Connection> {
        let deadline = Deadline::after(timeout);
        loop {
            let request = self
                .inner
                .requests
                .wait(deadline, |requests| self.take(requests))?;
            if let Some(accepted) = self.try_accept(request) {
                return accepted;
            }
        }
    }

    /// As [`accept`](Self::accept). If it is cancelled, no connection is lost.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self) -> Result<Connection> {
        loop {
            if let Some(accepted) = self.try_accept(self.next_request_async().await?) {
                return accepted;
            }
        }
    }

    /// Sleeps until a peer calls.
    pub fn next_request(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnectRequest> {
        self.inner
            .requests
            .wait(Deadline::after(timeout), |requests| self.take(requests))
    }

    /// As [`next_request`](Self::next_request). If it is cancelled, no request is lost.
    #[cfg(feature = "tokio")]
    pub async fn next_request_async(&self) -> Result<ConnectRequest> {
        Ok(self
            .inner
            .requests
            .wait_async(|requests| self.take(requests))
            .await)
    }

    fn take(&self, requests: &mut VecDeque<PendingRequest>) -> Option<ConnectRequest> {
        Some(ConnectRequest {
            pending: requests.pop_front()?,
            device: self.pd.device().clone(),
        })
    }

    /// A caller that has given up is not the listener's failure.
    fn try_accept(&self, request: ConnectRequest) -> Option<Result<Connection>> {
        match ConnectionOptions::new().accept(&self.pd, request) {
            Err(Error::Rejected { .. } | Error::Disconnected | Error::Unreachable { .. }) => None,
            Err(Error::Call {
                function: "rdma_accept" | "rdma_init_qp_attr",
                errno: libc::EINVAL,
                ..
            }) => None,
            accepted => Some(accepted),
        }
    }
}

impl CmHandler for ListenerInner {
    fn handle(&self, event: CmEvent) {
        let Some(id) = event.child else { return };
        let peer = id.addresses()[1].filter(|_| id.check_device().is_ok());
        let Some(peer) = peer.filter(|_| self.requests.lock().len() < BACKLOG) else {
            return;
        };
        let pending = PendingRequest {
            cm_connection: CmConnection::incoming(id, peer, event.private_data.clone()),
            private_data: event.private_data,
            read_depths: event.read_depths,
        };
        self.requests.update(|requests| requests.push_back(pending));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer that asks for a connection. Dropping it rejects the peer.
#[must_use = "dropping it rejects the peer"]
pub struct ConnectRequest {
    pending: PendingRequest,
    device: Device,
}

impl ConnectRequest {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.pending.cm_connection.peer
    }

    /// What the peer sent along, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.pending.private_data
    }

    /// Connects `qp` to the peer, which gets `private_data`, of up to 196 bytes. Post receives first.
    ///
    /// It does not wait for the peer to confirm; [`QueuePair::wait_connected`] does. When the peer
    /// disconnects or its process ends, `qp` is flushed.
    pub fn accept(self, qp: &mut QueuePair, private_data: &[u8]) -> Result<()> {
        self.device
            .check_owns("the queue pair", qp.protection_domain().device())?;
        self.pending.cm_connection.accept(
            qp.unconnected()?,
            self.pending.read_depths,
            private_data,
        )?;
        qp.set_cm_connection(self.pending.cm_connection);
        Ok(())
    }

    /// Turns the peer down. Its [`Error::Rejected`] has `private_data`, of up to 148 bytes.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.pending.cm_connection.reject(private_data)
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectRequest")
            .field(&self.peer_addr())
            .finish()
    }
}
