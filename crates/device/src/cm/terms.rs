//! The connection parameters of the two ends, and the QP attributes that follow from them.

use super::route::Route;
use softverbs_model::transition::QpChange;
use softverbs_model::{
    Access, AttributeMask, Error, Port, Psn, QpAttributes, QpState, QpType, Qpn, ReadDepths, Result,
};
use softverbs_os::random;
use softverbs_roce::cm::{CmRep, CmReq, CmTimeouts, CmTransportType, Padded};

/// The Q_Key of every datagram port space: `RDMA_UDP_QKEY`.
pub(super) const QKEY: u32 = 0x0123_4567;

/// A vendor's connection options (ECE). They are carried, and mean nothing to this device.
#[derive(Clone, Copy, Debug, Default)]
pub struct VendorOptions {
    pub vendor: u32,
    pub options: u32,
}

/// One end's `rdma_conn_param`. The read depths are always from the view of whoever holds the value.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub qpn: Qpn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: bool,
    pub vendor: VendorOptions,
    pub data: Vec<u8>,
}

pub(super) const TOO_LONG: Error = Error::Invalid(
    "the private data is too long: rdma_connect takes 56 bytes, rdma_accept 196 and rdma_reject \
     148, and for datagrams they take 180, 136 and 136",
);

/// The transport of the connections that a QP of this type makes or takes.
pub(super) fn transport(qp_type: QpType) -> Option<CmTransportType> {
    match qp_type {
        QpType::Rc => Some(CmTransportType::RC),
        QpType::Uc => Some(CmTransportType::UC),
        QpType::XrcSend | QpType::XrcReceive => Some(CmTransportType::XRC),
        QpType::Ud => None,
    }
}

/// What has been agreed so far.
#[derive(Clone, Copy, Debug)]
pub(super) struct Negotiated {
    transport: CmTransportType,
    responder_resources: u8,
    initiator_depth: u8,
    retry_count: u8,
    /// The peer chooses this, since it is the peer that may lack a receive.
    rnr_retry: u8,
    receive_psn: Psn,
    /// The peer's QP, and the first PSN that it expects.
    remote: Option<(Qpn, Psn)>,
}

impl Negotiated {
    /// Makes the active end's REQ, without its service id and its private data.
    pub(super) fn propose(
        offer: &Offer,
        transport: CmTransportType,
        route: &Route,
    ) -> (Self, CmReq) {
        let responds = transport != CmTransportType::XRC;
        let terms = Self {
            transport,
            responder_resources: if responds {
                offer.responder_resources
            } else {
                0
            },
            initiator_depth: offer.initiator_depth,
            retry_count: offer.retry_count.min(7),
            rnr_retry: 0,
            receive_psn: Psn::new(random() as u32),
            remote: None,
        };
        let request = CmReq {
            vendor: offer.vendor.vendor,
            qpn: offer.qpn,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            remote_response_timeout: CmTimeouts::DEFAULT.timeout,
            local_response_timeout: CmTimeouts::DEFAULT.timeout,
            max_retries: CmTimeouts::DEFAULT.retries,
            transport,
            flow_control: offer.flow_control,
            starting_psn: terms.receive_psn,
            retry_count: terms.retry_count,
            pkey: Port::PKEY,
            mtu: route.mtu as u8,
            rnr_retry_count: offer.rnr_retry_count.min(7),
            srq: offer.srq && responds,
            path: route.path(),
            ..CmReq::default()
        };
        (terms, request)
    }

    /// Takes a REQ at the passive end, and cuts its read depths to the device's `max_depth`.
    pub(super) fn consider(request: &CmReq, options: u32, max_depth: ReadDepths) -> (Self, Offer) {
        let terms = Self {
            transport: request.transport,
            responder_resources: request.initiator_depth.min(max_depth.responder),
            initiator_depth: request.responder_resources.min(max_depth.initiator),
            retry_count: request.retry_count,
            rnr_retry: request.rnr_retry_count,
            receive_psn: Psn::new(random() as u32),
            remote: Some((request.qpn, request.starting_psn)),
        };
        let offer = Offer {
            qpn: request.qpn,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            flow_control: request.flow_control,
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            srq: request.srq,
            vendor: VendorOptions {
                vendor: request.vendor,
                options,
            },
            data: Vec::new(),
        };
        (terms, offer)
    }

