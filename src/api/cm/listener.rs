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
use softverbs_abi::RDMA_CM_EVENT_DEVICE_REMOVAL;
use softverbs_capi::linked::sockaddr;

/// How many connection requests may wait for the program. Further ones are rejected.
const BACKLOG: usize = 1024;

/// A listener for RC connections. Peers connect with this crate or with `librdmacm`.
///
/// [`accept`](Self::accept) returns a ready [`Connection`]. With
/// [`next_request`](Self::next_request), you answer the request and supply the queue pair. The port
/// numbers are separate from those of TCP.
///
/// If the device fails, every call that waits returns [`Error::DeviceFailed`].
pub struct Listener {
    inner: Arc<ListenerInner>,
    address: SocketAddr,
    pd: ProtectionDomain,
}

struct ListenerInner {
    id: CmId,
    backlog: Watch<Backlog>,
}

#[derive(Default)]
struct Backlog {
    requests: VecDeque<PendingRequest>,
    has_device_failed: bool,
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
                backlog: Watch::default(),
            });
            let (id, mut raw) = (&inner.id, sockaddr::to_c(address));
            id.set_handler(Arc::downgrade(&inner) as _);
            // A failure from before the handler was set would otherwise go unnoticed.
            pd.device().monitor().check_device()?;
            // SAFETY: the id is live, and `raw` is a whole socket address.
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

    /// The address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a connection request, and accepts it with the default [`ConnectionOptions`].
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Connection> {
        let deadline = Deadline::after(timeout);
        loop {
            let request = self
                .inner
                .backlog
                .wait(deadline, |backlog| self.take(backlog))??;
            if let Some(accepted) = self.try_accept(request) {
                return accepted;
            }
        }
    }

    /// The async form of [`accept`](Self::accept). If it is cancelled, no connection is lost.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self) -> Result<Connection> {
        loop {
            if let Some(accepted) = self.try_accept(self.next_request_async().await?) {
                return accepted;
            }
        }
    }

    /// Waits for a connection request.
    pub fn next_request(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnectRequest> {
        self.inner
            .backlog
            .wait(Deadline::after(timeout), |backlog| self.take(backlog))?
    }

    /// The async form of [`next_request`](Self::next_request). If it is cancelled, no request is
    /// lost.
    #[cfg(feature = "tokio")]
    pub async fn next_request_async(&self) -> Result<ConnectRequest> {
        self.inner
            .backlog
            .wait_async(|backlog| self.take(backlog))
            .await
    }

    fn take(&self, backlog: &mut Backlog) -> Option<Result<ConnectRequest>> {
        if backlog.has_device_failed {
            return Some(Err(Error::DeviceFailed));
        }
        Some(Ok(ConnectRequest {
            pending: backlog.requests.pop_front()?,
            device: self.pd.device().clone(),
        }))
    }

    /// Accepts `request`. Returns `None` if the peer has already given up, which is no error of the
    /// listener.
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
        if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
            return self
                .backlog
                .update(|backlog| backlog.has_device_failed = true);
        }
        let Some(id) = event.child else { return };
        let peer = id.addresses()[1].filter(|_| id.check_device().is_ok());
        let Some(peer) = peer.filter(|_| self.backlog.lock().requests.len() < BACKLOG) else {
            return;
        };
        let pending = PendingRequest {
            cm_connection: CmConnection::incoming(id, peer, event.private_data.clone()),
            private_data: event.private_data,
            read_depths: event.read_depths,
        };
        self.backlog
            .update(|backlog| backlog.requests.push_back(pending));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's connection request. Dropping it rejects the peer.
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

    /// The peer's private data, padded with zeros.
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

    /// Rejects the request. The peer's [`Error::Rejected`] has `private_data`, of up to 148 bytes.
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
