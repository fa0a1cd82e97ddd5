//! One connection's id, and its progress from the call to the hang-up.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use super::channel::{CmEvent, Handler, Id};
use crate::api::qp::Core;
use crate::api::sys::done;
use crate::api::watch::{Deadline, Watch};
use crate::api::{Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked::sockaddr;
use softverbs_model::{Access, AttributeMask, QpState};

/// For finding the peer's device, and again for the route to it.
const RESOLVE_MS: c_int = 5000;

pub struct Link {
    id: Id,
    pub peer: SocketAddr,
    progress: Watch<Progress>,
}

#[derive(Default)]
struct Progress {
    qp: Weak<Core>,
    /// What a call is to carry.
    own_data: Vec<u8>,
    peer_data: Vec<u8>,
    /// The QP has been given this peer.
    is_wired: bool,
    is_established: bool,
    end: Option<Error>,
}

impl Progress {
    fn outcome(&mut self) -> Option<Result<Vec<u8>>> {
        match self.is_established {
            true => Some(Ok(self.peer_data.clone())),
            false => self.end.clone().map(Err),
        }
    }
}

impl Link {
    fn new(id: Id, peer: SocketAddr, progress: Progress) -> Arc<Self> {
        let progress = Watch::new(progress);
        let link = Arc::new(Self { id, peer, progress });
        link.id.set_handler(Arc::downgrade(&link) as _);
        link
    }

    /// Begins to connect `qp` to `peer`. The monitor does the rest.
    pub fn call(qp: &Arc<Core>, peer: SocketAddr, private_data: &[u8]) -> Result<Arc<Self>> {
        Error::check("private_data", private_data.len(), 56)?;
        let progress = Progress {
            qp: Arc::downgrade(qp),
            own_data: private_data.into(),
            ..Progress::default()
        };
        let link = Self::new(Id::new(qp.pd().device().monitor().cm()?)?, peer, progress);
        let (cm, id) = (link.id.cm(), link.id.as_ptr());
        let (mut class, mut address) = (qp.options.traffic_class, sockaddr::to_c(peer));
        // SAFETY: the id is live, and the arguments are as the manual describes them.
        unsafe {
            if class != 0 {
                let value = (&raw mut class).cast();
                done(
                    "rdma_set_option",
                    (cm.rdma_set_option)(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1),
                )?;
            }
            let address = (&raw mut address).cast();
            done(
                "rdma_resolve_addr",
                (cm.rdma_resolve_addr)(id, null_mut(), address, RESOLVE_MS),
            )?;
        }
        Ok(link)
    }

    /// That of a request which has come.
    pub(super) fn called(id: Id, peer: SocketAddr, peer_data: Vec<u8>) -> Arc<Self> {
        Self::new(
            id,
            peer,
            Progress {
                peer_data,
                ..Progress::default()
            },
        )
    }

    pub(super) fn accept(
        &self,
        qp: &Arc<Core>,
        asked: (u8, u8),
        private_data: &[u8],
    ) -> Result<()> {
        Error::check("private_data", private_data.len(), 196)?;
        let most = qp.options.read_depth.unwrap_or(0);
        let depths = (asked.0.min(most), asked.1.min(most));
        self.progress.update(|progress| {
            progress.end.clone().map_or(Ok(()), Err)?;
            progress.qp = Arc::downgrade(qp);
            let mut offer = offer(qp, depths, private_data);
            let accepted = self.wire(progress, qp, Some(depths)).and_then(|()| {
                // SAFETY: the id is live, and the offer points to its data.
                done("rdma_accept", unsafe {
                    (self.id.cm().rdma_accept)(self.id.as_ptr(), &mut offer)
                })
            });
            accepted.inspect_err(|error| self.end(progress, error.clone()))
        })
    }

    pub(super) fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.id.reject(private_data)
    }

    pub fn hang_up(&self) {
        self.progress
            .update(|progress| self.end(progress, Error::Disconnected));
    }

    /// Whether its QP has been given the peer.
    pub fn is_wired(&self) -> bool {
        self.progress.lock().is_wired
    }

    pub fn has_ended(&self) -> bool {
        self.progress.lock().end.is_some()
    }

    /// Gives the peer's private data.
    pub fn established(&self, deadline: Deadline) -> Result<Vec<u8>> {
        self.progress.wait(deadline, Progress::outcome)?
    }

    #[cfg(feature = "tokio")]
    pub async fn established_async(&self) -> Result<Vec<u8>> {
        self.progress.wait_async(Progress::outcome).await
    }

    /// Takes the QP to RTS. The end that accepts gives the depths that it will answer with.
    fn wire(&self, progress: &mut Progress, qp: &Core, depths: Option<(u8, u8)>) -> Result<()> {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            let (mut attr, mut mask) = (ibv_qp_attr::ZERO, 0);
            attr.qp_state = state as u32;
            // SAFETY: the id is live, and there is room for the results.
            let asked =
                unsafe { (self.id.cm().rdma_init_qp_attr)(self.id.as_ptr(), &mut attr, &mut mask) };
            done("rdma_init_qp_attr", asked)?;
            if let Some(depths) = depths {
                (attr.max_dest_rd_atomic, attr.max_rd_atomic) = depths;
            }
            if qp.options.has_placement {
                attr.qp_access_flags |= Access::FLUSH_GLOBAL.bits();
            }
            let mask = AttributeMask::from_bits_retain(mask as u32);
            if !mask.is_empty() {
                qp.enter(state, qp.options.with_timers(attr, attr.timeout), mask)?;
            }
            progress.is_wired |= state != QpState::Init;
        }
        Ok(())
    }

    /// A QP that has been given the peer is flushed. Any other is left to try again.
    fn end(&self, progress: &mut Progress, why: Error) {
        if progress.end.is_some() {
            return;
        }
        progress.end = Some(why);
        if progress.is_wired {
            // These fail only if the peer or the device is gone already.
            let _ = progress.qp.upgrade().map(|qp| qp.fail());
            // SAFETY: the id is live.
            unsafe { (self.id.cm().rdma_disconnect)(self.id.as_ptr()) };
        }
    }

    /// An error is the end of the connection.
    fn advance(&self, progress: &mut Progress, event: CmEvent) -> Result<()> {
        let (cm, id, qp) = (self.id.cm(), self.id.as_ptr(), progress.qp.upgrade());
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
                done("rdma_resolve_route", unsafe {
                    (cm.rdma_resolve_route)(id, RESOLVE_MS)
                })
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(qp)) => {
                let depth = qp.options.read_depth.unwrap_or(0);
                let mut offer = offer(&qp, (depth, depth), &progress.own_data);
                // SAFETY: the id is live, and the offer points to its data.
                done("rdma_connect", unsafe { (cm.rdma_connect)(id, &mut offer) })
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Some(qp)) => {
                self.wire(progress, &qp, None)?;
                // SAFETY: the id is live.
                done("rdma_establish", unsafe { (cm.rdma_establish)(id) })?;
                (progress.peer_data, progress.is_established) = (event.private_data, true);
                Ok(())
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) if progress.is_wired => {
                progress.is_established = true;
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
            (RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
                Err(Error::Disconnected)
            }
            _ => Ok(()),
        }
    }
}

impl Handler for Link {
    fn handle(&self, event: CmEvent) {
        self.progress.update(|progress| {
            if progress.end.is_none() {
                if let Err(why) = self.advance(progress, event) {
                    self.end(progress, why);
                }
            } else if event.kind == RDMA_CM_EVENT_CONNECT_RESPONSE {
                // We gave up before the answer came.
                let _ = self.id.reject(&[]);
            }
        });
    }
}

/// It points to `private_data`.
fn offer(
    qp: &Core,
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
