//! The IP and UDP headers around a packet, and the invariant CRC that covers parts of them.
//!
//! The ICRC covers the IPv4 identification field, which a UDP socket can neither set nor read. The
//! sender predicts it: on an unconnected socket with "don't fragment" set, Linux numbers the
//! segments of each call from 0. The receiver solves the CRC for it, which leaves 16 bits to detect
//! errors.

use std::net::{IpAddr, SocketAddr};

use arrayvec::ArrayVec;

use super::packet::{BTH_LEN, ICRC_LEN};
use softverbs_model::Gid;
use softverbs_model::grh::{self, DONT_FRAGMENT, Grh};

const LRH_LEN: usize = 8;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
/// A packet up to this long is copied after the masked headers, so that the CRC takes one pass.
const SHORT: usize = 72;

/// An IP header and a UDP header.
pub type Headers = ArrayVec<u8, { IPV6_LEN + UDP_LEN }>;

/// What is known of a datagram's IP and UDP headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpUdpHeader {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Used only with IPv6.
    pub flow_label: u32,
    /// Used only with IPv4.
    pub identification: u16,
}

impl IpUdpHeader {
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source,
            destination,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            identification: 0,
        }
    }

    /// Writes the ICRC into the last four bytes of a datagram, which must also hold at least a BTH.
    pub fn write_icrc(&self, datagram: &mut [u8]) {
        let icrc = self.icrc(datagram);
        let end = datagram.len() - ICRC_LEN;
        datagram[end..].copy_from_slice(&icrc.to_le_bytes());
    }

    /// Checks a datagram's ICRC, and returns this header with the identification that the ICRC
    /// implies. `self.identification` is a guess, which saves a little work when it is right.
    pub fn verify_icrc(mut self, datagram: &[u8]) -> Option<Self> {
        let (covered, icrc) = datagram.split_last_chunk()?;
        if covered.len() < BTH_LEN || datagram.len() > usize::from(u16::MAX) - UDP_LEN {
            return None;
        }
        let difference = u32::from_le_bytes(*icrc) ^ self.icrc(datagram);
        if difference == 0 {
            return Some(self);
        }
        if self.source.is_ipv6() {
            return None;
        }
        // The CRC is linear, so `difference` is the XOR of the two identifications, shifted through
        // all the bytes from that field on. Undoing the shift must leave only 16 bits.
        let distance = IPV4_LEN - 4 + UDP_LEN + covered.len();
        let field = u16::try_from(crc::rewind(difference, distance)).ok()?;
        self.identification ^= field.swap_bytes();
        Some(self)
    }

    /// The headers as they are on the wire, with no UDP checksum.
    pub fn headers(&self, datagram_len: usize) -> Headers {
        let udp_len = (UDP_LEN + datagram_len) as u16;
        let ip = Grh {
            source: self.source.ip().into(),
            destination: self.destination.ip().into(),
            traffic_class: self.traffic_class,
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
        };
        let mut headers = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                Headers::from_iter(ip.ipv4(from, to, self.identification, udp_len))
            }
            _ => Headers::from_iter(ip.ipv6(grh::UDP, udp_len)),
        };
        let udp = [self.source.port(), self.destination.port(), udp_len, 0];
        headers.extend(udp.into_iter().flat_map(u16::to_be_bytes));
        headers
    }

    /// Computes the ICRC as Linux's `rxe_icrc_hdr` does: the absent local route header, and each
    /// field that a router may change, count as all ones.
    fn icrc(&self, datagram: &[u8]) -> u32 {
        const UDP: usize = LRH_LEN + IPV6_LEN;
        const BTH: usize = UDP + UDP_LEN;
        let mut masked = [0xff; BTH + SHORT];
        let udp_len = (UDP_LEN + datagram.len()) as u16;
        let mut put = |at: usize, bytes: &[u8]| masked[at..][..bytes.len()].copy_from_slice(bytes);
        let ip_len = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                const IP: usize = UDP - IPV4_LEN;
                put(IP, &[0x45]);
                put(IP + 2, &udp_len.wrapping_add(IPV4_LEN as u16).to_be_bytes());
                put(IP + 4, &self.identification.to_be_bytes());
                put(IP + 6, &[DONT_FRAGMENT, 0, 0xff, grh::UDP]);
                put(IP + 12, &source.octets());
                put(IP + 16, &destination.octets());
                IPV4_LEN
            }
            (source, destination) => {
                const IP: usize = UDP - IPV6_LEN;
                put(IP, &[0x6f]);
                put(IP + 4, &udp_len.to_be_bytes());
                put(IP + 6, &[grh::UDP]);
                put(IP + 8, &Gid::from(source).0);
                put(IP + 24, &Gid::from(destination).0);
                IPV6_LEN
            }
        };
        put(UDP, &self.source.port().to_be_bytes());
        put(UDP + 2, &self.destination.port().to_be_bytes());
        put(UDP + 4, &udp_len.to_be_bytes());
        let covered = &datagram[..datagram.len() - ICRC_LEN];
        let (front, rest) = covered.split_at(match covered.len() {
            len @ ..=SHORT => len,
            _ => BTH_LEN,
        });
        put(BTH, front);
        put(BTH + 4, &[0xff]);

        let mut crc = crc32fast::Hasher::new();
        crc.update(&masked[UDP - ip_len - LRH_LEN..BTH + front.len()]);
        if !rest.is_empty() {
            crc.update(rest);
        }
        crc.finalize()
    }
}

