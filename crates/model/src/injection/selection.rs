//! Which occasions a fault takes: whose they are, when they come, and which of them by count.

use std::time::Duration;

use crate::{Gid, Qpn, Seed};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub program: Option<String>,
    pub device: Option<String>,
    pub qp: Option<QpChoice>,
    pub peer: Option<PeerChoice>,
    /// How long after its arming the fault begins to count occasions.
    pub after: Duration,
    /// How long after that it ends.
    pub during: Option<Duration>,
    pub schedule: FaultSchedule,
    /// Whether the spec has a count or a probability.
    pub is_counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpChoice {
    /// Its place, from 1, among the QPs that the process has created on the device.
    Created(u64),
    Numbered(Qpn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerChoice {
    Address(Gid),
    Qp(Qpn),
}

/// Picks among occasions that are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
pub struct FaultSchedule {
    pub first: u64,
    pub last: u64,
    pub every: u64,
    /// The most that are picked.
    pub times: u64,
    /// The probability for each, out of [`FaultSchedule::CERTAIN`].
    pub probability: u64,
}

impl Default for FaultSchedule {
    fn default() -> Self {
        Self {
            first: 1,
            last: u64::MAX,
            every: 1,
            times: u64::MAX,
            probability: Self::CERTAIN,
        }
    }
}

impl FaultSchedule {
    pub const CERTAIN: u64 = 1 << 53;

    pub fn is_random(&self) -> bool {
        self.probability < Self::CERTAIN
    }

    /// Whether occasion `nth` is picked, after `fired` earlier ones were. Its luck depends on nothing
    /// but `seed` and `nth`, so any process can work it out.
    pub fn fires_on(&self, seed: Seed, nth: u64, fired: u64) -> bool {
        (self.first..=self.last).contains(&nth)
            && (nth - self.first).is_multiple_of(self.every)
            && fired < self.times
            && seed.rng(nth).below(Self::CERTAIN) < self.probability
    }
}
