//! What the port has carried. Each slot counts for itself, so that no line is shared between QPs.

use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::arena::Arena;

use super::Header;
use super::incident::Incident;
use super::qp_context::QpContext;

/// The totals of one process. Bytes are those of payloads. A ledger keeps them as an array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
pub struct Counters {
    pub sent_bytes: u64,
    pub sent_packets: u64,
    pub received_bytes: u64,
    pub received_packets: u64,
    incidents: [u64; Incident::ALL.len()],
}

impl Counters {
    /// What has gone wrong on the wire: each counter's name and value.
    pub fn incidents(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Incident::ALL
            .iter()
            .map(|(_, name)| *name)
            .zip(self.incidents)
    }

    pub fn has_carried(&self) -> bool {
        self.sent_packets > 0 || self.received_packets > 0
    }

    /// Those of the process whose arena this is.
    pub fn of(arena: &Arena) -> Self {
        let incidents = &arena.header::<Header>().incidents;
        let mut sum = Self {
            incidents: incidents.each_ref().map(|count| count.load(Relaxed)),
            ..Self::default()
        };
        for slot in arena
            .header::<Header>()
            .slots()
            .filter_map(|line| arena.get::<QpContext>(line))
        {
            let sums = [
                &mut sum.sent_bytes,
                &mut sum.sent_packets,
                &mut sum.received_bytes,
                &mut sum.received_packets,
            ];
            for (sum, more) in sums.into_iter().zip(slot.traffic()) {
                *sum = sum.wrapping_add(more);
            }
        }
        sum
    }
}
