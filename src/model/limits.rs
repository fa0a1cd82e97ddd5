//! What a device can hold. Each limit is reported, can be reached, and cannot be passed.

use super::{Block, Capacities, Error, Result};

/// The longest scatter/gather list of any device.
pub const MAX_SGE: usize = 32;

/// The limits of one device, for each process that opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub qps: u32,
    pub qp_depth: u32,
    pub sges: u32,
    pub inline: u32,
    pub cqs: u32,
    pub cq_depth: u32,
    pub regions: u32,
    pub windows: u32,
    pub pds: u32,
    pub address_handles: u32,
    pub srqs: u32,
    pub srq_depth: u32,
    pub rd_atomic: u8,
    pub message: u32,
    pub multicast_groups: u32,
    pub qps_per_group: u32,
    pub multicast_attachments: u32,
    pub device_memory: u32,
    pub completion_vectors: u32,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        // The last number of the last block is the multicast QP's.
        qps: Block::SIZE - 1,
        qp_depth: 32_768,
        sges: MAX_SGE as u32,
        inline: 1024,
        cqs: 65_536,
        cq_depth: (1 << 22) - 1,
        regions: 131_072,
        windows: 65_536,
        pds: 65_536,
        address_handles: 262_144,
        srqs: Block::SIZE - 1,
        srq_depth: 32_768,
        // As Soft-RoCE: perftest gives each end the depth of the other.
        rd_atomic: 128,
        message: 1 << 31,
        multicast_groups: 256,
        qps_per_group: 64,
        multicast_attachments: 1024,
        device_memory: 1 << 18,
        completion_vectors: 4,
    };

    /// The inline room that a QP has even if it asks for less.
    const LEAST_INLINE: u32 = 64;

    /// The capacities that a QP gets when it asks for `wanted`.
    pub fn grant(&self, wanted: Capacities) -> Result<Capacities> {
        Error::check_range("max_send_wr", wanted.sends, 0, self.qp_depth)?;
        Error::check_range("max_recv_wr", wanted.receives, 0, self.qp_depth)?;
        Error::check_range("max_send_sge", wanted.send_sges, 0, self.sges)?;
        Error::check_range("max_recv_sge", wanted.receive_sges, 0, self.sges)?;
        Error::check_range("max_inline_data", wanted.inline, 0, self.inline)?;
        Ok(Capacities {
            send_sges: wanted.send_sges.max(1),
            receive_sges: wanted.receive_sges.max(wanted.receives.min(1)),
            inline: wanted.inline.max(Self::LEAST_INLINE.min(self.inline)),
            ..wanted
        })
    }
}
