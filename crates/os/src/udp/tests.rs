//! Tests with several members in one process, on loopback. A member that is not served behaves as if
//! its process were stopped.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use super::member::JoinError;
use super::*;
use softverbs_model::{Qpn, QpnBlock};
use softverbs_roce::IpUdpHeader;

/// An address that no other test uses: all of 127/8 is loopback.
fn address() -> SocketAddr {
    let ip = Ipv4Addr::from_bits(0x7f80_0001 | crate::random() as u32 & 0x7f_fffe);
    (ip, 14_791).into()
}

struct TestMember {
    member: PortMember,
    block: u16,
    direct: Vec<Vec<u8>>,
    forwarded: Vec<Vec<u8>>,
}

impl TestMember {
    fn join(address: SocketAddr, block: u16) -> Self {
        let mut process = Self {
            member: PortMember::join(address, "test", [Addressee::block(QpnBlock(block))]).unwrap(),
            block,
            direct: Vec::new(),
            forwarded: Vec::new(),
        };

        process.serve();
        process
    }

    fn serve(&mut self) {
        let forwarded = self.member.process_events().into_iter();
        self.forwarded.extend(forwarded.map(|(_, bytes)| bytes));
        let (socket, mut receive_buffer) = (self.member.socket().clone(), ReceiveBuffer::default());
        while let Some(batch) = socket.receive(&mut receive_buffer) {
            for (envelope, datagram) in batch.datagrams() {
                if !self.member.intercept(&envelope, datagram) {
                    self.direct.push(datagram.to_vec());
                }
            }
        }
    }

    fn serve_until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while !done(self) {
            assert!(Instant::now() < deadline, "{:#?}", self.member);
            std::thread::sleep(Duration::from_millis(1));
            self.serve();
        }
    }

    /// Sends `datagram` until it reaches this process directly, while no other is served.
    fn gets(&mut self, datagram: &[u8]) {
        self.direct.clear();
        let address = self.member.socket().local();
        self.serve_until(|process| {
            send(address, datagram);
            process.direct.iter().any(|got| got == datagram)
        });
    }

    fn gets_its_block(&mut self) {
        self.serve_until(|process| process.member.deadline().is_none());
        self.gets_each(&to_qp(QpnBlock(self.block).qpn(5)));
    }

    /// Checks that `datagram` reaches this process from many source ports, so that the kernel's hashing
    /// cannot pass for steering.
    fn gets_each(&mut self, datagram: &[u8]) {
        self.direct.clear();
        (0..20).for_each(|_| send(self.member.socket().local(), datagram));
        self.serve_until(|process| process.direct.len() == 20);
    }
}

fn send(address: SocketAddr, datagram: &[u8]) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(datagram, address).unwrap();
}

fn to_qp(qpn: Qpn) -> Vec<u8> {
    let mut datagram = vec![0; 280];
    datagram[4..8].copy_from_slice(&qpn.get().to_be_bytes());
    datagram
}

fn mad(attribute: u8, at: usize, word: u32) -> Vec<u8> {
    let mut datagram = to_qp(Qpn::new(1));
    datagram[37] = attribute;
    datagram[44 + at..][..4].copy_from_slice(&word.to_be_bytes());
    datagram
}

#[test]
fn a_member_is_served_while_all_others_stop_or_leave() {
    let address = address();
    let [first, mut stopped, mut last] = [7, 8, 9].map(|block| TestMember::join(address, block));
    last.gets_its_block();
    // The last socket moves into the first one's place.
    drop(first);
    last.serve();
    last.gets_its_block();
    TestMember::join(address, 10).gets_its_block();

    let held = to_qp(QpnBlock(8).qpn(0));
    send(address, &held);
    stopped.serve_until(|process| process.direct.len() == 1);
    assert_eq!(stopped.direct, [held]);
}

