//! One connection's CM id and its state, from address resolution to disconnection.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use super::channel::{CmEvent, CmHandler, CmId};
use crate::api::qp::QpInner;
use crate::api::sys::check_status;
use crate::api::watch::{Deadline, Watch};
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked::sockaddr;
use softverbs_model::{Access, AttributeMask, QpState};

/// The timeout of address resolution, and again of route resolution.
const RESOLVE_MS: c_int = 5000;

pub struct CmConnection {
    id: CmId,
    pub peer: SocketAddr,
    state: Watch<ConnectionState>,
}

#[derive(Default)]
struct ConnectionState {
    qp: Weak<QpInner>,
    /// The private data to send with the connection request.
    own_data: Vec<u8>,
    peer_data: Vec<u8>,
    /// Whether the QP has reached RTR with this peer.
    has_peer: bool,
    is_established: bool,
    end: Option<Error>,
}

impl ConnectionState {
    fn outcome(&mut self) -> Option<Result<Vec<u8>>> {
        match self.is_established {
            true => Some(Ok(self.peer_data.clone())),
            false => self.end.clone().map(Err),
        }
    }
}

impl CmConnection {
    fn new(id: CmId, peer: SocketAddr, state: ConnectionState) -> Arc<Self> {
        let state = Watch::new(state);
        let connection = Arc::new(Self { id, peer, state });
        connection.id.set_handler(Arc::downgrade(&connection) as _);
        connection
    }

    /// Starts to connect `qp` to `peer`. The monitor thread takes the later steps as their events
    /// arrive.
    pub fn connect(qp: &Arc<QpInner>, peer: SocketAddr, private_data: &[u8]) -> Result<Arc<Self>> {
        Error::check("private_data", private_data.len(), 56)?;
        let state = ConnectionState {
            qp: Arc::downgrade(qp),
            own_data: private_data.into(),
            ..ConnectionState::default()
        };
        let connection = Self::new(CmId::new(qp.pd().device().monitor().cm()?)?, peer, state);
        // A failure from before the handler was set would otherwise go unnoticed.
        qp.pd().device().monitor().check_device()?;
        let (cm, id) = (connection.id.cm(), connection.id.as_ptr());
        let (mut class, mut address) = (qp.options.traffic_class, sockaddr::to_c(peer));
        // SAFETY: the id is live, the TOS option is one byte, and `address` is a whole socket
        // address.
        unsafe {
            if class != 0 {
                let value = (&raw mut class).cast();
                check_status(
                    "rdma_set_option",
                    (cm.rdma_set_option)(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1),
                )?;
            }
            let address = (&raw mut address).cast();
            check_status(
                "rdma_resolve_addr",
                (cm.rdma_resolve_addr)(id, null_mut(), address, RESOLVE_MS),
            )?;
        }
        Ok(connection)
    }

    /// Wraps the id of an incoming connection request.
    pub(super) fn incoming(id: CmId, peer: SocketAddr, peer_data: Vec<u8>) -> Arc<Self> {
        Self::new(
            id,
            peer,
            ConnectionState {
                peer_data,
                ..ConnectionState::default()
            },
        )
    }

    pub(super) fn accept(
        &self,
        qp: &Arc<QpInner>,
        asked: (u8, u8),
        private_data: &[u8],
    ) -> Result<()> {
        Error::check("private_data", private_data.len(), 196)?;
        let most = qp.options.read_depth.unwrap_or(0);
        let read_depths = (asked.0.min(most), asked.1.min(most));
        self.state.update(|state| {
            state.end.clone().map_or(Ok(()), Err)?;
            state.qp = Arc::downgrade(qp);
            let mut param = conn_param(qp, read_depths, private_data);
            let accepted = self
                .move_to_rts(state, qp, Some(read_depths))
                .and_then(|()| {
                    // SAFETY: the id is live, and `param` points to `private_data`, which outlives
                    // the call.
                    check_status("rdma_accept", unsafe {
                        (self.id.cm().rdma_accept)(self.id.as_ptr(), &mut param)
                    })
                });
            accepted.inspect_err(|error| self.end(state, error.clone()))
        })
    }

