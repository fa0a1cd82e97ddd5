//! Any datagram gets a verdict, and what parses survives encoding.

#![no_main]

use softverbs_roce::IpUdpHeader;
use softverbs_roce::packet::Packet;

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    let address = ([192, 0, 2, 1], 4791).into();
    let envelope = IpUdpHeader::new(address, address);
    if let Some(sent) = envelope.verify_icrc(datagram) {
        let mut sealed = datagram.to_vec();
        sent.write_icrc(&mut sealed);
        assert_eq!(sealed, datagram);
    }
    if let Ok(packet) = Packet::parse(datagram) {
        assert_eq!(Packet::parse(&packet.to_vec()), Ok(packet));
    }
});