#[test]
fn management_datagrams_and_single_qps_find_their_claimant() {
    let address = address();
    let [mut owner, mut other] = [300, 301].map(|block| TestMember::join(address, block));
    let foreign = QpnBlock(301).qpn(9);
    other.member.claim(&[Addressee::qp(foreign)]).unwrap();
    let claims = [Addressee::service(0x0106_1234), Addressee::qp(foreign)];
    owner.member.claim(&claims).unwrap();
    other
        .member
        .claim(&[Addressee::service(0x0106_4321)])
        .unwrap();
    for datagram in [
        mad(0x10, 12, 0x0106_1234),
        mad(0x17, 12, 0x0106_1234),
        mad(0x13, 4, 300 << 23 | 77),
        mad(0x18, 0, 300 << 23 | 77),
        to_qp(foreign),
    ] {
        owner.gets_each(&datagram);
    }
}

#[test]
fn a_request_that_nobody_claims_gets_past_stopped_members() {
    let address = address();
    for process in [1, 2, 3]
        .map(|block| TestMember::join(address, block))
        .iter_mut()
    {
        process.gets(&mad(0x10, 12, 0x0106_9999));
    }
}

#[test]
fn a_stray_datagram_is_forwarded() {
    let address = address();
    let [mut first, mut second] = [1, 2].map(|block| TestMember::join(address, block));
    let stray = to_qp(QpnBlock(1).qpn(0));
    assert!(
        second
            .member
            .intercept(&IpUdpHeader::new(address, address), &stray)
    );
    first.serve();
    assert_eq!(first.forwarded, [stray]);
}

#[test]
fn a_port_that_others_hold_is_refused_with_the_cause() {
    let (shared, private) = (address(), address());
    let _held = (PortMember::join(shared, "a", []), UdpSocket::bind(private));
    assert_eq!(
        PortMember::join(shared, "b", []).err(),
        Some(JoinError::OtherFabric)
    );
    assert_eq!(
        PortMember::join(private, "a", []).err(),
        Some(JoinError::Taken)
    );
}

#[test]
fn batches_arrive_with_their_icrcs_with_or_without_segmentation() {
    for segmenting in [true, false] {
        let [from, to] = [(); 2].map(|()| Socket::unicast(address()).unwrap());
        to.show_headers();
        if !segmenting {
            from.stop_segmenting();
        }
        let envelope = IpUdpHeader {
            traffic_class: 0x68,
            ..IpUdpHeader::new(from.local(), to.local())
        };
        let lengths = [1000, 1000, 1000, 40, 1000, 2000, 20];
        let (mut send_batch, mut calls) = (SendBatch::default(), 0);
        for len in lengths {
            if !send_batch.takes(&envelope, len) {
                send_batch.flush(&from, |_| calls += 1).unwrap();
            }
            send_batch
                .push(&envelope, len, |_| Ok::<_, ()>(()))
                .unwrap();
        }
        send_batch.flush(&from, |_| calls += 1).unwrap();
        assert_eq!(calls, if segmenting { 3 } else { 7 });

        let (mut receive_buffer, mut received) = (ReceiveBuffer::default(), Vec::new());
        let deadline = Instant::now() + Duration::from_secs(20);
        while received.len() < lengths.len() && Instant::now() < deadline {
            for (seen, datagram) in to
                .receive(&mut receive_buffer)
                .into_iter()
                .flat_map(DatagramBatch::datagrams)
            {
                assert_eq!(
                    seen.verify_icrc(datagram).map(|it| it.traffic_class),
                    Some(0x68)
                );
                received.push(datagram.len());
            }
        }
        assert_eq!(received, lengths);
    }
}

#[test]
fn a_datagram_to_a_closed_port_comes_back_and_costs_no_other() {
    let (from, closed) = (Socket::for_sending(address()).unwrap(), address());
    let open = UdpSocket::bind(address()).unwrap();
    open.set_read_timeout(Some(Duration::from_secs(20)))
        .unwrap();
    for (to, bytes) in [(closed, b"lost"), (open.local_addr().unwrap(), b"next")] {
        from.send(&IpUdpHeader::new(from.local(), to), bytes, 4)
            .unwrap();
    }
    let mut buffer = [0; 64];
    assert_eq!(open.recv(&mut buffer).unwrap(), 4);
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(bounced) = from.bounced(&mut buffer) {
            return assert_eq!(bounced, (closed, &b"lost"[..]));
        }
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(1));
    }
}
