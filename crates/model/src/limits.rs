//! What a device can hold. Each limit is reported, can be reached, and cannot be passed.

use super::QpnBlock;

/// The longest scatter/gather list of any device.
pub const MAX_SGE: usize = 64;

/// The limits of one device, for each process that opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub qps: u32,
    pub qp_depth: u32,
    pub sges: u32,
    /// Here, and for `region_size` and `address_handles`, 0 means that the adapter names no limit.
    pub read_sges: u32,
    pub cqs: u32,
    pub cq_depth: u32,
    pub regions: u32,
    pub region_size: u64,
    pub windows: u32,
    pub pds: u32,
    pub address_handles: u32,
    pub srqs: u32,
    pub srq_depth: u32,
    pub srq_sges: u32,
    pub responder_depth: u32,
    pub initiator_depth: u32,
    pub message: u32,
    pub multicast_groups: u32,
    pub qps_per_group: u32,
    pub multicast_attachments: u32,
    pub device_memory: u32,
    pub completion_vectors: u32,
}

/// How many reads and atomics a QP can have outstanding, in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    pub responder: u8,
    pub initiator: u8,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        // The last number of the last block is the multicast QP's.
        qps: QpnBlock::SIZE - 1,
        qp_depth: 32_768,
        sges: 32,
        read_sges: 32,
        cqs: 65_536,
        cq_depth: (1 << 22) - 1,
        regions: 131_072,
        region_size: 0,
        windows: 65_536,
        pds: 65_536,
        address_handles: 262_144,
        srqs: QpnBlock::SIZE - 1,
        srq_depth: 32_768,
        srq_sges: 32,
        // As Soft-RoCE: perftest gives each end the depth of the other.
        responder_depth: 128,
        initiator_depth: 128,
        message: 1 << 31,
        multicast_groups: 256,
        qps_per_group: 64,
        multicast_attachments: 1024,
        device_memory: 1 << 18,
        completion_vectors: 4,
    };

    /// These, but no higher than one process can reach on softverbs.
    pub fn held(&self) -> Self {
        const MILLION: u32 = 1 << 20;
        // The arena's tables are sized for these.
        let usual = &Self::DEFAULT;
        let sges = self.sges.min(MAX_SGE as u32);
        let attachments = self.multicast_attachments.min(usual.multicast_attachments);
        Self {
            qps: self.qps.min(usual.qps),
            qp_depth: self.qp_depth.min(MILLION),
            sges,
            read_sges: self.read_sges.min(sges),
            cqs: self.cqs.min(usual.cqs),
            cq_depth: self.cq_depth.min(usual.cq_depth),
            regions: self.regions.min(usual.regions),
            windows: self.windows.min(usual.windows),
            pds: self.pds.min(MILLION),
            address_handles: self.address_handles.min(MILLION),
            srqs: self.srqs.min(usual.srqs),
            srq_depth: self.srq_depth.min(MILLION),
            srq_sges: self.srq_sges.min(MAX_SGE as u32),
            responder_depth: self.responder_depth.min(usual.responder_depth),
            initiator_depth: self.initiator_depth.min(usual.initiator_depth),
            // Some attachments are left for a second member.
            multicast_groups: self
                .multicast_groups
                .min(attachments)
                .min(usual.multicast_attachments / 2),
            qps_per_group: self.qps_per_group.min(attachments),
            multicast_attachments: attachments,
            device_memory: self.device_memory.min(1 << 28),
            ..*self
        }
    }

    pub fn most_address_handles(&self) -> u32 {
        match self.address_handles {
            0 => u32::MAX,
            most => most,
        }
    }

    pub fn largest_region(&self) -> u64 {
        match self.region_size {
            0 => u64::MAX,
            most => most,
        }
    }

    pub fn read_depths(&self) -> ReadDepths {
        let held = self.held();
        ReadDepths {
            responder: held.responder_depth as u8,
            initiator: held.initiator_depth as u8,
        }
    }
}
