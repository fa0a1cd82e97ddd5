//! Dropping and forgetting, in any order.

use softverbs::*;

use crate::rig::*;

#[test]
fn children_keep_their_parents_alive() {
    let rig = Rig::new();
    let [mut a, End { qp: mut b, cq }] = rig.pair();
    let (region, message) = (
        rig.pd.shared_region(4, Access::READ).unwrap(),
        rig.buffer(b"late"),
    );
    b.post_receive(region.slice(..)).unwrap();
    let remote = region.remote();
    drop((rig, cq, region));
    let buffer = a
        .run(Request::send(message))
        .into_result()
        .unwrap()
        .into_buffer()
        .unwrap();
    let read = a.run(Request::read(buffer, remote)).into_result().unwrap();
    drop((a, b));
    assert_eq!(read.bytes(), b"late");
}

#[test]
fn a_dropped_queue_pair_gives_its_work_back_through_the_completion_queue() {
    let rig = Rig::new();
    let (pool, mut cq) = (rig.pd.pool(4, 8).unwrap(), rig.cq());
    let mut ids = std::collections::HashSet::new();
    // Each round may get the member indexes, and the number, of the one before.
    for round in 0..4 {
        let (mut qp, mut peer) = (QueuePair::rc(&rig.pd, &cq).build().unwrap(), rig.end());
        qp.post_receives(
            pool.drain()
                .take(2)
                .map(|buffer| Sink::from(buffer).id(round)),
        )
        .unwrap();
        if round % 2 == 0 {
            connect(&mut qp, &mut peer.qp);
            qp.post_all(
                pool.drain()
                    .map(|buffer| Request::send(buffer).id(round).unsignaled()),
            )
            .unwrap();
        }
        let id = qp.id();
        assert!(ids.insert(id));
        drop(qp);
        while pool.available() < 4 {
            let end = cq.wait(PATIENCE).unwrap();
            assert_eq!(
                (end.status(), end.id(), end.queue_pair()),
                (Status::Flushed, round, id)
            );
        }
        assert!(cq.poll().unwrap().is_none());
    }
}

#[test]
fn what_has_completed_outlasts_its_queue_pair() {
    let rig = Rig::new();
    let (mut peer, mut sends, mut receives) = (rig.end(), rig.cq(), rig.cq());
    let builder = QueuePair::rc(&rig.pd, &sends).receive_completions(&receives);
    let mut qp = builder.build().unwrap();
    connect(&mut qp, &mut peer.qp);
    let region = rig.pd.shared_region(8, Access::ATOMIC).unwrap();
    qp.post_receives([rig.room(4), rig.room(4)]).unwrap();
    assert_eq!(peer.run(Request::send(b"kept")).status(), Status::Success);
    assert!(sends.poll_or_arm().unwrap().is_none());
    qp.post(Request::fetch_add(region.remote(), 1)).unwrap();
    assert!(is_readable(&sends, PATIENCE));
    drop(qp);
    assert_eq!(receives.wait(PATIENCE).unwrap().bytes(), b"kept");
    assert_eq!(receives.wait(PATIENCE).unwrap().status(), Status::Flushed);
    assert!(receives.poll().unwrap().is_none());
    assert_eq!(sends.wait(PATIENCE).unwrap().previous_value(), Some(0));
}

#[test]
fn dropping_a_queue_pair_wakes_whoever_waits_for_its_work() {
    let rig = Rig::new();
    let [End { mut qp, mut cq }, mut b] = rig.pair();
    b.qp.post_receive(rig.room(4)).unwrap();
    qp.post(Request::send(b"mute").unsignaled()).unwrap();
    let _ = b.done();
    assert!(cq.poll_or_arm().unwrap().is_none());
    drop(qp);
    assert!(is_readable(&cq, PATIENCE));
    while cq.poll_or_arm().unwrap().is_some() {}
    crate::common::wait_until("the descriptor is quiet", || {
        cq.poll_or_arm().unwrap().is_none() && !is_readable(&cq, MOMENT)
    });
}

