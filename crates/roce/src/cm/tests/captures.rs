//! Tests of the messages against captures of those that Linux sent.

use std::fs::File;
use std::time::Instant;

use pcap_file::pcap::PcapReader;
use proptest::prelude::*;

use crate::cm::mad::MadError;
use crate::cm::*;
use softverbs_model::{Psn, Qpn};

/// The management datagrams of a capture of IPv4 over Ethernet.
fn captured(name: &str) -> Vec<Vec<u8>> {
    const BTH: usize = 14 + 20 + 8;
    const PAYLOAD: usize = BTH + 12 + 8;
    let path = format!("{}/tests/pcaps/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let mut mads = Vec::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap().data;
        if frame[BTH + 5..BTH + 8] == [0, 0, 1] {
            mads.push(frame[PAYLOAD..frame.len() - 4].to_vec());
        }
    }
    mads
}

fn parsed(name: &str) -> Vec<Mad> {
    captured(name)
        .iter()
        .map(|bytes| Mad::parse(bytes).unwrap())
        .collect()
}

#[test]
fn the_kernels_messages_are_rebuilt_byte_for_byte() {
    let mads = ["cm-reject", "rping", "ucmatose", "udaddy-sidr"]
        .map(captured)
        .concat();
    assert_eq!(mads.len(), 14);
    for bytes in mads {
        assert_eq!(Mad::parse(&bytes).unwrap().encode()[..], bytes);
    }
}

#[test]
fn a_request_says_what_wireshark_reads_in_it() {
    let message = parsed("rping").remove(0).message;
    let (call, data) = IpCmHeader::parse(&message).unwrap();
    assert_eq!(call.space, PortSpace::Tcp);
    assert_eq!(call.source.to_string(), "10.77.0.3:53942");
    assert_eq!(call.destination.to_string(), "10.77.0.2:7174");
    assert_eq!(data, [0; 56]);

    let CmMessage::Req(request) = &message else {
        panic!("{message:?}")
    };
    assert_eq!(call.private_data(&[]), Some(request.private));
    assert_eq!(call.service(), request.service);
    assert_eq!(
        (request.qpn, request.starting_psn),
        (Qpn::new(0x11), Psn::new(0xb1_3503))
    );
    assert_eq!(
        (request.responder_resources, request.initiator_depth),
        (1, 1)
    );
    assert_eq!(
        (request.retry_count, request.rnr_retry_count, request.mtu),
        (7, 7, 3)
    );
    assert_eq!(
        (request.remote_response_timeout, request.max_retries),
        (20, 15)
    );
    assert_eq!((request.path.hop_limit, request.path.ack_timeout), (64, 19));
    assert_eq!(request.transport, CmTransportType::RC);
}

#[test]
fn a_port_without_a_listener_is_refused_as_the_kernel_refuses_it() {
    let request = parsed("cm-reject").remove(0);
    assert_eq!(
        request.rejection().unwrap().encode()[..],
        captured("cm-reject")[1]
    );
}

#[test]
fn the_passive_end_answers_as_the_kernel_did() {
    let [request, reply, ready, disconnect, disconnected] = parsed("rping").try_into().unwrap();
    let CmMessage::Rep(terms) = reply.message.clone() else {
        panic!("{reply:?}")
    };
    let (id, now) = (terms.ids.local, Instant::now());
    let mut machine = CmStateMachine::new(terms.guid, id.0..=id.0, 0);

    machine.receive(now, (), request.clone());
    machine
        .accept(
            now,
            id,
            CmRep {
                ids: Default::default(),
                guid: 0,
                ..terms
            },
            0,
        )
        .unwrap();
    machine.receive(now, (), ready);
    machine.receive(now, (), disconnect);
    machine.disconnect(now, id).unwrap();

    let outputs: Vec<_> = std::iter::from_fn(|| machine.next_output()).collect();
    let expected = [
        CmOutput::Request(id, (), request),
        CmOutput::Send((), reply),
        CmOutput::Event(id, CmProtocolEvent::Established),
        CmOutput::Event(id, CmProtocolEvent::Disconnected),
        CmOutput::Send((), disconnected),
    ];
    assert_eq!(outputs, expected);
}

#[test]
fn an_ipv6_call_carries_as_much_data_as_fits() {
    let call = IpCmHeader {
        space: PortSpace::Udp,
        source: "[2001:db8::1]:4000".parse().unwrap(),
        destination: "[2001:db8::2]:7".parse().unwrap(),
    };
    let private = call.private_data(&[9; 180]).unwrap();
    let lookup = CmMessage::SidrReq(SidrReq {
        service: call.service(),
        private,
        ..Default::default()
    });
    assert_eq!(IpCmHeader::parse(&lookup), Some((call, &[9; 180][..])));
    assert_eq!(call.private_data::<216>(&[9; 181]), None);
}

#[test]
fn other_datagrams_are_refused_with_their_cause() {
    let good = captured("rping").remove(0);
    let with = |at: usize, value| {
        let mut bytes = good.clone();
        bytes[at] = value;
        Mad::parse(&bytes)
    };
    assert_eq!(Mad::parse(&good[1..]), Err(MadError::Length(255)));
    assert_eq!(with(1, 3), Err(MadError::Class([1, 3, 2, 3])));
    assert_eq!(with(17, 0x19), Err(MadError::Attribute(0x19)));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_body_survives_encoding(attribute in 0x10..=0x18u8, mut bytes in any::<[u8; 256]>()) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        let mad = Mad::parse(&bytes).unwrap();
        prop_assert_eq!(Mad::parse(&mad.encode()), Ok(mad));
    }
}
