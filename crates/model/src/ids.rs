//! Newtypes for the identifiers of the verbs: QP numbers, PSNs, keys, GIDs and MTUs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MASK_24: u32 = 0xff_ffff;

/// A range of QP numbers that one process, or one XRC domain, has claimed on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpnBlock(pub u16);

impl QpnBlock {
    /// How many QP numbers a block holds.
    pub const SIZE: u32 = 1 << 15;
    /// How many blocks can be claimed. They count from 1: block 0 holds the special QPs.
    pub const COUNT: u16 = 511;

    pub fn all() -> impl Iterator<Item = Self> {
        (1..=Self::COUNT).map(Self)
    }

    pub fn qpn(self, index: u32) -> Qpn {
        Qpn::new(u32::from(self.0) * Self::SIZE + index)
    }
}

/// A 24-bit queue pair number. XRC SRQs are numbered the same way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits, as the wire does.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    pub const fn block(self) -> QpnBlock {
        QpnBlock((self.0 / QpnBlock::SIZE) as u16)
    }

    /// The number's index within its block.
    pub const fn index(self) -> u32 {
        self.0 % QpnBlock::SIZE
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A 24-bit packet sequence number, which wraps around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits, as the kernel does.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    /// The number that comes `packets` later.
    pub const fn after(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// An lkey or an rkey: a 24-bit index of an MR or MW, followed by an 8-bit tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, zerocopy::FromBytes)]
#[repr(transparent)]
pub struct Key(pub u32);

impl Key {
    pub const fn new(id: u32, tag: u8) -> Self {
        Self(id << 8 | tag as u32)
    }

    pub const fn id(self) -> u32 {
        self.0 >> 8
    }

    /// The key with the same index and the next tag, as `ibv_inc_rkey` returns.
    pub const fn next(self) -> Self {
        Self::new(self.id(), (self.0 as u8).wrapping_add(1))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A port's global identifier. Under RoCE it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// `fe80::` followed by a GUID.
    pub fn link_local(guid: u64) -> Self {
        Self((0xfe80 << 112 | u128::from(guid)).to_be_bytes())
    }

    pub fn is_multicast(self) -> bool {
        self.ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

numbered! {
    /// The most payload that one packet carries.
    #[derive(Default)]
    pub enum Mtu {
        #[default]
        B256 = 1 => "256",
        B512 = 2 => "512",
        B1024 = 3 => "1024",
        B2048 = 4 => "2048",
        B4096 = 5 => "4096",
    }
}

impl Mtu {
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// How many packets carry `len` bytes. An empty message still takes one.
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_wrap_at_24_bits() {
        assert_eq!(Psn::new(0xff_fffe).after(3), Psn::new(1));
    }

    #[test]
    fn a_qp_number_splits_into_block_and_index() {
        let qpn = QpnBlock(QpnBlock::COUNT).qpn(7);
        assert_eq!((qpn.block(), qpn.index()), (QpnBlock(QpnBlock::COUNT), 7));
    }

    #[test]
    fn packets_round_up_and_an_empty_message_takes_one() {
        let packets = [0, 1, 1024, 1025, 1 << 31].map(|len| Mtu::B1024.packets(len));
        assert_eq!(packets, [1, 1, 1, 2, 1 << 21]);
    }

    #[test]
    fn a_tag_wraps_without_touching_the_id() {
        assert_eq!(Key(0x1234_56ff).next(), Key(0x1234_5600));
    }
}
