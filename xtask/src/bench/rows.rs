//! What the benchmark measures, and the targets.

use super::floors::Floor::{CacheLine, Memcpy, ProcessVmWritev};
use super::probe::Probe::{self, Checked, Floor, Perftest, Ucx, UdpPingPong};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub const ROWS: &[Row] = &[
    Row {
        subject: Perftest("ib_send_lat"),
        size: 8,
        metric: Metric::Latency,
        place: Place::OneHost,
        beside: &[(Ucx("tag_lat"), Some(1.1)), (Floor(CacheLine), None)],
    },
    Row {
        subject: Perftest("ib_write_lat"),
        size: 8,
        metric: Metric::Latency,
        place: Place::OneHost,
        beside: &[
            (Floor(ProcessVmWritev), Some(1.3)),
            (Floor(CacheLine), None),
        ],
    },
    Row {
        subject: Perftest("ib_send_bw"),
        size: 8,
        metric: Metric::MessageRate,
        place: Place::OneHost,
        beside: &[(Ucx("tag_bw"), Some(0.7))],
    },
    bandwidth("ib_send_bw", 64 * KIB),
    bandwidth("ib_send_bw", MIB),
    bandwidth("ib_write_bw", 64 * KIB),
    bandwidth("ib_write_bw", MIB),
    bandwidth("ib_read_bw", 64 * KIB),
    bandwidth("ib_read_bw", MIB),
    Row {
        subject: Checked("ib_send_lat"),
        size: 8,
        metric: Metric::Latency,
        place: Place::OneHost,
        beside: &[(Perftest("ib_send_lat"), Some(3.0))],
    },
    Row {
        subject: Checked("ib_write_bw"),
        beside: &[(Perftest("ib_write_bw"), Some(0.5))],
        ..bandwidth("ib_write_bw", 64 * KIB)
    },
    Row {
        subject: Perftest("ib_send_lat"),
        size: 8,
        metric: Metric::Latency,
        place: Place::TwoHosts,
        beside: &[(UdpPingPong, Some(1.3)), (Ucx("tag_lat"), None)],
    },
    Row {
        place: Place::TwoHosts,
        beside: &[(Ucx("tag_bw"), Some(0.8))],
        ..bandwidth("ib_write_bw", 64 * KIB)
    },
    Row {
        place: Place::TwoHosts,
        beside: &[(Ucx("tag_bw"), None)],
        ..bandwidth("ib_read_bw", 64 * KIB)
    },
];

const fn bandwidth(program: &'static str, size: usize) -> Row {
    Row {
        subject: Perftest(program),
        size,
        metric: Metric::Bandwidth,
        place: Place::OneHost,
        beside: &[
            (Ucx("tag_bw"), Some(0.9)),
            (Floor(ProcessVmWritev), None),
            (Floor(Memcpy), None),
        ],
    }
}

/// One figure of softverbs, and those that it is compared with.
pub struct Row {
    pub subject: Probe,
    /// Bytes in a message.
    pub size: usize,
    pub metric: Metric,
    pub place: Place,
    /// Each with the worst ratio of ours to theirs that meets the target, if there is one. The
    /// first is measured nearest in time to the subject. For the checker's latency, the target is
    /// the microseconds that it may add.
    pub beside: &'static [(Probe, Option<f64>)],
}

impl Row {
    pub fn name(&self) -> String {
        let name = match self.size {
            size @ MIB.. => format!("{} {} MiB", self.subject, size / MIB),
            size @ KIB.. => format!("{} {} KiB", self.subject, size / KIB),
            size => format!("{} {size} B", self.subject),
        };
        match self.place {
            Place::OneHost => name,
            Place::TwoHosts => name + " over veth",
        }
    }

    /// Enough for some tens of milliseconds. The distance between a virtual machine's cores can
    /// change every second, so a long run would measure a mixture.
    pub fn iterations(&self) -> usize {
        match self.metric {
            Metric::Latency => 20_000,
            // perftest asks for one completion in a hundred small messages, so keep to hundreds.
            Metric::MessageRate => 500_000,
            Metric::Bandwidth => (800 * MIB / self.size).next_multiple_of(100),
        }
    }

    /// The figure to show, given the seconds that one message takes.
    pub fn figure(&self, seconds: f64) -> f64 {
        match self.metric {
            Metric::Latency => seconds * 1e6,
            Metric::MessageRate => 1e-6 / seconds,
            Metric::Bandwidth => self.size as f64 * 1e-9 / seconds,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// Softverbs and UCX both use shared memory.
    OneHost,
    /// Across a veth pair with an MTU of 9000. Softverbs uses UDP, and UCX uses TCP.
    TwoHosts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    /// The median time of one way.
    Latency,
    MessageRate,
    Bandwidth,
}

impl Metric {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Latency => "µs",
            Self::MessageRate => "M/s",
            Self::Bandwidth => "GB/s",
        }
    }
}
