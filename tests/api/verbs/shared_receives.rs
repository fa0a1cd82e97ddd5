//! Shared receive queues.

use softverbs::*;

use crate::common::wait_until;
use crate::rig::*;

/// A sender, and its peer, which receives from `srq`.
fn pair(rig: &Rig, srq: &SharedReceiveQueue) -> [End; 2] {
    let (mut sender, cq) = (rig.end(), rig.cq());
    let mut qp = QueuePair::rc(&rig.pd, &cq)
        .shared_receives(srq)
        .build()
        .unwrap();
    connect(&mut sender.qp, &mut qp);
    [sender, End { qp, cq }]
}

fn send(sender: &mut End, count: u8) {
    assert_eq!(
        sender.run(Request::send(&[count])).status(),
        Status::Success
    );
}

#[test]
fn receives_end_in_the_queue_of_whoever_took_them_in_any_order() {
    let rig = Rig::new();
    let srq = SharedReceiveQueue::rc(&rig.pd).depth(2).build().unwrap();
    let ([mut a, mut a_peer], [mut b, mut b_peer]) = (pair(&rig, &srq), pair(&rig, &srq));
    let refused = srq
        .post_receives((1..=3).map(|id| Sink::from(rig.room(1)).id(id)))
        .unwrap_err();
    assert_eq!((refused.posted(), refused.into_buffers().len()), (2, 1));
    assert_eq!(
        blamed(a_peer.qp.post_receive(rig.room(1))),
        "the queue pair"
    );
    send(&mut a, 10);
    send(&mut b, 20);
    let (second, first) = (b_peer.done(), a_peer.done());
    assert_eq!(
        (first.id(), first.bytes(), first.queue_pair()),
        (1, &[10][..], a_peer.qp.id())
    );
    assert_eq!(
        (second.id(), second.bytes(), srq.posted()),
        (2, &[20][..], 0)
    );
}

#[test]
fn an_armed_limit_raises_its_event() {
    let rig = Rig::new();
    let (events, srq) = (
        rig.device.events(),
        SharedReceiveQueue::rc(&rig.pd).build().unwrap(),
    );
    let [mut sender, _receiver] = pair(&rig, &srq);
    srq.post_receives(rig.pd.pool(4, 1).unwrap().drain())
        .unwrap();
    srq.arm(3).unwrap();
    send(&mut sender, 0);
    assert_eq!(events.wait(MOMENT), Err(Error::TimedOut));
    send(&mut sender, 1);
    let event = events.wait(PATIENCE).unwrap();
    assert_eq!(
        (event.kind, event.subject),
        (
            EventKind::LimitReached,
            Subject::SharedReceiveQueue(srq.id())
        )
    );
}

#[test]
fn it_refills_and_rearms_itself() {
    let rig = Rig::new();
    let (events, pool) = (rig.device.events(), rig.pd.pool(12, 1).unwrap());
    let srq = SharedReceiveQueue::rc(&rig.pd)
        .depth(8)
        .refill(&pool, 3)
        .build()
        .unwrap();
    assert_eq!((srq.posted(), pool.available()), (8, 4));
    let [mut sender, mut receiver] = pair(&rig, &srq);
    for count in 0..100 {
        send(&mut sender, count);
        assert_eq!(receiver.done().bytes(), [count]);
        assert!(srq.posted() >= 3);
    }
    for _ in 0..10 {
        assert_eq!(events.wait(PATIENCE).unwrap().kind, EventKind::LimitReached);
    }
}

#[test]
fn one_whose_pool_ran_dry_takes_buffers_as_they_come_back() {
    let rig = Rig::new();
    let pool = rig.pd.pool(4, 1).unwrap();
    let srq = SharedReceiveQueue::rc(&rig.pd)
        .depth(4)
        .refill(&pool, 2)
        .build()
        .unwrap();
    let [mut sender, mut receiver] = pair(&rig, &srq);
    for _ in 0..3 {
        let hoard = [0, 1, 2, 3].map(|count| {
            send(&mut sender, count);
            receiver.done()
        });
        assert_eq!((srq.posted(), pool.available()), (0, 0));
        drop(hoard);
        assert!(srq.posted() >= 2);
    }
}

#[test]
fn a_queue_pair_that_is_dropped_takes_no_receives_with_it() {
    let rig = Rig::new();
    let (pool, srq) = (
        rig.pd.pool(3, 1).unwrap(),
        SharedReceiveQueue::rc(&rig.pd).build().unwrap(),
    );
    srq.post_receives(pool.drain()).unwrap();
    let [mut sender, End { qp, mut cq }] = pair(&rig, &srq);
    send(&mut sender, 1);
    drop(qp);
    assert_eq!(cq.wait(PATIENCE).unwrap().bytes(), [1]);
    assert_eq!((srq.posted(), pool.available()), (2, 1));
    drop(srq);
    wait_until("the SRQ has been destroyed", || {
        cq.poll().unwrap().is_none() && pool.available() == 3
    });
}

#[test]
fn a_completion_queue_that_is_dropped_leaves_the_receives_to_the_others() {
    let rig = Rig::new();
    let pool = rig.pd.pool(2, 1).unwrap();
    let srq = SharedReceiveQueue::rc(&rig.pd)
        .depth(2)
        .refill(&pool, 1)
        .build()
        .unwrap();
    let [mut sender, End { qp, cq }] = pair(&rig, &srq);
    let late = QueuePair::rc(&rig.pd, &cq).shared_receives(&srq);
    (0..2).for_each(|count| send(&mut sender, count));
    drop(cq);
    assert_eq!(qp.state(), Ok(QueuePairState::Failed));
    assert_eq!(blamed(late.build()), "the completion queue");
    let [mut sender, mut receiver] = pair(&rig, &srq);
    send(&mut sender, 7);
    assert_eq!(receiver.done().bytes(), [7]);
}
