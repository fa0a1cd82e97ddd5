//! What each call that waits does when the device, the port or a call fails.

use std::thread;
use std::time::Duration;

use softverbs::testing::TestDevice;
use softverbs::*;

use crate::rig::*;

fn rig() -> Rig {
    Rig::on(TestDevice::builder().checked().build().unwrap())
}

fn inject(rig: &Rig, spec: &str) {
    rig.own.as_ref().unwrap().inject(spec).unwrap();
}

#[test]
fn a_dead_device_is_an_error_for_listeners_and_connections() {
    let rig = rig();
    let [mut client, mut server] = rig.connections(&ConnectionOptions::new());
    client.send(b"in time").unwrap();
    client.flush().unwrap();
    let (bound, address) = rig.listen();
    let wildcard = Listener::bind(&rig.pd, "0.0.0.0:0").unwrap();
    let dead = Err(Error::DeviceFailed);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(bound.accept(PATIENCE).map(drop), dead));
        scope.spawn(|| assert_eq!(wildcard.next_request(PATIENCE).map(drop), dead));
        scope.spawn(|| assert_eq!(client.receive(&mut []).map(drop), dead));
        inject(&rig, "fatal");
    });
    assert_eq!(server.receive(&mut [0; 8]), Ok(Some(&b"in time"[..])));
    assert_eq!(server.receive(&mut []).map(drop), dead);
    assert_eq!(server.send(b""), dead);
    assert_eq!(Listener::bind(&rig.pd, (address.ip(), 0)).map(drop), dead);
}

#[tokio::test]
#[cfg(feature = "tokio")]
async fn a_dead_device_wakes_every_task() {
    let rig = rig();
    let ([mut client, _server], (listener, _)) =
        (rig.connections(&Default::default()), rig.listen());
    let (_silent, address) = rig.listen();
    let [End { qp, cq }, _peer] = rig.pair();
    let handle = QueuePairHandle::new(qp, cq).unwrap();
    let (accepted, connected, received, sent, reason, ()) = tokio::join!(
        biased;
        ends(listener.accept_async()),
        ends(Connection::connect_async(&rig.pd, address)),
        ends(client.receive_async(&mut [])),
        ends(handle.send(rig.room(1))),
        ends(handle.closed()),
        async { inject(&rig, "fatal") },
    );
    let errors = [
        accepted.unwrap_err(),
        received.unwrap_err(),
        sent.unwrap_err().into(),
        reason,
    ];
    assert_eq!(errors, [const { Error::DeviceFailed }; 4]);
    // The attempt may also fail in the call that it makes at that moment.
    assert!(
        matches!(connected, Err(Error::DeviceFailed | Error::Call { .. })),
        "{connected:?}"
    );
}

#[test]
fn a_broken_connection_is_not_a_clean_end() {
    let rig = rig();
    let mut ends = rig.connections(&ConnectionOptions::new());
    inject(&rig, "cm=disconnect");
    for end in &mut ends {
        assert_eq!(end.receive(&mut []), Err(Error::Aborted));
    }
}

#[test]
fn a_completion_queue_that_cannot_be_polled_ends_the_connection() {
    let rig = rig();
    let [mut client, _server] = rig.connections(&ConnectionOptions::new());
    inject(&rig, "call=ibv_poll_cq,errno=EIO");
    let error = client.receive(&mut []).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Call {
                function: "ibv_poll_cq",
                ..
            }
        ),
        "{error}"
    );
}

#[test]
fn the_ack_timeout_and_the_retries_decide_when_a_silent_peer_fails() {
    let rig = rig();
    let region = rig.pd.shared_region(1, Access::READ).unwrap();
    let quick = ConnectionOptions::new().ack_timeout(MOMENT).retries(1);
    let slow = ConnectionOptions::new()
        .ack_timeout(Duration::from_secs(3600))
        .retries(0);
    let ([mut quick, _a], [mut slow, _b]) = (rig.connections(&quick), rig.connections(&slow));
    inject(&rig, "port=down");
    // With the defaults this read would outlast its timeout.
    quick.set_timeout(Duration::from_secs(15));
    let error = quick.read(region.remote(), &mut [0]).unwrap_err();
    assert!(
        matches!(
            error,
            Error::Failed {
                status: Status::RetryExceeded,
                ..
            }
        ),
        "{error}"
    );
    slow.set_timeout(10 * MOMENT);
    assert_eq!(slow.read(region.remote(), &mut [0]), Err(Error::TimedOut));
    let too_many = ConnectionOptions::new()
        .retries(8)
        .connect(&rig.pd, "127.0.0.1:1");
    assert_eq!(blamed(too_many), "retries");
}
