//! A device's limits. A program can reach each limit that is reported, and cannot exceed it.

use serde::{Deserialize, Serialize};

use super::QpnBlock;

/// The longest scatter/gather list of any device.
pub const MAX_SGE: usize = 64;

/// The limits of one device. They apply separately to each process that opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// For this limit, `max_sge_rd` and `max_ah`, 0 means that the adapter states none.
    pub max_mr_size: u64,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_qp_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_mw: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_total_mcast_qp_attach: u32,
    pub max_ah: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_dm_size: u32,
    pub num_comp_vectors: u32,
}

/// How many reads and atomics a QP can have outstanding, in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    pub responder: u8,
    pub initiator: u8,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        // The last number of the last block is reserved for multicast.
        max_qp: QpnBlock::SIZE - 1,
        max_qp_wr: 32_768,
        max_sge: 32,
        max_sge_rd: 32,
        max_cq: 65_536,
        max_cqe: (1 << 22) - 1,
        max_mr: 131_072,
        max_mr_size: 0,
        max_mw: 65_536,
        max_pd: 65_536,
        max_ah: 262_144,
        max_srq: QpnBlock::SIZE - 1,
        max_srq_wr: 32_768,
        max_srq_sge: 32,
        // These equal Soft-RoCE's, because perftest applies each end's depth to the other.
        max_qp_rd_atom: 128,
        max_qp_init_rd_atom: 128,
        max_mcast_grp: 256,
        max_mcast_qp_attach: 64,
        max_total_mcast_qp_attach: 1024,
        max_dm_size: 1 << 18,
        num_comp_vectors: 4,
    };

    /// Lowers these limits to what one process can reach on softverbs.
    pub fn clamped(&self) -> Self {
        const MILLION: u32 = 1 << 20;
        // The arena's tables are sized for the default limits.
        let default = &Self::DEFAULT;
        let max_sge = self.max_sge.min(MAX_SGE as u32);
        let attachments = self
            .max_total_mcast_qp_attach
            .min(default.max_total_mcast_qp_attach);
        Self {
            max_qp: self.max_qp.min(default.max_qp),
            max_qp_wr: self.max_qp_wr.min(MILLION),
            max_sge,
            max_sge_rd: self.max_sge_rd.min(max_sge),
            max_cq: self.max_cq.min(default.max_cq),
            max_cqe: self.max_cqe.min(default.max_cqe),
            max_mr: self.max_mr.min(default.max_mr),
            max_mw: self.max_mw.min(default.max_mw),
            max_pd: self.max_pd.min(MILLION),
            max_ah: self.max_ah.min(MILLION),
            max_srq: self.max_srq.min(default.max_srq),
            max_srq_wr: self.max_srq_wr.min(MILLION),
            max_srq_sge: self.max_srq_sge.min(MAX_SGE as u32),
            max_qp_rd_atom: self.max_qp_rd_atom.min(default.max_qp_rd_atom),
            max_qp_init_rd_atom: self.max_qp_init_rd_atom.min(default.max_qp_init_rd_atom),
            // Half of the attachments are reserved, so that each group can have a second member.
            max_mcast_grp: self
                .max_mcast_grp
                .min(attachments)
                .min(default.max_total_mcast_qp_attach / 2),
            max_mcast_qp_attach: self.max_mcast_qp_attach.min(attachments),
            max_total_mcast_qp_attach: attachments,
            max_dm_size: self.max_dm_size.min(1 << 28),
            ..*self
        }
    }

    pub fn ah_limit(&self) -> u32 {
        match self.max_ah {
            0 => u32::MAX,
            most => most,
        }
    }

    pub fn mr_size_limit(&self) -> u64 {
        match self.max_mr_size {
            0 => u64::MAX,
            most => most,
        }
    }

    pub fn read_depths(&self) -> ReadDepths {
        let clamped = self.clamped();
        ReadDepths {
            responder: clamped.max_qp_rd_atom as u8,
            initiator: clamped.max_qp_init_rd_atom as u8,
        }
    }
}
