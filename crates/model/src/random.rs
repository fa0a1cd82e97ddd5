//! Reproducible random numbers. The generator is SplitMix64, and is written out here so that no
//! update of a dependency can change what a user's seed means.

use std::fmt;
use std::str::FromStr;

/// The seed from which all of a device's random choices derive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seed(pub u64);

impl Seed {
    /// A generator for one purpose. Its numbers are independent of those of any other `stream`.
    pub fn rng(self, stream: u64) -> Rng {
        Rng(Rng(self.0).next_u64() ^ Rng(!stream).next_u64().rotate_left(32))
    }
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().parse();
        number
            .map(Self)
            .map_err(|_| "it must be a whole number below 2^64")
    }
}

impl fmt::Display for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A sequence of random numbers.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number in `0..bound`, or 0 if that is empty.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next_u64()) * u128::from(bound)) >> 64) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_splitmix64() {
        let mut rng = Rng(0);
        let numbers = [rng.next_u64(), rng.next_u64()];
        assert_eq!(numbers, [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn each_seed_and_stream_gives_different_numbers() {
        let pairs = (0..32).flat_map(|seed| (0..32).map(move |stream| (seed, stream)));
        let firsts = pairs.map(|(seed, stream)| Seed(seed).rng(stream).next_u64());
        assert_eq!(firsts.collect::<std::collections::HashSet<_>>().len(), 1024);
    }
}
