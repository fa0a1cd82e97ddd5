//! Descriptors of a peer's memory.

use std::ops::{Bound, RangeBounds};

use super::within;
use crate::api::encoding::{exactly, text_forms};
use crate::api::{Error, Result};

/// Bytes of a peer's memory: an address, a length and a key.
///
/// Nothing is checked locally. The peer's device checks the key and the range of each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: u32,
}

impl RemoteRegion {
    /// The length of [`RemoteRegion::to_bytes`].
    pub const ENCODED_LEN: usize = 20;

    /// Builds a descriptor from the values that a C program exchanges. `key` is the `rkey`.
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `rkey`.
    #[inline]
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Returns a part of the region. The peer chose the length, so a range beyond it is an error
    /// rather than a panic.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let narrow = |bound: Bound<&u64>| bound.map(|at| *at as usize);
        let range = (narrow(range.start_bound()), narrow(range.end_bound()));
        let part = within(range, self.len as usize);
        let part = part.ok_or(Error::invalid(
            "the range",
            "is not within the remote region",
        ))?;
        Ok(Self {
            address: self.address.wrapping_add(part.start as u64),
            len: part.len() as u64,
            key: self.key,
        })
    }

    /// Encodes the address, the length and the key, each in big-endian order.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Reads what [`RemoteRegion::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        const NAME: &str = "the remote region";
        let bytes: [u8; Self::ENCODED_LEN] = exactly(NAME, bytes)?;
        Ok(Self {
            address: u64::from_be_bytes(exactly(NAME, &bytes[..8])?),
            len: u64::from_be_bytes(exactly(NAME, &bytes[8..16])?),
            key: u32::from_be_bytes(exactly(NAME, &bytes[16..])?),
        })
    }
}

text_forms!(RemoteRegion, "the remote region");