#[test]
fn dropping_a_window_ends_its_access_even_after_an_unsignaled_bind() {
    let rig = Rig::new();
    let Ok(mut window) = rig.pd.window() else {
        return assert!(lacks("windows"));
    };
    let [mut owner, mut peer] = rig.pair();
    let region = rig.pd.shared_region(4, Access::WINDOWS).unwrap();
    assert!(owner.cq.poll_or_arm().unwrap().is_none());
    let bind = Request::bind(&mut window, region.slice(..), Access::WRITE);
    owner.qp.post(bind.unsignaled()).unwrap();
    assert!(is_readable(&owner.cq, PATIENCE));
    assert!(owner.cq.poll().unwrap().is_none());
    let remote = window.remote().unwrap();
    assert_eq!(
        peer.run(Request::write(b"open", remote)).status(),
        Status::Success
    );
    drop(window);
    assert_eq!(
        peer.run(Request::write(b"shut", remote)).status(),
        Status::RemoteAccess
    );
    rig.forgive("bad-key");
}

#[test]
fn dropping_both_queues_frees_the_work_in_either_order() {
    let rig = Rig::new();
    let pool = rig.pd.pool(2, 8).unwrap();
    for cq_first in [false, true] {
        let [End { mut qp, cq }, _b] = rig.pair();
        qp.post_receives(pool.drain()).unwrap();
        if cq_first {
            drop(cq);
            assert_eq!(pool.available(), 0, "the device may still write them");
            drop(qp);
        } else {
            drop((qp, cq));
        }
        crate::common::wait_until("the buffers are back", || pool.available() == 2);
    }
}

#[test]
fn a_forgotten_queue_pair_keeps_its_buffers_from_reuse() {
    let rig = Rig::new();
    let [mut a, End { mut qp, cq }] = rig.pair();
    let pool = rig.pd.pool(2, 8).unwrap();
    qp.post_receive(pool.take().unwrap()).unwrap();
    std::mem::forget(qp);
    drop(cq);
    let mut others: Vec<_> = pool.drain().collect();
    others[0].extend_from_slice(b"safe").unwrap();
    drop(pool);
    assert_eq!(a.run(Request::send(b"arrives")).status(), Status::Success);
    assert_eq!((others.len(), &others[0][..]), (1, &b"safe"[..]));
}

#[test]
fn a_peer_loses_its_access_when_the_region_is_dropped() {
    let rig = Rig::new();
    let events = rig.device.events();
    let [mut a, b] = rig.pair();
    let remote = rig.pd.shared_region(8, Access::WRITE).unwrap().remote();
    assert_eq!(
        a.run(Request::write(b"stale", remote)).status(),
        Status::RemoteAccess
    );
    rig.forgive("bad-key");
    if !lacks("access-event") {
        let event = events.wait(PATIENCE).unwrap();
        assert_eq!(
            (event.kind, event.subject),
            (EventKind::AccessError, Subject::QueuePair(b.qp.id()))
        );
    }
    // In C this would hang, if the event were not acknowledged.
    drop(b);
}

#[test]
fn the_queues_of_two_devices_have_different_ids() {
    let [a, b] = [Rig::new(), Rig::new()].map(|rig| rig.end());
    let ids = [a.qp.id(), a.cq.id(), b.qp.id(), b.cq.id()];
    assert_eq!(std::collections::HashSet::from(ids).len(), 4);
}

#[test]
fn everything_can_move_between_threads() {
    fn shareable<T: Send + Sync + Unpin + std::fmt::Debug + 'static>() {}
    shareable::<(
        Device,
        ProtectionDomain,
        Events,
        Listener,
        ConnectRequest,
        Connection,
    )>();
    shareable::<(SendHalf, ReceiveHalf, FrozenBuffer)>();
    #[cfg(feature = "tokio")]
    shareable::<(QueuePairHandle, ConnectionStream)>();
    shareable::<(Buffer, Pool, SharedRegion, SharedSlice, Window, Destination)>();
    shareable::<(
        QueuePair,
        CompletionQueue,
        SharedReceiveQueue,
        Completion,
        Request<'static>,
    )>();
    shareable::<(
        Error,
        PostError,
        testing::TestDevice,
        testing::Fault,
        testing::Finding,
    )>();
    fn of_any<T: transport::Transport>() {
        fn cloneable<T: Clone>() {}
        shareable::<(QueuePairBuilder<T>, SharedReceiveQueueBuilder<T>)>();
        cloneable::<(QueuePairBuilder<T>, SharedReceiveQueueBuilder<T>)>();
    }
    of_any::<transport::Ud>();
}
