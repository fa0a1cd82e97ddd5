//! Connecting by address.

use std::thread;

use softverbs::*;

use crate::rig::*;

#[test]
fn queue_pairs_exchange_private_data_and_a_hang_up_flushes_the_peer() {
    let rig = Rig::new();
    let ((listener, address), mut client, mut server) = (rig.listen(), rig.end(), rig.end());
    thread::scope(|scope| {
        scope.spawn(|| {
            let request = listener.next_request(PATIENCE).unwrap();
            assert!(request.private_data().starts_with(b"hello\0"));
            assert_eq!(request.peer_addr().ip(), address.ip());
            server.qp.post_receive(rig.room(8)).unwrap();
            request.accept(&mut server.qp, b"welcome").unwrap();
            server.qp.wait_connected(PATIENCE).unwrap();
        });
        assert!(
            client
                .qp
                .connect_to(address, b"hello", PATIENCE)
                .unwrap()
                .starts_with(b"welcome\0")
        );
    });
    assert_eq!(client.qp.peer_addr(), Some(address));
    let region = rig.pd.shared_region(8, Access::ATOMIC).unwrap();
    assert_eq!(
        client
            .run(Request::fetch_add(region.remote(), 2))
            .previous_value(),
        Some(0)
    );
    assert_eq!(
        server
            .run(Request::fetch_add(region.remote(), 2))
            .previous_value(),
        Some(2)
    );
    drop(client);
    assert_eq!(server.next().status(), Status::Flushed);
}

#[test]
fn a_refused_queue_pair_can_try_again() {
    let rig = Rig::new();
    let ((listener, address), mut client, mut server) = (rig.listen(), rig.end(), rig.end());
    client.qp.post_receive(rig.room(8)).unwrap();
    let vacant = rig.listen().1;
    let refusal = client.qp.connect_to(vacant, &[], PATIENCE).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "the connection was refused: nobody listens there"
    );
    assert_eq!(client.qp.peer_addr(), None);
    assert_eq!(
        blamed(client.qp.connect_to(address, &[0; 57], PATIENCE)),
        "private_data"
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            listener
                .next_request(PATIENCE)
                .unwrap()
                .reject(b"not now")
                .unwrap();
            drop(listener.next_request(PATIENCE).unwrap());
            listener
                .next_request(PATIENCE)
                .unwrap()
                .accept(&mut server.qp, &[])
                .unwrap();
        });
        let mut call = || client.qp.connect_to(address, &[], PATIENCE);
        assert!(
            matches!(call(), Err(Error::Rejected { reason: 28, private_data, .. }) if private_data.starts_with(b"not now"))
        );
        assert!(matches!(call(), Err(Error::Rejected { .. })));
        call().unwrap();
    });
    server.qp.post(Request::send(b"at last")).unwrap();
    assert_eq!(client.done().bytes(), b"at last");
}

#[test]
fn a_refused_queue_pair_can_be_connected_by_hand() {
    let rig = Rig::new();
    let (mut a, mut b, vacant) = (rig.end(), rig.end(), rig.listen().1);
    a.qp.connect_to(vacant, &[], PATIENCE).unwrap_err();
    connect(&mut a.qp, &mut b.qp);
    assert_eq!(a.qp.wait_connected(MOMENT), Err(Error::NotConnected));
    b.qp.post_receive(rig.room(4)).unwrap();
    a.qp.post(Request::send(b"here")).unwrap();
    assert_eq!(b.done().bytes(), b"here");
}

#[test]
fn a_caller_that_gives_up_does_not_stop_the_listener() {
    let rig = Rig::new();
    let (listener, address) = rig.listen();
    let impatient = ConnectionOptions::new()
        .timeout(MOMENT)
        .connect(&rig.pd, address);
    assert_eq!(impatient.unwrap_err(), Error::TimedOut);
    thread::scope(|scope| {
        scope.spawn(|| {
            Connection::connect(&rig.pd, address)
                .unwrap()
                .send(b"patient")
                .unwrap()
        });
        // The first may be accepted before its end is known, and then has no message.
        while listener.accept(PATIENCE).unwrap().receive(&mut [0; 8]) != Ok(Some(b"patient")) {}
    });
}

#[test]
fn a_port_has_one_listener() {
    let rig = Rig::new();
    let (_listener, address) = rig.listen();
    let error = std::io::Error::from(Listener::bind(&rig.pd, address).unwrap_err());
    assert!(
        matches!(
            error.kind(),
            std::io::ErrorKind::AddrInUse | std::io::ErrorKind::AddrNotAvailable
        ),
        "{error}"
    );
}

#[test]
fn messages_arrive_whole_and_in_order_and_then_the_end() {
    let rig = Rig::new();
    let [mut client, mut server] =
        rig.connections(&ConnectionOptions::new().depth(2).max_message(3000));
    assert_eq!(blamed(client.send(&[0; 3001])), "max_message");
    let lengths = (0..=3000).step_by(100);
    thread::scope(|scope| {
        scope.spawn(|| {
            lengths
                .clone()
                .for_each(|len| client.send(&pattern(len)).unwrap());
            client.flush().unwrap();
            drop(client);
        });
        let mut room = [0; 3000];
        for len in lengths.clone() {
            if len > 0 {
                assert_eq!(
                    blamed(server.receive(&mut room[..len - 1])),
                    "the length of the message"
                );
            }
            assert_eq!(server.receive(&mut room).unwrap().unwrap(), pattern(len));
        }
        assert_eq!(
            (server.receive(&mut room), server.receive(&mut [])),
            (Ok(None), Ok(None))
        );
    });
    assert_eq!(server.send(b"too late"), Err(Error::Disconnected));
}

#[test]
fn a_connection_reads_and_writes_more_than_its_buffers_hold() {
    let rig = Rig::new();
    let [mut client, mut server] =
        rig.connections(&ConnectionOptions::new().depth(3).max_message(1000));
    let region = rig
        .pd
        .shared_region(10_500, Access::READ | Access::WRITE)
        .unwrap();
    client.write(region.remote(), &pattern(10_500)).unwrap();
    client.flush().unwrap();
    assert_eq!(contents(&region), pattern(10_500));
    let mut copy = vec![0; 10_499];
    server
        .read(region.remote().slice(1..).unwrap(), &mut copy)
        .unwrap();
    assert_eq!(copy, pattern(10_500)[1..]);
}

#[test]
fn a_connection_is_usable_after_a_time_out_and_keeps_the_cause_of_a_failure() {
    let rig = Rig::new();
    let [mut client, mut server] = rig.connections(&ConnectionOptions::new());
    server.set_timeout(MOMENT);
    assert_eq!(server.receive(&mut []), Err(Error::TimedOut));
    server.set_timeout(PATIENCE);
    client.send(b"late").unwrap();
    assert_eq!(server.receive(&mut [0; 4]), Ok(Some(&b"late"[..])));

    let region = rig.pd.shared_region(8, Access::WRITE).unwrap();
    let failure = client.read(region.remote(), &mut [0; 8]).unwrap_err();
    assert!(
        matches!(
            failure,
            Error::Failed {
                operation: Operation::Read,
                status: Status::RemoteAccess,
                ..
            }
        ),
        "{failure}"
    );
    assert_eq!(
        (client.send(b""), client.receive(&mut [])),
        (Err(failure.clone()), Err(failure))
    );
    rig.forgive("missing-access");
}