    pub(super) fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.id.reject(private_data)
    }

    pub fn disconnect(&self) {
        self.state
            .update(|state| self.end(state, Error::Disconnected));
    }

    /// Whether the QP has reached RTR with this peer.
    pub fn has_peer(&self) -> bool {
        self.state.lock().has_peer
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().end.is_some()
    }

    /// Returns whether the connection has been established, and why it has ended, if it has.
    pub fn status(&self) -> (bool, Option<Error>) {
        let state = self.state.lock();
        (state.is_established, state.end.clone())
    }

    pub fn ended(&self, deadline: Deadline) -> Result<Error> {
        self.state.wait(deadline, |state| state.end.clone())
    }

    #[cfg(feature = "tokio")]
    pub async fn ended_async(&self) -> Error {
        self.state.wait_async(|state| state.end.clone()).await
    }

    /// Waits until the connection is established, and returns the peer's private data.
    pub fn established(&self, deadline: Deadline) -> Result<Vec<u8>> {
        self.state.wait(deadline, ConnectionState::outcome)?
    }

    #[cfg(feature = "tokio")]
    pub async fn established_async(&self) -> Result<Vec<u8>> {
        self.state.wait_async(ConnectionState::outcome).await
    }

    /// Moves the QP to RTS with the attributes that the CM gives. The accepting end passes the read
    /// depths of its reply.
    fn move_to_rts(
        &self,
        state: &mut ConnectionState,
        qp: &QpInner,
        read_depths: Option<(u8, u8)>,
    ) -> Result<()> {
        for qp_state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            let (mut attr, mut mask) = (ibv_qp_attr::ZERO, 0);
            attr.qp_state = qp_state as u32;
            // SAFETY: the id is live, and `attr` and `mask` are writable.
            let asked =
                unsafe { (self.id.cm().rdma_init_qp_attr)(self.id.as_ptr(), &mut attr, &mut mask) };
            check_status("rdma_init_qp_attr", asked)?;
            if let Some(read_depths) = read_depths {
                (attr.max_dest_rd_atomic, attr.max_rd_atomic) = read_depths;
            }
            if qp.options.has_placement {
                attr.qp_access_flags |= Access::FLUSH_GLOBAL.bits();
            }
            let mask = AttributeMask::from_bits_retain(mask as u32);
            if !mask.is_empty() {
                qp.enter(qp_state, qp.options.with_timers(attr, attr.timeout), mask)?;
            }
            state.has_peer |= qp_state != QpState::Init;
        }
        Ok(())
    }

    /// Ends the connection. A QP that has reached RTR is flushed. Any other is left as it is, so
    /// that it can try again.
    fn end(&self, state: &mut ConnectionState, why: Error) {
        if state.end.is_some() {
            return;
        }
        state.end = Some(why);
        if state.has_peer {
            // These fail only if the peer or the device is gone already.
            let _ = state.qp.upgrade().map(|qp| qp.fail());
            // SAFETY: the id is live.
            unsafe { (self.id.cm().rdma_disconnect)(self.id.as_ptr()) };
        }
    }

    /// Handles one CM event. An error ends the connection.
    fn advance(&self, state: &mut ConnectionState, event: CmEvent) -> Result<()> {
        let (cm, id, qp) = (self.id.cm(), self.id.as_ptr(), state.qp.upgrade());
        let unreachable = |step| Error::Unreachable {
            step,
            errno: if event.status < 0 {
                event.status.saturating_neg()
            } else {
                libc::EHOSTUNREACH
            },
        };
        match (event.kind, qp) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => {
                self.id.check_device()?;
                // SAFETY: the id is live.
                check_status("rdma_resolve_route", unsafe {
                    (cm.rdma_resolve_route)(id, RESOLVE_MS)
                })
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(qp)) => {
                let depth = qp.options.read_depth.unwrap_or(0);
                let mut param = conn_param(&qp, (depth, depth), &state.own_data);
                // SAFETY: the id is live, and `param` points to `own_data`, which outlives the
                // call.
                check_status("rdma_connect", unsafe { (cm.rdma_connect)(id, &mut param) })
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Some(qp)) => {
                self.move_to_rts(state, &qp, None)?;
                // SAFETY: the id is live.
                check_status("rdma_establish", unsafe { (cm.rdma_establish)(id) })?;
                (state.peer_data, state.is_established) = (event.private_data, true);
                Ok(())
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) if state.has_peer => {
                state.is_established = true;
                Ok(())
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) => Err(Error::invalid(
                "the device",
                "is neither InfiniBand nor RoCE",
            )),
            (RDMA_CM_EVENT_ADDR_ERROR, _) => Err(unreachable("find the peer's device")),
            (RDMA_CM_EVENT_ROUTE_ERROR, _) => Err(unreachable("find a route")),
            (RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                Err(unreachable("connect"))
            }
            (RDMA_CM_EVENT_REJECTED, _) => Err(Error::Rejected {
                reason: event.status,
                private_data: event.private_data,
            }),
            (RDMA_CM_EVENT_DISCONNECTED, _) => Err(Error::Disconnected),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => Err(Error::DeviceFailed),
            _ => Ok(()),
        }
    }
}

impl CmHandler for CmConnection {
    fn handle(&self, event: CmEvent) {
        self.state.update(|state| {
            if state.end.is_none() {
                if let Err(why) = self.advance(state, event) {
                    self.end(state, why);
                }
            } else if event.kind == RDMA_CM_EVENT_CONNECT_RESPONSE {
                // This end gave up before the reply arrived.
                let _ = self.id.reject(&[]);
            }
            state.qp.upgrade().inspect(|qp| qp.wake_driver());
        });
    }
}

/// Builds the parameters of `rdma_connect` or `rdma_accept`. The result points into `private_data`.
fn conn_param(
    qp: &QpInner,
    (responder_resources, initiator_depth): (u8, u8),
    private_data: &[u8],
) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        responder_resources,
        initiator_depth,
        flow_control: 1,
        retry_count: qp.options.retries,
        rnr_retry_count: 7,
        srq: qp.has_srq().into(),
        qp_num: qp.number,
    }
}
