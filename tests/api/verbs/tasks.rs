//! The async calls, and cancelling them.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use softverbs::*;
use tokio::time::timeout;

use crate::rig::*;

/// Polls a future once, and drops it.
fn cancelled<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

async fn soon<T>(future: impl Future<Output = Result<T>>) -> T {
    timeout(PATIENCE, future).await.unwrap().unwrap()
}

async fn connected(rig: &Rig) -> (Connection, Connection) {
    let (listener, address) = rig.listen();
    assert!(cancelled(listener.accept_async()).is_pending());
    tokio::join!(
        soon(Connection::connect_async(&rig.pd, address)),
        soon(listener.accept_async())
    )
}

#[tokio::test]
async fn a_cancelled_wait_loses_no_completion() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    for count in 0..20 {
        b.qp.post_receive(rig.room(1)).unwrap();
        assert!(cancelled(b.cq.wait_async()).is_pending());
        let send = async { a.qp.post(Request::send(&[count]).unsignaled()).unwrap() };
        assert_eq!(
            tokio::join!(soon(b.cq.wait_async()), send).0.bytes(),
            [count]
        );
    }
}

#[tokio::test]
async fn a_cancelled_call_goes_on_and_can_be_taken_up() {
    let rig = Rig::new();
    let ((listener, address), mut client, mut server) = (rig.listen(), rig.end(), rig.end());
    assert!(cancelled(client.qp.connect_to_async(address, &[])).is_pending());
    soon(listener.next_request_async())
        .await
        .accept(&mut server.qp, b"yes")
        .unwrap();
    assert!(
        soon(client.qp.wait_connected_async())
            .await
            .starts_with(b"yes")
    );
}

#[tokio::test]
async fn a_cancelled_send_has_sent_nothing_and_a_cancelled_receive_lost_nothing() {
    let rig = Rig::new();
    let (mut client, mut server) = connected(&rig).await;
    assert!(cancelled(server.receive_async(&mut [0; 1])).is_pending());
    // The server takes nothing, so its receives and then the client's buffers run out.
    let mut sent = 0;
    while let Ok(outcome) = timeout(MOMENT, client.send_async(&[sent])).await {
        outcome.unwrap();
        sent += 1;
    }
    let closing = tokio::spawn(async move {
        soon(client.send_async(b"end")).await;
        soon(client.flush_async()).await;
    });
    let mut room = [0; 8];
    for count in 0..sent {
        assert_eq!(
            soon(server.receive_async(&mut room)).await,
            Some(&[count][..])
        );
    }
    assert_eq!(
        soon(server.receive_async(&mut room)).await,
        Some(&b"end"[..])
    );
    closing.await.unwrap();
    assert_eq!(soon(server.receive_async(&mut room)).await, None);
}

#[tokio::test]
async fn the_bytes_of_a_cancelled_read_do_not_reach_the_next() {
    let rig = Rig::new();
    let (mut client, _server) = connected(&rig).await;
    let region = rig
        .pd
        .shared_region(400_000, Access::READ | Access::WRITE)
        .unwrap();
    soon(client.write_async(region.remote(), &pattern(400_000))).await;
    let mut copy = vec![0; 300_000];
    for start in 1..4 {
        let _ = cancelled(client.read_async(region.remote(), &mut copy));
        soon(client.read_async(region.remote().slice(start as u64..).unwrap(), &mut copy)).await;
        assert!(copy == pattern(300_000 + start)[start..]);
    }
}

#[tokio::test]
async fn an_event_wakes_a_task() {
    let rig = Rig::new();
    let (events, srq, mut sender, cq) = (
        rig.device.events(),
        SharedReceiveQueue::rc(&rig.pd).build().unwrap(),
        rig.end(),
        rig.cq(),
    );
    let mut qp = QueuePair::rc(&rig.pd, &cq)
        .shared_receives(&srq)
        .build()
        .unwrap();
    connect(&mut sender.qp, &mut qp);
    srq.post_receives([Sink::empty(), Sink::empty()]).unwrap();
    srq.arm(2).unwrap();
    let send = async { sender.qp.post(Request::send(b"")).unwrap() };
    assert_eq!(
        tokio::join!(soon(events.wait_async()), send).0.kind,
        EventKind::LimitReached
    );
}