    /// Makes the passive end's REP, whose read depths are final.
    pub(super) fn grant(&mut self, offer: &Offer) -> Result<CmRep> {
        let mut reply = CmRep {
            vendor: offer.vendor.vendor,
            starting_psn: self.receive_psn,
            responder_resources: offer.responder_resources,
            // As Soft-RoCE and ConnectX adapters state it.
            ack_delay: 15,
            rnr_retry_count: offer.rnr_retry_count.min(7),
            private: Padded::new(&offer.data).ok_or(TOO_LONG)?,
            ..CmRep::default()
        };
        if self.transport == CmTransportType::XRC {
            (reply.xrc_qpn, reply.srq) = (offer.qpn, true);
        } else {
            (reply.qpn, reply.srq) = (offer.qpn, offer.srq);
            reply.initiator_depth = offer.initiator_depth;
            reply.flow_control = offer.flow_control;
        }
        self.responder_resources = reply.responder_resources;
        self.initiator_depth = reply.initiator_depth;
        Ok(reply)
    }

    /// Takes a REP at the active end, and cuts its read depths to the device's `max_depth`.
    pub(super) fn settle(&mut self, reply: &CmRep, options: u32, max_depth: ReadDepths) -> Offer {
        let qpn = reply.qpn_for(self.transport);
        self.responder_resources = reply.initiator_depth.min(max_depth.responder);
        self.initiator_depth = reply.responder_resources.min(max_depth.initiator);
        self.rnr_retry = reply.rnr_retry_count;
        self.remote = Some((qpn, reply.starting_psn));
        Offer {
            qpn,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: reply.flow_control,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            srq: reply.srq,
            vendor: VendorOptions {
                vendor: reply.vendor,
                options,
            },
            data: reply.private.0.into(),
        }
    }

    /// How to take the connection's QP to `state`.
    pub(super) fn change(
        &self,
        qp_type: QpType,
        state: QpState,
        route: &Route,
    ) -> Result<QpChange> {
        use AttributeMask as Mask;
        let mut change = initial_change(qp_type, state);
        let QpChange {
            mask, attributes, ..
        } = &mut change;
        match (state, self.remote) {
            (QpState::Init, _) => {
                attributes.access = Access::REMOTE_WRITE;
                if self.responder_resources > 0 {
                    attributes.access |= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
                }
            }
            (QpState::Rtr, Some((qpn, _))) => {
                *mask = Mask::STATE | Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
                attributes.address = route.address();
                attributes.path_mtu = route.mtu;
                attributes.dest_qpn = qpn;
                attributes.rq_psn = self.receive_psn;
                if matches!(qp_type, QpType::Rc | QpType::XrcReceive) {
                    *mask |= Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
                    attributes.max_dest_rd_atomic = self.responder_resources;
                }
            }
            (QpState::Rts, Some((_, psn))) => {
                *mask = Mask::STATE | Mask::SQ_PSN;
                attributes.sq_psn = psn;
                if qp_type.is_reliable() {
                    *mask |= Mask::TIMEOUT;
                    attributes.timeout = route.ack_timeout;
                }
                if matches!(qp_type, QpType::Rc | QpType::XrcSend) {
                    *mask |= Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
                    attributes.retry_count = self.retry_count;
                    attributes.rnr_retry = self.rnr_retry;
                    attributes.max_rd_atomic = self.initiator_depth;
                }
            }
            (QpState::Rtr | QpState::Rts, None) => {
                return Err(Error::Invalid(
                    "the peer has not answered, so its QP is not known yet",
                ));
            }
            _ => {
                return Err(Error::Invalid(
                    "attributes exist only for INIT, RTR and RTS",
                ));
            }
        }
        Ok(change)
    }
}

/// The attributes for a datagram QP, or for one that has no connection yet. Like Linux, this gives
/// those of INIT whichever state is asked for.
pub(super) fn initial_change(qp_type: QpType, state: QpState) -> QpChange {
    let (guard, qkey) = match qp_type {
        QpType::Ud => (AttributeMask::QKEY, QKEY),
        _ => (AttributeMask::ACCESS_FLAGS, 0),
    };
    QpChange {
        mask: AttributeMask::STATE | AttributeMask::PKEY_INDEX | AttributeMask::PORT | guard,
        state,
        assumed_state: QpState::Reset,
        attributes: QpAttributes {
            port: Port::NUMBER,
            qkey,
            ..QpAttributes::default()
        },
    }
}
