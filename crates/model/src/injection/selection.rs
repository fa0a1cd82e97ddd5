//! Selects when a fault fires: by program, device, QP or peer, by time, and by count. An occasion
//! is a call, request or packet that the fault could apply to.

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
    /// How long the fault stays active from then on.
    pub during: Option<Duration>,
    pub schedule: FaultSchedule,
    /// Whether the spec has a count or a probability.
    pub is_counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpChoice {
    /// The nth QP that the process has created on the device, counted from 1.
    Created(u64),
    Numbered(Qpn),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerChoice {
    Address(Gid),
    Qp(Qpn),
}

/// Which occasions a fault fires on. Occasions are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
pub struct FaultSchedule {
    pub first: u64,
    pub last: u64,
    pub every: u64,
    /// The most times that the fault fires.
    pub times: u64,
    /// The probability of firing on each occasion, out of [`FaultSchedule::CERTAIN`].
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

    /// Whether the fault fires on occasion `nth`, given that it has fired `fired` times. The random
    /// draw depends only on `seed` and `nth`, so every process gets the same answer.
    pub fn fires_on(&self, seed: Seed, nth: u64, fired: u64) -> bool {
        (self.first..=self.last).contains(&nth)
            && (nth - self.first).is_multiple_of(self.every)
            && fired < self.times
            && seed.rng(nth).below(Self::CERTAIN) < self.probability
    }
}
