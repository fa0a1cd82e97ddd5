//! Room in the queues, selective signaling, and batches.

use softverbs::*;

use crate::rig::*;

#[test]
fn a_full_queue_gives_the_buffer_back_and_polling_makes_room() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).send_depth(3).receive_depth(1));
    let to = rig.pd.shared_region(8, Access::WRITE).unwrap();
    let write = |id: u8| Request::write(rig.buffer(&[id]), to.remote()).id(id.into());

    let mut requests = (0..5).map(write);
    let refused = a.qp.post_all(requests.by_ref()).unwrap_err();
    assert!(matches!(refused.error(), Error::QueueFull { depth: 3, .. }));
    assert_eq!(
        (refused.posted(), refused.refused(), a.qp.send_room()),
        (3, 1, 0)
    );
    assert_eq!(refused.into_buffers()[0][..], [3]);
    assert_eq!((a.done().id(), a.qp.send_room()), (0, 1));
    a.qp.post_all(requests).unwrap();
    assert_eq!([(); 3].map(|()| a.done().id()), [1, 2, 4]);

    let refused = a.qp.post_receives([rig.room(1), rig.room(2)]).unwrap_err();
    assert_eq!(
        (refused.posted(), refused.into_buffers()[0].capacity()),
        (1, 2)
    );
}

#[test]
fn requests_that_are_never_signaled_cannot_wedge_the_queue() {
    let rig = Rig::new();
    let to = rig.pd.shared_region(8, Access::WRITE).unwrap();
    for depth in [1, 2, 7] {
        let [mut a, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).send_depth(depth));
        for count in 0..50u64 {
            if a.qp.send_room() == 0 {
                let _ = a.done();
            }
            a.qp.post(Request::write(&count.to_ne_bytes(), to.remote()).unsignaled())
                .unwrap();
        }
        crate::common::wait_until("the last write lands", || {
            contents(&to) == 49u64.to_ne_bytes()
        });
    }
}

#[test]
fn an_unsignaled_request_is_heard_of_only_if_it_has_a_buffer() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let to = rig.pd.shared_region(8, Access::WRITE).unwrap();
    for _ in 0..3 {
        let silent = (0..40).map(|_| Request::write(b"inline", to.remote()).id(1).unsignaled());
        a.qp.post_all(silent).unwrap();
        a.qp.post(
            Request::write(rig.buffer(b"mine"), to.remote())
                .id(2)
                .unsignaled(),
        )
        .unwrap();
        a.qp.post(Request::write(b"last", to.remote()).id(3))
            .unwrap();
        assert_eq!(
            (a.done().bytes(), a.done().id(), a.qp.send_room()),
            (&b"mine"[..], 3, 64)
        );
    }
}

#[test]
fn what_an_unsignaled_request_gives_back_needs_no_later_post() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let region = rig
        .pd
        .shared_region(8, Access::READ | Access::ATOMIC)
        .unwrap();
    let (pool, word) = (rig.pd.pool(8, 8).unwrap(), region.remote());
    let read = |buffer| Request::read(buffer, word).unsignaled();
    a.qp.post_all(pool.drain().map(read)).unwrap();
    (0..8).for_each(|_| drop(a.done()));
    assert_eq!(pool.available(), 8);
    let added = a.run(Request::fetch_add(word, 1).unsignaled());
    assert_eq!(added.previous_value(), Some(0));

    let [mut a, mut b] = rig.pair();
    b.qp.post_receive(rig.room(4)).unwrap();
    assert_eq!(
        a.run(Request::send(rig.buffer(b"back")).unsignaled())
            .bytes(),
        b"back"
    );
}

#[test]
fn polling_frees_half_of_a_queue_of_silent_requests() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let to = rig.pd.shared_region(8, Access::WRITE).unwrap();
    a.qp.post_all((0..60).map(|_| Request::write(b"silent", to.remote()).unsignaled()))
        .unwrap();
    crate::common::wait_until("there is room", || {
        assert!(a.cq.poll().unwrap().is_none());
        a.qp.send_room() >= 32
    });
}

