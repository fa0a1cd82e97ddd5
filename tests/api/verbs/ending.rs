//! How a `Connection` ends: the peer gets either every message or an error.

use std::thread;

use softverbs::*;

use crate::rig::*;

fn connected(rig: &Rig) -> [Connection; 2] {
    rig.connections(&ConnectionOptions::new())
}

/// Receives one-byte messages until the end. Returns them, and how the connection ended.
fn drain(connection: &mut Connection) -> (Vec<u8>, Result<()>) {
    let mut messages = Vec::new();
    loop {
        match connection.receive(&mut [0]) {
            Ok(Some(message)) => messages.push(message[0]),
            end => return (messages, end.map(drop)),
        }
    }
}

#[test]
fn a_drop_does_not_wait_for_the_peer_and_loses_no_message() {
    let rig = Rig::new();
    // The server has 16 receives, and takes nothing until the drop has returned.
    for count in [0, 16, 24, 32] {
        let [mut client, mut server] = connected(&rig);
        (0..count).for_each(|byte| client.send(&[byte]).unwrap());
        drop(client);
        assert_eq!(drain(&mut server), ((0..count).collect(), Ok(())));
        assert_eq!(server.send(b"too late"), Err(Error::Disconnected));
    }
}

#[test]
fn an_abort_is_an_error_at_the_peer_after_what_has_arrived() {
    let rig = Rig::new();
    let [mut client, mut server] = connected(&rig);
    (0..16).for_each(|byte| client.send(&[byte]).unwrap());
    client.flush().unwrap();
    (16..24).for_each(|byte| client.send(&[byte]).unwrap());
    client.abort();
    assert_eq!(drain(&mut server), ((0..16).collect(), Err(Error::Aborted)));
}

#[test]
fn an_end_that_no_longer_receives_does_not_hold_up_its_peer() {
    let rig = Rig::new();
    let mut ends = connected(&rig);
    for end in &mut ends {
        (0..32).for_each(|byte| end.send(&[byte]).unwrap());
    }
    // Each end discards what it has not read, so the other's sends complete.
    let [client, mut server] = ends;
    let (mut sender, receiver) = client.split();
    drop(receiver);
    server.flush().unwrap();
    let (_open, receiver) = server.split();
    drop(receiver);
    sender.flush().unwrap();
}

#[test]
fn the_halves_work_on_two_threads_and_each_direction_ends_by_itself() {
    let rig = Rig::new();
    let [client, mut server] = rig.connections(&ConnectionOptions::new().depth(2));
    let (mut sender, mut receiver) = client.split();
    thread::scope(|scope| {
        scope.spawn(move || (0..100).for_each(|byte| sender.send(&[byte]).unwrap()));
        scope.spawn(move || {
            while let Some(message) = server.receive(&mut [0]).unwrap() {
                server.send(message).unwrap();
            }
            server.send(&[100]).unwrap();
        });
        for byte in 0..=100 {
            assert_eq!(receiver.receive(&mut [0]), Ok(Some(&[byte][..])));
        }
        assert_eq!(receiver.receive(&mut [0]), Ok(None));
    });
}

#[test]
fn two_connections_agree_on_the_smaller_message_size() {
    let rig = Rig::new();
    let (listener, address) = rig.listen();
    let small = ConnectionOptions::new().max_message(100);
    thread::scope(|scope| {
        let client = scope.spawn(|| small.connect(&rig.pd, address).unwrap());
        let mut server = listener.accept(PATIENCE).unwrap();
        assert_eq!(blamed(server.send(&[0; 101])), "max_message");
        assert_eq!(
            (server.max_message(), client.join().unwrap().max_message()),
            (100, 100)
        );
    });
}

#[test]
fn a_plain_queue_pair_sees_no_marker_and_its_disconnection_is_a_clean_end() {
    let rig = Rig::new();
    let (listener, address) = rig.listen();
    let connect = || {
        let mut end = rig.end();
        end.qp.post_receives([rig.room(8), rig.room(8)]).unwrap();
        thread::scope(|scope| {
            let server = scope.spawn(|| listener.accept(PATIENCE).unwrap());
            let reply = end.qp.connect_to(address, &[], PATIENCE).unwrap();
            assert!(reply.iter().all(|byte| *byte == 0));
            (end, server.join().unwrap())
        })
    };
    let (mut end, mut server) = connect();
    server.send(b"last").unwrap();
    drop(server);
    assert_eq!(
        (end.done().bytes(), end.next().status()),
        (&b"last"[..], Status::Flushed)
    );

    let (mut end, mut server) = connect();
    assert_eq!(end.run(Request::send(&[7])).status(), Status::Success);
    drop(end);
    assert_eq!(drain(&mut server), (vec![7], Ok(())));
}

#[test]
fn a_queue_pair_without_receives_learns_that_its_peer_has_gone() {
    let rig = Rig::new();
    let ((listener, address), mut client, mut server) = (rig.listen(), rig.end(), rig.end());
    assert_eq!(
        client.qp.wait_disconnected(MOMENT),
        Err(Error::NotConnected)
    );
    thread::scope(|scope| {
        scope.spawn(|| client.qp.connect_to(address, &[], PATIENCE).unwrap());
        let request = listener.next_request(PATIENCE).unwrap();
        request.accept(&mut server.qp, &[]).unwrap();
    });
    server.qp.wait_connected(PATIENCE).unwrap();
    assert_eq!(server.qp.wait_disconnected(MOMENT), Err(Error::TimedOut));
    drop(client);
    assert_eq!(
        server.qp.wait_disconnected(PATIENCE),
        Ok(Error::Disconnected)
    );
}
