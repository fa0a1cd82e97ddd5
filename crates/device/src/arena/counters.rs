//! The port's traffic counters. Each QP context has its own, so that QPs share no cache line.

use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::arena::Arena;

use super::Header;
use super::qp_context::QpContext;
use super::wire_counter::WireCounter;

/// The totals of one process. Bytes are those of payloads. The counter file keeps them as an array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
pub struct Counters {
    pub sent_bytes: u64,
    pub sent_packets: u64,
    pub received_bytes: u64,
    pub received_packets: u64,
    wire_counters: [u64; WireCounter::ALL.len()],
}

impl Counters {
    /// What has gone wrong on the wire: each counter's name and value.
    pub fn incidents(&self) -> impl Iterator<Item = (&'static str, u64)> {
        WireCounter::ALL
            .iter()
            .map(|(_, name)| *name)
            .zip(self.wire_counters)
    }

    pub fn has_carried(&self) -> bool {
        self.sent_packets > 0 || self.received_packets > 0
    }

    /// The counters of the process whose arena this is.
    pub fn of(arena: &Arena) -> Self {
        let wire_counters = &arena.header::<Header>().wire_counters;
        let mut sum = Self {
            wire_counters: wire_counters.each_ref().map(|count| count.load(Relaxed)),
            ..Self::default()
        };
        for context in arena
            .header::<Header>()
            .contexts()
            .filter_map(|line| arena.get::<QpContext>(line))
        {
            let sums = [
                &mut sum.sent_bytes,
                &mut sum.sent_packets,
                &mut sum.received_bytes,
                &mut sum.received_packets,
            ];
            for (sum, more) in sums.into_iter().zip(context.traffic()) {
                *sum = sum.wrapping_add(more);
            }
        }
        sum
    }
}
