//! Each operation moves the right bytes.

use std::sync::atomic::Ordering::Acquire;

use softverbs::*;

use crate::rig::*;

#[test]
fn a_send_fills_a_receive_and_both_buffers_come_back() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    for len in [0, 1, 4097, 100_000] {
        b.qp.post_receive(Sink::from(rig.room(100_000)).id(9))
            .unwrap();
        let sent = a
            .run(Request::send(rig.buffer(&pattern(len))).id(u64::MAX))
            .into_result()
            .unwrap();
        assert_eq!(
            (sent.operation(), sent.id(), sent.queue_pair()),
            (Operation::Send, u64::MAX, a.qp.id())
        );
        assert_eq!(sent.into_buffer().unwrap()[..], pattern(len));
        let got = b.done();
        assert_eq!(
            (got.operation(), got.id(), got.byte_len(), got.immediate()),
            (Operation::Receive, 9, len, None)
        );
        assert_eq!(got.bytes(), pattern(len));
    }
}

#[test]
fn inline_data_is_copied_during_the_post() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let mut bytes = pattern(a.qp.max_inline());
    a.qp.post(Request::send_with_immediate(&bytes[..], 0x0102_0304))
        .unwrap();
    bytes.fill(0);
    b.qp.post_receive(rig.room(4096)).unwrap();
    let got = b.done();
    assert_eq!(
        (got.bytes(), got.immediate()),
        (&pattern(bytes.len())[..], Some(0x0102_0304))
    );
    assert!(a.done().into_buffer().is_none());
}

#[test]
fn lists_gather_and_scatter() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).segments(3));
    b.qp.post_receive(vec![rig.room(2), rig.room(8), rig.room(8)])
        .unwrap();
    let list = vec![rig.buffer(b"abc"), rig.buffer(b""), rig.buffer(b"defg")];
    assert_eq!(
        a.run(Request::send(list))
            .into_result()
            .unwrap()
            .into_buffers()
            .len(),
        3
    );
    let parts: Vec<_> = b
        .done()
        .into_buffers()
        .iter()
        .map(|part| part.to_vec())
        .collect();
    assert_eq!(parts, [&b"ab"[..], b"cdefg", b""]);
}

#[test]
fn writes_and_reads_reach_a_shared_region() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let region = rig
        .pd
        .shared_region(10_000, Access::READ | Access::WRITE)
        .unwrap();
    let part = region.remote().slice(3..9003).unwrap();
    let written = a
        .run(Request::write(rig.buffer(&pattern(9000)), part))
        .into_result()
        .unwrap();
    assert_eq!(
        (written.operation(), written.byte_len()),
        (Operation::Write, 9000)
    );
    assert_eq!(
        contents(&region),
        [vec![0; 3], pattern(9000), vec![0; 997]].concat()
    );
    assert_eq!(
        a.run(Request::read(rig.room(20_000), part))
            .into_result()
            .unwrap()
            .bytes(),
        pattern(9000)
    );
}

#[test]
fn a_shared_slice_is_a_source_and_a_sink() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let region = rig.pd.shared_region(12, Access::READ).unwrap();
    region.write(0, b"abcd");
    b.qp.post_receive(region.slice(4..8)).unwrap();
    let _ = a
        .run(Request::send(region.slice(..4)))
        .into_result()
        .unwrap();
    assert_eq!(b.done().byte_len(), 4);
    let _ = a
        .run(Request::read(
            region.slice(8..),
            region.remote().slice(1..4).unwrap(),
        ))
        .into_result()
        .unwrap();
    assert_eq!(contents(&region), b"abcdabcdbcd\0");
}

#[test]
fn a_write_with_immediate_data_uses_a_receive_and_leaves_it_empty() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let region = rig.pd.shared_region(5, Access::WRITE).unwrap();
    b.qp.post_receives([Sink::empty(), rig.buffer(b"old").into()])
        .unwrap();
    for immediate in [1, 2] {
        let _ = a
            .run(Request::write_with_immediate(
                b"hello",
                region.remote(),
                immediate,
            ))
            .into_result()
            .unwrap();
        let got = b.done();
        assert_eq!(
            (got.operation(), got.immediate(), got.byte_len()),
            (Operation::ReceiveWrite, Some(immediate), 5)
        );
        assert_eq!((got.bytes(), contents(&region)), (&[][..], b"hello".into()));
    }
}

