//! The entries of a send queue. A QP's longest list and its inline data share one entry, behind the
//! headers of its transport, so both follow from the entry's size.

use crate::{Capacities, Error, QpType, Result};

/// The bytes of one piece of a list.
const SGE: u32 = 16;
/// The bytes of the segment that every entry begins with.
const CONTROL: u32 = 16;
/// The bytes of the segment with a remote address, and of that with an atomic's operands.
const OPERANDS: u32 = 16;

/// Of the operations that a QP is made for, the one with the longest headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WidestOperation {
    Send,
    /// A read or a write.
    Rdma,
    Atomic,
    /// A bind or a local invalidation. A QP that names no operations has room for these.
    Bind,
}

/// The sizes that entries come in, and what they spend on headers. All are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WqeLayout {
    pub min_size: u32,
    pub max_size: u32,
    /// From one size to the next. With 0 they double.
    pub step: u32,
    pub connected_header: u32,
    pub datagram_header: u32,
    /// What XRC adds to the connected header.
    pub xrc_header: u32,
    /// Whether a QP that names its operations has only the headers of those.
    pub header_follows_operations: bool,
    pub inline_header: u32,
    /// Inline data needs a new header at each multiple of this. With 0 it needs only one.
    pub inline_segment: u32,
    /// Whether queues, and the entries of receive queues, grow to a power of two of bytes.
    pub round_up_queues: bool,
    /// Of a whole send queue. 0 sets no limit.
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

    /// The entries of a QP that is made for nothing wider than `widest`.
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

    /// The longest list that every type of QP can have.
    pub fn max_sges(&self) -> u32 {
        let room = |qp_type| self.room(qp_type, self.max_size);
        room(QpType::XrcSend).min(room(QpType::Ud)) / SGE
    }

    /// What a driver arrives at that forgets the transport's headers.
    pub fn max_sges_ignoring_headers(&self) -> u32 {
        self.max_size.saturating_sub(CONTROL) / SGE
    }

    /// The size that holds a list of `sges` on every type of QP.
    pub fn size_for_sges(&self, sges: u32) -> u32 {
        let header = self.header(QpType::XrcSend).max(self.header(QpType::Ud));
        sges.saturating_mul(SGE).saturating_add(header)
    }

    pub fn max_inline(&self, qp_type: QpType) -> u32 {
        self.inline(qp_type, self.max_size)
    }

    /// The size of the smallest entry that has room for either, or else of the largest.
    fn size(&self, qp_type: QpType, sges: u32, inline: u32) -> u32 {
        let next = |size: &u32| Some(size + if self.step == 0 { *size } else { self.step });
        std::iter::successors(Some(self.min_size), next)
            .take_while(|size| *size < self.max_size)
            .find(|size| {
                self.room(qp_type, *size) / SGE >= sges && self.inline(qp_type, *size) >= inline
            })
            .unwrap_or(self.max_size)
    }

    /// The capacities of a QP that asks for `wanted`, whose lists fit and whose depths are at most
    /// `deepest`. The rounding is that of `mlx5_calc_sq_size` and `mlx5_calc_rq_size` in rdma-core.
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

    /// The length that a receive's list gets when it needs `sges`.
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

    /// The bytes of a receive queue, whose entries are lists and nothing else.
    pub fn receive_bytes(depth: u32, sges: u32) -> u64 {
        u64::from(depth) * u64::from(sges.max(1).next_power_of_two() * SGE)
    }

    /// The bytes of a QP's two queues.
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

    /// A segment that is too short for its header holds nothing.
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
