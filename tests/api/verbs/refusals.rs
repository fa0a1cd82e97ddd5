//! An error says what was at fault, and the queue is as before.

use softverbs::*;

use crate::rig::*;

#[test]
fn a_builder_names_the_option_and_the_limit() {
    let rig = Rig::new();
    let (limits, builder) = (rig.device.limits(), QueuePair::rc(&rig.pd, &rig.cq()));
    let too_deep = builder
        .clone()
        .send_depth(limits.queue_depth + 1)
        .build()
        .unwrap_err();
    let (value, limit) = (limits.queue_depth + 1, limits.queue_depth);
    assert_eq!(
        too_deep.to_string(),
        format!("send_depth is {value}, and the limit is {limit}")
    );
    for (attribute, wrong) in [
        ("send_depth", builder.clone().send_depth(0)),
        ("receive_depth", builder.clone().receive_depth(u32::MAX)),
        ("segments", builder.clone().segments(limits.segments + 1)),
        ("read_depth", builder.clone().read_depth(255)),
        ("port", builder.clone().port(9)),
        ("gid_index", builder.clone().gid_index(255)),
        ("mtu", builder.clone().mtu(1500)),
        ("retries", builder.clone().retries(8)),
        ("rnr_retries", builder.clone().rnr_retries(7)),
        ("service_level", builder.clone().service_level(16)),
        (
            "receive_completions",
            builder.clone().receive_completions(&Rig::new().cq()),
        ),
    ] {
        assert_eq!(blamed(wrong.build()), attribute);
    }
    assert_eq!(
        blamed(
            CompletionQueue::builder(&rig.device)
                .vector(u32::MAX)
                .build()
        ),
        "vector"
    );
    assert_eq!(
        blamed(SharedReceiveQueue::rc(&rig.pd).depth(u32::MAX).build()),
        "depth"
    );
    assert_eq!(blamed(rig.pd.buffer(0)), "capacity");
    assert_eq!(blamed(rig.pd.pool(usize::MAX, 8)), "count");
}

#[test]
fn the_limit_of_inline_data_is_found_by_trying() {
    let rig = Rig::new();
    let builder = QueuePair::rc(&rig.pd, &rig.cq());
    let Err(Error::Limit {
        attribute: "inline",
        limit,
        ..
    }) = builder.clone().inline(1 << 20).build()
    else {
        panic!("a megabyte of inline data is not refused by name");
    };
    assert!(
        builder
            .clone()
            .inline(limit as u32)
            .build()
            .unwrap()
            .max_inline()
            >= limit as usize
    );
    assert_eq!(blamed(builder.inline(limit as u32 + 1).build()), "inline");
}

#[test]
fn a_bad_request_is_refused_before_the_device_sees_it() {
    let rig = Rig::new();
    let [mut a, mut b] = rig.pair();
    let foreign = rig.device.protection_domain().unwrap();
    let (remote, long) = (RemoteRegion::new(4, 8, 0), pattern(a.qp.max_inline() + 1));
    for (attribute, buffers, request) in [
        ("inline", 0, Request::send(&long[..])),
        ("the memory", 1, Request::send(foreign.buffer(8).unwrap())),
        (
            "segments",
            2,
            Request::send(vec![rig.buffer(b"a"), rig.buffer(b"b")]),
        ),
        (
            "the length of the write",
            1,
            Request::write(rig.buffer(&[0; 9]), remote),
        ),
        (
            "the length of the read",
            1,
            Request::read(rig.room(7), remote),
        ),
        ("the remote address", 0, Request::fetch_add(remote, 1)),
        ("placement_operations", 0, Request::flush(remote)),
    ] {
        let refused = a.qp.post(request).unwrap_err();
        assert_eq!(blamed(Err::<(), _>(refused.error().clone())), attribute);
        assert_eq!(
            (refused.posted(), refused.into_buffers().len()),
            (0, buffers)
        );
    }
    assert_eq!(
        blamed(b.qp.post_receive(foreign.buffer(8).unwrap())),
        "the memory"
    );
    b.qp.post_receive(rig.room(8)).unwrap();
    a.qp.post(Request::send(b"fine")).unwrap();
    assert_eq!(b.done().bytes(), b"fine");
}

#[test]
fn a_queue_pair_is_connected_once_and_to_its_own_kind() {
    let rig = Rig::new();
    let (mut end, other) = (rig.end(), rig.end());
    assert_eq!(
        end.qp.post(Request::send(b"early")).unwrap_err().error(),
        &Error::NotConnected
    );
    let datagrams = QueuePair::ud(&rig.pd, &end.cq).build().unwrap();
    assert_eq!(
        blamed(end.qp.connect(&datagrams.endpoint().unwrap())),
        "the endpoint"
    );
    assert_eq!(end.qp.state(), Ok(QueuePairState::Unconnected));
    end.qp.connect(&other.qp.endpoint().unwrap()).unwrap();
    assert_eq!(end.qp.state(), Ok(QueuePairState::Ready));
    assert_eq!(
        blamed(end.qp.connect(&other.qp.endpoint().unwrap())),
        "the queue pair"
    );
}

#[test]
fn two_ends_agree_on_the_smaller_mtu_and_read_depth() {
    let rig = Rig::new();
    let (mut a, cq) = (rig.end(), rig.cq());
    let mut b = QueuePair::rc(&rig.pd, &cq)
        .mtu(256)
        .read_depth(1)
        .build()
        .unwrap();
    connect(&mut a.qp, &mut b);
    let region = rig.pd.shared_region(3000, Access::READ).unwrap();
    region.write(0, &pattern(3000));
    a.qp.post_all((0..4).map(|_| Request::read(rig.room(3000), region.remote())))
        .unwrap();
    (0..4).for_each(|_| assert_eq!(a.done().bytes(), pattern(3000)));
}