#[test]
fn atomics_give_the_previous_value() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).send_depth(4));
    let region = rig.pd.shared_region(16, Access::ATOMIC).unwrap();
    let word = region.remote().slice(8..).unwrap();
    for before in [0, 10, 20] {
        a.qp.post_all([
            Request::fetch_add(word, 3).unsignaled(),
            Request::compare_swap(word, 99, 0),
            Request::compare_swap(word, before + 3, before + 10).fenced(),
        ])
        .unwrap();
        let values = [(); 3].map(|()| a.done().previous_value().unwrap());
        assert_eq!(values, [before, before + 3, before + 3]);
    }
    assert_eq!(region.words()[1].load(Acquire), 30);
}

#[test]
fn an_unreliable_connection_sends_and_writes() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair_of(QueuePair::uc);
    let region = rig.pd.shared_region(4, Access::WRITE).unwrap();
    b.qp.post_receive(rig.room(8)).unwrap();
    a.qp.post_all([
        Request::write(b"data", region.remote()),
        Request::send(b"flag"),
    ])
    .unwrap();
    assert_eq!(
        (b.done().bytes(), contents(&region)),
        (&b"flag"[..], b"data".into())
    );
}

#[test]
fn a_window_grants_access_until_either_end_takes_it_back() {
    let rig = Rig::new();
    let mut window = match rig.pd.window() {
        Ok(window) => window,
        Err(error) => return assert!(lacks("windows"), "{error}"),
    };
    let [mut owner, mut peer] = rig.pair();
    let region = rig.pd.shared_region(8, Access::WINDOWS).unwrap();
    let mut bind = |owner: &mut End, range| {
        let _ = owner
            .run(Request::bind(
                &mut window,
                region.slice(range),
                Access::WRITE,
            ))
            .into_result()
            .unwrap();
        window.remote().unwrap()
    };

    let first = bind(&mut owner, 0..4);
    owner.qp.post_receive(Sink::empty()).unwrap();
    let _ = peer
        .run(Request::write(b"abcd", first))
        .into_result()
        .unwrap();
    let _ = peer
        .run(Request::send_with_invalidate(b"", first))
        .into_result()
        .unwrap();
    let named = owner.done().invalidated_key();
    assert!(named == Some(first.key()) || lacks("invalidated-key"));

    let second = bind(&mut owner, 4..8);
    let _ = peer
        .run(Request::write(b"efgh", second))
        .into_result()
        .unwrap();
    let _ = owner
        .run(Request::invalidate(&window))
        .into_result()
        .unwrap();
    assert_eq!(
        peer.run(Request::write(b"late", second)).status(),
        Status::RemoteAccess
    );
    assert_eq!(contents(&region), b"abcdefgh");
    rig.forgive("bad-key");
}

#[test]
fn an_atomic_write_and_a_flush_keep_their_place_in_a_batch() {
    let rig = Rig::new();
    if let Err(error) = QueuePair::rc(&rig.pd, &rig.cq())
        .placement_operations()
        .build()
    {
        return assert!(lacks("placement"), "{error}");
    }
    let [mut a, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).placement_operations());
    let region = rig
        .pd
        .shared_region(16, Access::WRITE | Access::FLUSH)
        .unwrap();
    let remote = region.remote();
    a.qp.post_all([
        Request::write(b"01234567payload!", remote),
        Request::flush(remote),
        Request::atomic_write(remote, 42),
    ])
    .unwrap();
    let order = [(); 3].map(|()| a.done().operation());
    assert_eq!(
        order,
        [Operation::Write, Operation::Flush, Operation::AtomicWrite]
    );
    assert_eq!(
        (region.words()[0].load(Acquire), &contents(&region)[8..]),
        (42, &b"payload!"[..])
    );
}

#[test]
fn a_short_write_at_any_offset_changes_just_its_bytes() {
    let rig = Rig::new();
    let [mut a, _b] = rig.pair();
    let region = rig.pd.shared_region(32, Access::WRITE).unwrap();
    for len in 1..=24 {
        let (offset, mut expected) = (len % 7, [0xff; 32]);
        region.write(0, &expected);
        let to = region.remote().slice(offset as u64..).unwrap();
        let written = a.run(Request::write(rig.buffer(&pattern(len)), to));
        expected[offset..][..len].copy_from_slice(&pattern(len));
        assert_eq!(
            (written.status(), contents(&region)),
            (Status::Success, expected.into())
        );
    }
}
