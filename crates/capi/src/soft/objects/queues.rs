//! The objects behind a program's pointers to QPs, SRQs, CQs and completion channels.

use std::cell::Cell;
use std::sync::Arc;

use super::batch::WrBatchCell;
use super::table::{DestroyOrder, VerbsObject, find};
use softverbs_abi::*;
use softverbs_device::events::EventSource;
use softverbs_device::{Channel, Cq, Qp, Srq, Target};
use softverbs_model::trace::{CqStatus, Handle};
use softverbs_model::{Completion, Error, Result};

pub struct QpObject {
    pub kind: QpKind,
    /// The batch that `ibv_wr_*` is building, if the QP was made for those calls.
    pub batch: Option<WrBatchCell>,
}

pub enum QpKind {
    Regular(Arc<Qp>),
    XrcTarget(Arc<Target>),
}

impl QpObject {
    /// The QP, if it has queues.
    #[inline]
    pub fn regular(&self) -> Result<&Qp> {
        match &self.kind {
            QpKind::Regular(qp) => Ok(qp),
            QpKind::XrcTarget(_) => Err(Error::Invalid("an XRC receive QP has no queues")),
        }
    }

    pub fn source(&self) -> &EventSource {
        match &self.kind {
            QpKind::Regular(qp) => &qp.source,
            QpKind::XrcTarget(target) => &target.source,
        }
    }
}

impl VerbsObject for QpObject {
    type C = ibv_qp_ex;
    type Public = ibv_qp;
    const NAME: &str = "QP";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Qp;

    fn handle(qp: &ibv_qp) -> Option<u32> {
        Some(qp.handle)
    }

    fn destroy(&self) -> Result<()> {
        match &self.kind {
            QpKind::Regular(qp) => qp.destroy(),
            QpKind::XrcTarget(target) => target.destroy(),
        }
    }

    fn release_references(&self) {
        if let QpKind::Regular(qp) = &self.kind {
            qp.detach_all();
        }
    }
}

impl VerbsObject for Arc<Srq> {
    type C = ibv_srq;
    type Public = ibv_srq;
    const NAME: &str = "SRQ";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn handle(srq: &ibv_srq) -> Option<u32> {
        Some(srq.handle)
    }

    fn destroy(&self) -> Result<()> {
        Srq::destroy(self)
    }
}

pub struct CqObject {
    pub cq: Arc<Cq>,
    /// The source LID of every receive: the port's own, or 0.
    pub lid: u16,
    /// The completion that the `ibv_wc_read_*` calls read.
    pub current: CurrentCqe,
}

#[derive(Default)]
pub struct CurrentCqe(pub Cell<Completion>);

// SAFETY: the completion is used only between `ibv_start_poll` and `ibv_end_poll`, while the CQ's mutex is
// held.
unsafe impl Sync for CurrentCqe {}

impl VerbsObject for CqObject {
    type C = ibv_cq_ex;
    type Public = ibv_cq;
    const NAME: &str = "CQ";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn handle(cq: &ibv_cq) -> Option<u32> {
        Some(cq.handle)
    }

    fn destroy(&self) -> Result<()> {
        self.cq.destroy()
    }
}

impl VerbsObject for Arc<Channel> {
    type C = ibv_comp_channel;
    type Public = ibv_comp_channel;
    const NAME: &str = "completion channel";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Resource;

    fn destroy(&self) -> Result<()> {
        Channel::destroy(self)
    }
}

/// How full the CQ `cq` is, for the checker.
pub fn cq_status(cq: Handle) -> Option<CqStatus> {
    Some(find::<CqObject>(cq.0 as _).ok()?.cq.backlog())
}
