//! The pcap file format, with raw IP packets as its records.

use std::time::Duration;

use super::IpUdpHeader;

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const VERSION: [u16; 2] = [2, 4];
const SNAPSHOT_LEN: u32 = 0xffff;
const LINKTYPE_RAW: u32 = 101;

/// The bytes that begin a capture.
pub fn file_header() -> Vec<u8> {
    let mut header = MAGIC_NANOSECONDS.to_le_bytes().to_vec();
    header.extend(VERSION.map(u16::to_le_bytes).as_flattened());
    let fields = [0, 0, SNAPSHOT_LEN, LINKTYPE_RAW];
    header.extend(fields.map(u32::to_le_bytes).as_flattened());
    header
}

/// Appends the record of a datagram. `time` counts from the Unix epoch.
pub fn append_record(file: &mut Vec<u8>, time: Duration, ip_udp: &IpUdpHeader, datagram: &[u8]) {
    let headers = ip_udp.headers(datagram.len());
    let length = (headers.len() + datagram.len()) as u32;
    let fields = [time.as_secs() as u32, time.subsec_nanos(), length, length];
    file.extend(fields.map(u32::to_le_bytes).as_flattened());
    file.extend(headers);
    file.extend(datagram);
}
