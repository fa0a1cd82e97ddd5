//! CQs, SRQs and the two work queues of a QP, and the responder that fills receives.

pub mod callbacks;
pub mod channel;
pub mod cq;
pub mod qp_core;
pub mod receive_queue;
pub mod responder;
pub mod send;
pub mod srq;
pub mod staging;

use softverbs_model::Limits;

use self::cq::Cq;
use self::srq::Srq;
use crate::runtime::table::{ContextTable, Table};

/// A device's CQs and SRQs, by the indexes that peers know them by.
#[derive(Debug)]
pub(crate) struct Queues {
    pub cqs: Table<Cq>,
    pub srqs: Table<Srq>,
    pub xrc_srqs: ContextTable<Srq>,
}

impl Queues {
    pub fn new(limits: &Limits) -> Self {
        Self {
            cqs: Table::new("CQs", limits.max_cq),
            srqs: Table::new("SRQs", limits.max_srq),
            xrc_srqs: ContextTable::new("SRQs", limits.max_srq),
        }
    }
}