#[test]
fn a_failure_flushes_the_rest_and_every_buffer_comes_back() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let (pool, to) = (
        rig.pd.pool(5, 8).unwrap(),
        rig.pd.shared_region(8, Access::READ).unwrap(),
    );
    let take = || {
        let mut buffer = pool.take().unwrap();
        buffer.set_len(8);
        buffer
    };
    a.qp.post_receive(take()).unwrap();
    a.qp.post_all([
        Request::read(take(), to.remote()).id(1).unsignaled(),
        Request::write(take(), to.remote()).id(2).unsignaled(),
        Request::read(take(), to.remote()).id(3).unsignaled(),
        Request::send(take()).id(4),
    ])
    .unwrap();
    let mut ends = [(); 5].map(|()| a.next());
    ends.sort_by_key(Completion::id);
    assert_eq!(
        ends.each_ref()
            .map(|end| (end.operation(), end.status(), end.bytes().len())),
        [
            (Operation::Receive, Status::Flushed, 0),
            (Operation::Read, Status::Success, 8),
            (Operation::Write, Status::RemoteAccess, 8),
            (Operation::Read, Status::Flushed, 0),
            (Operation::Send, Status::Flushed, 8),
        ]
    );
    assert_eq!(
        (a.qp.state(), pool.available()),
        (Ok(QueuePairState::Failed), 0)
    );
    drop(ends);
    assert_eq!(pool.available(), 5);
    rig.forgive("missing-access");
}

#[test]
fn a_batch_whose_iterator_panics_posts_nothing_and_loses_nothing() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let pool = rig.pd.pool(1, 8).unwrap();
    let batch = std::panic::AssertUnwindSafe(|| {
        let doomed = b"doomed".to_vec();
        a.qp.post_all((0..3).map(|count| match count {
            0 => Request::send(&doomed[..]),
            1 => Request::send(pool.take().unwrap()),
            _ => std::panic::resume_unwind(Box::new(())),
        }))
    });
    assert!(std::panic::catch_unwind(batch).is_err());
    b.qp.post_receive(rig.room(8)).unwrap();
    a.qp.post(Request::send(b"next")).unwrap();
    assert_eq!((b.done().bytes(), pool.available()), (&b"next"[..], 1));
}

#[test]
fn a_completion_queue_grows_to_hold_all_of_its_queues() {
    let rig = Rig::new();
    let mut cq = CompletionQueue::builder(&rig.device)
        .depth(1)
        .build()
        .unwrap();
    let pool = rig.pd.pool(3 * 64, 8).unwrap();
    let _qps = [(); 3].map(|()| {
        let [mut qp, mut peer] = [(); 2].map(|()| QueuePair::rc(&rig.pd, &cq).build().unwrap());
        connect(&mut qp, &mut peer);
        qp.post_receives(pool.drain().take(64)).unwrap();
        qp.disconnect().unwrap();
        qp
    });
    while pool.available() < 3 * 64 {
        assert_eq!(cq.wait(PATIENCE).unwrap().status(), Status::Flushed);
    }
}

#[test]
fn one_thread_posts_while_another_polls() {
    const COUNT: u64 = 500;
    let rig = Rig::new();
    let [End { mut qp, mut cq }, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).send_depth(8));
    let (pool, to) = (
        rig.pd.pool(8, 8).unwrap(),
        rig.pd.shared_region(8, Access::WRITE).unwrap(),
    );
    let (give, spares) = std::sync::mpsc::channel();
    pool.drain().for_each(|buffer| give.send(buffer).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for id in 0..COUNT {
                let done = cq.wait(PATIENCE).unwrap().into_result().unwrap();
                assert_eq!((done.id(), done.bytes()), (id, &id.to_ne_bytes()[..]));
                give.send(done.into_buffer().unwrap()).unwrap();
            }
        });
        for (id, mut buffer) in (0..COUNT).zip(&spares) {
            buffer.clear();
            buffer.extend_from_slice(&id.to_ne_bytes()).unwrap();
            qp.post(Request::write(buffer, to.remote()).id(id)).unwrap();
        }
    });
}
