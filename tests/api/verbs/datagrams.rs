//! UD queue pairs.

use softverbs::*;

use crate::rig::*;

#[test]
fn a_datagram_comes_without_its_header_and_can_be_answered() {
    let rig = Rig::new();
    let srq = SharedReceiveQueue::ud(&rig.pd).depth(4).build().unwrap();
    let (mut asking, mut answering) = (rig.cq(), rig.cq());
    let mut client = QueuePair::ud(&rig.pd, &asking).qkey(7).build().unwrap();
    let mut server = QueuePair::ud(&rig.pd, &answering)
        .qkey(7)
        .shared_receives(&srq)
        .build()
        .unwrap();
    // Each has room for the payload, and no more.
    srq.post_receive(rig.room(8)).unwrap();
    client.post_receive(rig.room(6)).unwrap();

    let to_server = client.destination(&server.endpoint().unwrap()).unwrap();
    client
        .post(Request::send_to_with_immediate(
            rig.buffer(b"question"),
            &to_server,
            5,
        ))
        .unwrap();
    drop(to_server);
    assert_eq!(asking.wait(PATIENCE).unwrap().status(), Status::Success);
    let question = answering.wait(PATIENCE).unwrap().into_result().unwrap();
    assert_eq!(
        (question.bytes(), question.byte_len(), question.immediate()),
        (&b"question"[..], 8, Some(5))
    );
    let (origin, endpoint) = (question.origin().unwrap(), client.endpoint().unwrap());
    assert_eq!(origin.number(), client.number());
    match rig.device.port(1).unwrap().link_layer {
        LinkLayer::Ethernet => assert_eq!(origin.gid(), Some(endpoint.gid())),
        _ => assert_eq!(origin.lid(), endpoint.lid()),
    }

    let back = server.reply_to(&origin).unwrap();
    server
        .post(Request::send_to(b"answer", &back).unsignaled())
        .unwrap();
    let answer = asking.wait(PATIENCE).unwrap().into_result().unwrap();
    assert_eq!(
        (answer.bytes(), answer.origin().unwrap().number()),
        (&b"answer"[..], server.number())
    );
}

#[test]
fn a_datagram_fits_one_packet_and_stays_in_its_domain() {
    let rig = Rig::new();
    let (cq, foreign) = (rig.cq(), rig.device.protection_domain().unwrap());
    let [mut qp, other] = [&rig.pd, &foreign].map(|pd| QueuePair::ud(pd, &cq).build().unwrap());
    let [ours, theirs] =
        [&qp, &other].map(|from| from.destination(&qp.endpoint().unwrap()).unwrap());
    let long = rig.buffer(&pattern(rig.device.port(1).unwrap().mtu as usize + 1));
    assert_eq!(
        blamed(qp.post(Request::send_to(long, &ours))),
        "the length of the message"
    );
    assert_eq!(
        blamed(qp.post(Request::send_to(b"", &theirs))),
        "the destination"
    );
}
