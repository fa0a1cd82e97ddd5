//! The sizes of WQEs. A QP's SGEs and its inline data share the space in a send WQE that the
//! transport headers leave, so the limits of both follow from the WQE's size.

use serde::{Deserialize, Serialize};

use crate::{Capacities, Error, QpType, Result};

/// The size of an SGE in a WQE, in bytes.
const SGE: u32 = 16;
/// The size of the control segment that every send WQE begins with.
const CONTROL: u32 = 16;
/// The size of the remote address segment, and of the atomic operand segment.
const OPERANDS: u32 = 16;

/// The operation with the longest WQE headers, among those that a QP is created for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WidestOperation {
    Send,
    /// A read or a write.
    Rdma,
    Atomic,
    /// A bind or a local invalidation. A QP that does not list its operations has room for these.
    Bind,
}

/// An adapter's WQE sizes and header sizes, in bytes. This is the `[entry]` table of a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WqeLayout {
    pub min_size: u32,
    pub max_size: u32,
    /// The increment from one WQE size to the next. With 0, the sizes double.
    pub step: u32,
    pub connected_header: u32,
    pub datagram_header: u32,
    /// What XRC adds to the connected header.
    pub xrc_header: u32,
    /// Whether a QP that lists its operations reserves room only for their headers.
    pub header_follows_operations: bool,
    pub inline_header: u32,
    /// Inline data needs a new header at each multiple of this. With 0 it needs only one.
    pub inline_segment: u32,
    /// Whether queues and receive WQEs are rounded up to a power of two bytes.
    pub round_up_queues: bool,
    /// The largest size of a whole send queue. 0 sets no limit.
    pub max_queue_size: u32,
}

impl WqeLayout {
    pub const DEFAULT: Self = Self {
        min_size: 64,
        max_size: 1024,
        step: 1,
        connected_header: 0,
        datagram_header: 0,
        xrc_header: 0,
        header_follows_operations: false,
        inline_header: 0,
        inline_segment: 0,
        round_up_queues: false,
        max_queue_size: 0,
    };

    /// The layout for a QP whose widest operation is `widest`.
    pub fn for_operations(self, widest: WidestOperation) -> Self {
        let needed = match widest {
            WidestOperation::Send => CONTROL,
            WidestOperation::Rdma => CONTROL + OPERANDS,
            WidestOperation::Atomic => CONTROL + 2 * OPERANDS,
            WidestOperation::Bind => return self,
        };
        match self.header_follows_operations {
            true => Self {
                connected_header: needed.min(self.connected_header),
                ..self
            },
            false => self,
        }
    }

    /// The most SGEs that fit a WQE on every type of QP.
    pub fn max_sges(&self) -> u32 {
        let room = |qp_type| self.room(qp_type, self.max_size);
        room(QpType::XrcSend).min(room(QpType::Ud)) / SGE
    }

    /// The `max_sge` that a driver reports if it overlooks the transport headers.
    pub fn max_sges_ignoring_headers(&self) -> u32 {
        self.max_size.saturating_sub(CONTROL) / SGE
    }

    /// The WQE size that holds `sges` SGEs on every type of QP.
    pub fn size_for_sges(&self, sges: u32) -> u32 {
        let header = self.header(QpType::XrcSend).max(self.header(QpType::Ud));
        sges.saturating_mul(SGE).saturating_add(header)
    }

    pub fn max_inline(&self, qp_type: QpType) -> u32 {
        self.inline(qp_type, self.max_size)
    }

    /// The smallest WQE size that can hold `sges` SGEs or `inline` bytes, whichever needs more. If
    /// none can, this is the largest size.
    fn size(&self, qp_type: QpType, sges: u32, inline: u32) -> u32 {
        let next = |size: &u32| Some(size + if self.step == 0 { *size } else { self.step });
        std::iter::successors(Some(self.min_size), next)
            .take_while(|size| *size < self.max_size)
            .find(|size| {
                self.room(qp_type, *size) / SGE >= sges && self.inline(qp_type, *size) >= inline
            })
            .unwrap_or(self.max_size)
    }

    /// The capacities granted to a QP that asks for `wanted`. The caller has checked the SGE
    /// counts, and that the depths are at most `deepest`. The rounding follows `mlx5_calc_sq_size`
    /// and `mlx5_calc_rq_size` in rdma-core.
    pub fn grant(&self, qp_type: QpType, wanted: Capacities, deepest: u32) -> Result<Capacities> {
        let max_inline = self.max_inline(qp_type);
        Error::check_range("max_inline_data", wanted.inline, 0, max_inline)?;
        let size = self.size(qp_type, wanted.send_sges, wanted.inline);
        if self.max_queue_size > 0 {
            let what = "max_send_wr, with entries of this size,";
            Error::check_range(what, wanted.sends, 0, self.largest_queue() / size)?;
        }
        let depth = |wanted: u32, size: u32, least: u32| match self.round_up_queues && wanted > 0 {
            true => {
                let bytes = (u64::from(wanted) * u64::from(size)).max(least.into());
                (bytes.next_power_of_two() / u64::from(size)).min(deepest.into()) as u32
            }
            false => wanted,
        };
        let receive_sges = self.granted_receive_sges(wanted.receive_sges);
        Ok(Capacities {
            sends: depth(wanted.sends, size, 0),
            receives: depth(wanted.receives, receive_sges * SGE, self.min_size),
            send_sges: wanted.send_sges,
            receive_sges,
            inline: self.inline(qp_type, size),
        })
    }

    /// The `max_recv_sge` that is granted when `sges` is requested.
    pub fn granted_receive_sges(&self, sges: u32) -> u32 {
        match self.round_up_queues && sges > 0 {
            true => sges.next_power_of_two(),
            false => sges,
        }
    }

    fn largest_queue(&self) -> u32 {
        match self.round_up_queues {
            true => 1 << self.max_queue_size.ilog2(),
            false => self.max_queue_size,
        }
    }

    /// The size in bytes of a receive queue, whose WQEs hold only SGEs.
    pub fn receive_bytes(depth: u32, sges: u32) -> u64 {
        u64::from(depth) * u64::from(sges.max(1).next_power_of_two() * SGE)
    }

    /// The combined size in bytes of a QP's send and receive queues.
    pub fn queue_bytes(&self, qp_type: QpType, granted: &Capacities) -> u64 {
        let size = self.size(qp_type, granted.send_sges, granted.inline);
        u64::from(granted.sends) * u64::from(size)
            + Self::receive_bytes(granted.receives, granted.receive_sges)
    }

    fn header(&self, qp_type: QpType) -> u32 {
        match qp_type {
            QpType::Ud => self.datagram_header,
            QpType::Rc | QpType::Uc => self.connected_header,
            QpType::XrcSend | QpType::XrcReceive => self.connected_header + self.xrc_header,
        }
    }

    fn room(&self, qp_type: QpType, size: u32) -> u32 {
        size.saturating_sub(self.header(qp_type))
    }

    /// How much inline data fits a WQE of `size` bytes. A segment that is too short for its inline
    /// header holds none.
    fn inline(&self, qp_type: QpType, size: u32) -> u32 {
        let room = self.room(qp_type, size);
        let (whole, rest) = match self.inline_segment {
            0 => (0, room),
            segment => (room / segment, room % segment),
        };
        let data = |segment: u32| segment.saturating_sub(self.inline_header);
        whole * data(self.inline_segment) + data(rest)
    }
}
