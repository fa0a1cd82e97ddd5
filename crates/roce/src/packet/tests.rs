use std::fs::{self, File};
use std::net::SocketAddr;

use pcap_file::pcap::PcapReader;
use proptest::collection::vec;
use proptest::prelude::*;

use super::decode::Malformed;
use super::*;
use crate::IpUdpHeader;

/// The IP packets of all the captures of kernel Soft-RoCE.
fn kernel_packets() -> Vec<Vec<u8>> {
    const ETHERNET_LEN: usize = 14;
    let mut packets = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pcaps")).unwrap() {
        let mut reader = PcapReader::new(File::open(entry.unwrap().path()).unwrap()).unwrap();
        while let Some(frame) = reader.next_packet() {
            packets.push(frame.unwrap().data[ETHERNET_LEN..].to_vec());
        }
    }
    packets
}

#[test]
fn the_kernels_packets_are_rebuilt_byte_for_byte() {
    let packets = kernel_packets();
    assert_eq!(packets.len(), 166);
    for ip in packets {
        let address = |at: usize, port: usize| {
            let octets: [u8; 4] = ip[at..at + 4].try_into().unwrap();
            SocketAddr::from((octets, u16::from_be_bytes([ip[port], ip[port + 1]])))
        };
        // Use only what a UDP socket reveals, which excludes the identification.
        let seen = IpUdpHeader {
            traffic_class: ip[1],
            hop_limit: ip[8],
            ..IpUdpHeader::new(address(12, 20), address(16, 22))
        };
        let ip_udp = seen.verify_icrc(&ip[28..]).expect("the ICRC is right");
        let packet = Packet::parse(&ip[28..]).unwrap();
        assert!(!matches!(packet.header.operation, PacketOp::Reserved(_)));

        let mut datagram = packet.to_vec();
        ip_udp.write_icrc(&mut datagram);
        let rebuilt = [&ip_udp.headers(datagram.len())[..], &datagram].concat();
        assert_eq!(rebuilt, ip, "{:?}", packet.header);
    }
}

/// The length of the extended headers of each defined opcode.
fn extended_header_len(opcode: u8) -> Option<usize> {
    let rc = |code| match code {
        0 | 1 | 2 | 4 | 7 | 8 | 14 => Some(0),
        3 | 5 | 9 | 13 | 15 | 16 | 17 | 22 | 23 => Some(4),
        18 => Some(12),
        6 | 10 | 12 | 29 => Some(16),
        11 | 28 => Some(20),
        19 | 20 => Some(28),
        _ => None,
    };
    match (opcode >> 5, opcode & 31) {
        (0, code) | (1, code @ 0..=11) | (5, code @ 13..=18) => rc(code),
        (3, code @ (4 | 5)) => rc(code).map(|length| length + 8),
        (4, 1) => Some(0),
        (5, code) => rc(code).map(|length| length + 4),
        _ => None,
    }
}

#[test]
fn each_opcode_has_its_headers_and_needs_them_all() {
    for opcode in 0..=u8::MAX {
        let mut datagram = [0; 64];
        datagram[0] = opcode;
        let parsed = Packet::parse(&datagram);
        let Some(extended) = extended_header_len(opcode) else {
            let operation = parsed.map(|packet| packet.header.operation);
            assert!(
                operation == Ok(PacketOp::Reserved(opcode & 31))
                    || operation == Err(Malformed::Service(opcode)),
                "{opcode:#x}: {operation:?}"
            );
            continue;
        };
        let shortest = BTH_LEN + extended + ICRC_LEN;
        assert_eq!(parsed.unwrap().payload.len(), 64 - shortest, "{opcode:#x}");
        assert_eq!(parsed.unwrap().to_vec(), datagram, "{opcode:#x}");
        for length in (0..shortest).step_by(4) {
            assert_eq!(Packet::parse(&datagram[..length]), Err(Malformed::Short));
        }
    }
}

#[test]
fn a_bad_packet_says_what_is_wrong() {
    let changed = |at: usize, byte| {
        let mut ack = [0; 20];
        (ack[0], ack[at]) = (0x11, byte);
        Packet::parse(&ack).unwrap_err()
    };
    assert_eq!(changed(0, 0x82), Malformed::Service(0x82));
    assert_eq!(changed(1, 0x01), Malformed::Version(1));
    assert_eq!(changed(1, 0x30), Malformed::Short);
    assert_eq!(changed(12, 0x40), Malformed::Syndrome(0x40));
    assert_eq!(Packet::parse(&[0; 21]), Err(Malformed::Unaligned));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, ..crate::seeded() })]

    #[test]
    fn what_parses_survives_encoding(words in vec(any::<[u8; 4]>(), 1..20)) {
        let mut datagram = words.concat();
        datagram[1] &= 0xf0;
        if let Ok(packet) = Packet::parse(&datagram) {
            let encoded = packet.to_vec();
            prop_assert_eq!(encoded.len(), datagram.len());
            prop_assert_eq!(Packet::parse(&encoded), Ok(packet));
        }
    }
}
