//! The async calls, and cancelling them.

use std::pin::pin;

use softverbs::*;
use tokio::time::timeout;

use crate::rig::*;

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

/// The runtime has no timers, so the timeout is the connection's own.
#[test]
fn the_timeout_applies_to_every_async_call() {
    let rig = Rig::new();
    let [mut client, mut server] = rig.connections(&ConnectionOptions::new().depth(1));
    let (_silent, address) = rig.listen();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    runtime.block_on(async {
        let impatient = ConnectionOptions::new().timeout(MOMENT);
        let attempt = impatient.connect_async(&rig.pd, address).await;
        assert_eq!(attempt.unwrap_err(), Error::TimedOut);

        // The server has one receive, so the second message stays in flight.
        client.send_async(b"1").await.unwrap();
        client.send_async(b"2").await.unwrap();
        client.set_timeout(MOMENT);
        let region = rig
            .pd
            .shared_region(1, Access::READ | Access::WRITE)
            .unwrap();
        let (remote, late) = (region.remote(), Err(Error::TimedOut));
        assert_eq!(client.receive_async(&mut []).await.map(drop), late);
        assert_eq!(client.send_async(b"3").await, late);
        assert_eq!(client.flush_async().await, late);
        assert_eq!(client.read_async(remote, &mut [0]).await, late);
        assert_eq!(client.write_async(remote, &[0]).await, late);
        let read = client.handle().read(rig.room(1), remote).await;
        assert_eq!(read.map(drop).map_err(Error::from), late);
        assert_eq!(client.close().await, late);

        for message in [Some(&b"1"[..]), Some(b"2"), None] {
            assert_eq!(server.receive_async(&mut [0]).await, Ok(message));
        }
    });
}

/// Awaits `future`, and returns how often it gave the thread back.
async fn yields_of(future: impl Future<Output = Result<()>>) -> usize {
    let (mut future, mut polls) = (pin!(future), 0);
    soon(std::future::poll_fn(|task| {
        polls += 1;
        future.as_mut().poll(task)
    }))
    .await;
    polls - 1
}

#[tokio::test]
async fn a_long_transfer_lets_other_tasks_run() {
    const MIB: usize = 1 << 20;
    let rig = Rig::new();
    let (mut client, _server) = connected(&rig).await;
    let region = (rig.pd.shared_region(3 * MIB, Access::READ | Access::WRITE)).unwrap();
    let (remote, mut bytes) = (region.remote(), vec![0; 3 * MIB]);
    assert!(yields_of(client.write_async(remote, &bytes)).await >= 2);
    assert!(yields_of(client.read_async(remote, &mut bytes)).await >= 2);
    let reads = async {
        let mut buffer = rig.room(3 * MIB);
        for _ in 0..4 {
            buffer = client.handle().read(buffer, remote).await?;
        }
        Ok(())
    };
    assert!(yields_of(reads).await >= 1);
}

#[test]
fn a_wait_can_move_to_another_runtime() {
    let rig = Rig::new();
    let [mut client, mut server] = rig.connections(&ConnectionOptions::new());
    let [mut a, mut b] = rig.pair();
    // The earlier runtimes stay alive and idle, except for the one that is shut down.
    let mut runtimes = Vec::new();
    for round in 0..3 {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build().unwrap();
        runtime.block_on(async {
            let (mut room, send) = ([0], async { client.send(&[round]).unwrap() });
            let (message, ()) = tokio::join!(biased; soon(server.receive_async(&mut room)), send);
            assert_eq!(message, Some(&[round][..]));

            b.qp.post_receive(rig.room(1)).unwrap();
            let send = async { a.qp.post(Request::send(&[round])).unwrap() };
            let (message, ()) = tokio::join!(biased; soon(b.cq.wait_async()), send);
            assert_eq!(message.bytes(), [round]);
        });
        runtimes.extend((round != 1).then_some(runtime));
    }
}
