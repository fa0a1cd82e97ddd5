//! The entries of a send queue. A QP's longest list and its inline data share one entry, behind the
//! headers of its transport, so both follow from the entry's size.

use crate::model::{Capacities, Error, QpType, Result};

/// The bytes of one piece of a list.
const SGE: u32 = 16;
/// The bytes of the segment that every entry begins with.
const CONTROL: u32 = 16;

/// The sizes that entries come in, and what they spend on headers. All are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub min_size: u32,
    pub max_size: u32,
    /// From one size to the next. With 0 they double.
    pub step: u32,
    pub connected_header: u32,
    pub datagram_header: u32,
    pub inline_header: u32,
    /// Inline data needs a new header at each multiple of this. With 0 it needs only one.
    pub inline_segment: u32,
}

impl Entry {
    pub const DEFAULT: Self = Self {
        min_size: 64,
        max_size: 1024,
        step: 1,
        connected_header: 0,
        datagram_header: 0,
        inline_header: 0,
        inline_segment: 0,
    };

    /// The longest list that every type of QP can have.
    pub fn most_sges(&self) -> u32 {
        let room = |qp_type| self.room(qp_type, self.max_size);
        room(QpType::Rc).min(room(QpType::Ud)) / SGE
    }

    /// What a driver arrives at that forgets the transport's headers.
    pub fn sges_without_addresses(&self) -> u32 {
        self.max_size.saturating_sub(CONTROL) / SGE
    }

    /// The size that holds a list of `sges` on every type of QP.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn size_for_list(&self, sges: u32) -> u32 {
        let header = self.connected_header.max(self.datagram_header);
        sges.saturating_mul(SGE).saturating_add(header)
    }

    pub fn most_inline(&self, qp_type: QpType) -> u32 {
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

    /// The inline capacity of a QP that asks for `inline`, and for a list that fits.
    pub fn grant(&self, qp_type: QpType, sges: u32, inline: u32) -> Result<u32> {
        Error::check_range("max_inline_data", inline, 0, self.most_inline(qp_type))?;
        Ok(self.inline(qp_type, self.size(qp_type, sges, inline)))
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

    fn room(&self, qp_type: QpType, size: u32) -> u32 {
        size.saturating_sub(match qp_type {
            QpType::Ud => self.datagram_header,
            _ => self.connected_header,
        })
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