/// Arithmetic modulo the CRC-32 polynomial, in the CRC's own bit order: bit 31 is x⁰.
mod crc {
    const POLYNOMIAL: u32 = 0xedb8_8320;
    const ONE: u32 = 1 << 31;
    /// x⁻¹: the register value that one step of the CRC turns into [`ONE`].
    const INVERSE_X: u32 = POLYNOMIAL << 1 | 1;

    /// The factors that undo a shift by `i` bytes, and by `256 × i` bytes.
    static BACK: [[u32; 257]; 2] = {
        let byte = powers(INVERSE_X)[8];
        let near = powers(byte);
        [near, powers(near[256])]
    };

    /// The register value that becomes `register` after `bytes` zero bytes are processed.
    pub fn rewind(register: u32, bytes: usize) -> u32 {
        let near = multiply(register, BACK[0][bytes % 256]);
        multiply(near, BACK[1][bytes / 256])
    }

    const fn powers(base: u32) -> [u32; 257] {
        let mut powers = [ONE; 257];
        let mut i = 1;
        while i < powers.len() {
            powers[i] = multiply(powers[i - 1], base);
            i += 1;
        }
        powers
    }

    const fn multiply(mut a: u32, mut b: u32) -> u32 {
        let mut product = 0;
        while a != 0 {
            product ^= b * (a >> 31);
            a <<= 1;
            b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
        }
        product
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn between(source: &str, destination: &str) -> IpUdpHeader {
        IpUdpHeader::new(source.parse().unwrap(), destination.parse().unwrap())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_receiver_finds_any_identification(
            identification: u16,
            guess: u16,
            mut datagram in vec(any::<u8>(), 16..4200),
        ) {
            let ip_udp = between("10.0.0.1:49152", "10.0.0.2:4791");
            let sent = IpUdpHeader { identification, ..ip_udp };
            sent.write_icrc(&mut datagram);
            let guessed = IpUdpHeader { identification: guess, ..ip_udp };
            prop_assert_eq!(guessed.verify_icrc(&datagram), Some(sent));
        }

        #[test]
        fn a_changed_bit_is_noticed(
            ipv6: bool,
            bit in 40..8 * 64_usize,
            mut datagram in vec(any::<u8>(), 64),
        ) {
            let ip_udp = match ipv6 {
                true => between("[fd00::1]:4791", "[fd00::2]:4791"),
                false => between("10.0.0.1:4791", "10.0.0.2:4791"),
            };
            ip_udp.write_icrc(&mut datagram);
            datagram[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(ip_udp.verify_icrc(&datagram), None);
        }
    }

    #[test]
    fn what_routers_change_is_not_covered() {
        for sent in [
            between("10.0.0.1:4791", "10.0.0.2:4791"),
            between("[fd00::1]:4791", "[fd00::2]:4791"),
        ] {
            let mut datagram = [7; 32];
            sent.write_icrc(&mut datagram);
            datagram[4] ^= 0xc0;
            let routed = IpUdpHeader {
                traffic_class: 3,
                hop_limit: 9,
                flow_label: 0x12345,
                ..sent
            };
            assert_eq!(routed.verify_icrc(&datagram), Some(routed));
        }
    }

    #[test]
    fn datagrams_of_any_length_get_a_verdict() {
        let ip_udp = between("10.0.0.1:4791", "10.0.0.2:4791");
        for length in (0..20).chain(65_500..65_540) {
            assert_eq!(ip_udp.verify_icrc(&vec![1; length]), None, "{length} bytes");
        }
    }
}
