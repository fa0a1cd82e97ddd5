//! The hosts of a cluster, and the faults that act on a whole host.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A host of `softverbs cluster`. It is written `host1`, `host2` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostId(u8);

impl HostId {
    pub const FIRST: Self = Self(1);
    /// The most hosts in a cluster. Each takes six descriptors, of the usual limit of 1,024.
    pub const MAX: u8 = 128;

    /// The hosts of a cluster that has `count`.
    pub fn all(count: u8) -> impl Iterator<Item = Self> {
        (1..=count).map(Self)
    }

    /// Its number, from 1.
    pub fn number(self) -> u8 {
        self.0
    }

    /// Its place, from 0.
    pub fn index(self) -> usize {
        usize::from(self.0 - 1)
    }
}

impl FromStr for HostId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_ascii_lowercase();
        let number = (name.strip_prefix("host")).and_then(|digits| digits.parse().ok());
        let host = number.filter(|number| (1..=Self::MAX).contains(number));
        (host.map(Self)).ok_or_else(|| "it must be a cluster's host, such as host2".into())
    }
}

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host{}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostAction {
    /// The host loses its network, for so long or until it is healed.
    Cut(Option<Duration>),
    Heal,
    /// The host is cut off, and its processes are killed.
    Kill,
}
