//! The ways to wait for a completion.

use std::time::Duration;

use softverbs::*;

use crate::rig::*;

#[test]
fn each_wait_times_out() {
    let rig = Rig::new();
    let mut cq = rig.cq();
    for time in [Duration::ZERO, MOMENT] {
        assert_eq!(cq.wait(time).unwrap_err(), Error::TimedOut);
        assert_eq!(cq.spin(time).unwrap_err(), Error::TimedOut);
        assert_eq!(
            CompletionQueue::wait_any(&mut [&mut cq], time).unwrap_err(),
            Error::TimedOut
        );
        assert_eq!(rig.device.events().wait(time), Err(Error::TimedOut));
        assert_eq!(
            rig.listen().0.next_request(time).unwrap_err(),
            Error::TimedOut
        );
    }
}

#[test]
fn two_sleepers_lose_no_wake_up() {
    let rig = Rig::new();
    let mut ends = rig.pair();
    ends[0]
        .qp
        .post(Request::send(b"ball").unsignaled())
        .unwrap();
    std::thread::scope(|scope| {
        for end in &mut ends {
            end.qp
                .post_receives(rig.pd.pool(2, 4).unwrap().drain())
                .unwrap();
            scope.spawn(|| {
                for _ in 0..300 {
                    let ball = end.done().into_buffer().unwrap();
                    end.qp.post(Request::send(&ball[..]).unsignaled()).unwrap();
                    end.qp.post_receive(ball).unwrap();
                }
            });
        }
    });
}

#[test]
fn the_descriptor_serves_an_event_loop() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    for _ in 0..2 {
        b.qp.post_receive(Sink::empty()).unwrap();
        assert!(b.cq.poll_or_arm().unwrap().is_none() && !is_readable(&b.cq, Duration::ZERO));
        a.qp.post(Request::send(b"")).unwrap();
        assert!(is_readable(&b.cq, PATIENCE));
        assert_eq!(b.cq.spin(PATIENCE).unwrap().status(), Status::Success);
    }
}

#[test]
fn one_wait_serves_several_queues() {
    let rig = Rig::new();
    let (mut sender, mut sends, mut receives) = (rig.end(), rig.cq(), rig.cq());
    let mut qp = QueuePair::rc(&rig.pd, &sends)
        .receive_completions(&receives)
        .build()
        .unwrap();
    connect(&mut sender.qp, &mut qp);
    qp.post_receive(rig.room(2)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.run(Request::send(b"hi")));
        let (index, got) =
            CompletionQueue::wait_any(&mut [&mut sends, &mut receives], Duration::MAX).unwrap();
        assert_eq!((index, got.bytes()), (1, &b"hi"[..]));
    });
}

#[test]
fn only_a_solicited_message_wakes_a_queue_that_asks_for_that() {
    let rig = Rig::new();
    let mut cq = CompletionQueue::builder(&rig.device)
        .solicited_only()
        .build()
        .unwrap();
    let (mut sender, mut qp) = (rig.end(), QueuePair::rc(&rig.pd, &cq).build().unwrap());
    connect(&mut sender.qp, &mut qp);
    qp.post_receives([Sink::empty(), Sink::empty()]).unwrap();
    assert!(cq.poll_or_arm().unwrap().is_none());
    assert_eq!(sender.run(Request::send(b"")).status(), Status::Success);
    assert!(!is_readable(&cq, MOMENT));
    sender.qp.post(Request::send(b"").solicited()).unwrap();
    assert!(is_readable(&cq, PATIENCE));
}
