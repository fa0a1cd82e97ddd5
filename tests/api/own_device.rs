//! Profiles, faults and the checker, for one test's device alone.

use std::time::Duration;

use softverbs::testing::{TestDevice, TestDeviceBuilder};
use softverbs::*;

use crate::rig::*;

fn rig(builder: TestDeviceBuilder) -> Rig {
    Rig::on(builder.build().unwrap())
}

fn own(rig: &Rig) -> &TestDevice {
    rig.own.as_ref().unwrap()
}

/// Gives the line of its mistake.
fn send_without_a_receive(rig: &Rig) -> u32 {
    let [mut a, _b] = rig.pair_of(|pd, cq| QueuePair::rc(pd, cq).rnr_retries(0));
    let (posted, line) = (a.qp.post(Request::send(b"")), line!());
    assert_eq!(
        (posted.is_ok(), a.next().status()),
        (true, Status::RnrRetryExceeded)
    );
    line
}

#[test]
fn a_profile_and_a_fault_are_one_devices_alone() {
    let odd = rig(TestDevice::builder()
        .profile("mthca-memfree")
        .fault("call=ibv_reg_mr,errno=ENOMEM"));
    let plain = rig(TestDevice::builder());
    assert_eq!(
        [&odd, &plain].map(|rig| rig.device.limits().segments),
        [27, 32]
    );
    assert!(plain.pd.buffer(1).is_ok());
    assert!(matches!(
        odd.pd.buffer(1),
        Err(Error::Call {
            function: "ibv_reg_mr",
            errno: libc::ENOMEM,
            ..
        })
    ));
    assert_eq!([&odd, &plain].map(|rig| own(rig).faults_fired()), [1, 0]);
}

#[test]
fn findings_are_one_devices_alone_and_point_at_the_tests_line() {
    // Later rounds get the checkers of earlier ones.
    for _ in 0..2 {
        let [guilty, innocent] = [(); 2].map(|()| rig(TestDevice::builder().checked()));
        let _busy = innocent.pair();
        send_without_a_receive(&rig(TestDevice::builder().variable("SOFTVERBS_LOG", "off")));
        let line = send_without_a_receive(&guilty);
        let findings = own(&guilty).take_findings();
        assert_eq!(
            findings
                .iter()
                .map(|finding| finding.rule())
                .collect::<Vec<_>>(),
            ["no-receive"]
        );
        let text = findings[0].to_string();
        let blame = text
            .lines()
            .find(|line| line.contains("posted at"))
            .unwrap();
        assert!(blame.ends_with(&format!("own_device.rs:{line}")), "{text}");
        assert!(
            own(&guilty).take_findings().is_empty() && own(&innocent).take_findings().is_empty()
        );
    }
}

#[test]
#[should_panic = "the checker found an error: no-receive"]
fn an_error_that_nobody_looked_at_fails_the_test() {
    send_without_a_receive(&rig(TestDevice::builder().checked()));
}

#[test]
fn a_fault_can_be_armed_and_cleared_and_is_not_blamed_on_the_program() {
    let rig = rig(TestDevice::builder().checked());
    let [mut a, mut b] = rig.pair();
    b.qp.post_receives([Sink::empty(), Sink::empty()]).unwrap();
    let fault = own(&rig).inject("call=ibv_post_send,errno=ENOMEM").unwrap();
    let refused =
        a.qp.post_all([
            Request::send(rig.buffer(b"")),
            Request::send(rig.buffer(b"")),
        ])
        .unwrap_err();
    assert_eq!(
        (
            refused.posted(),
            refused.refused(),
            refused.into_buffers().len(),
            fault.fired()
        ),
        (0, 2, 2, 1)
    );
    fault.clear();
    assert_eq!(a.run(Request::send(b"")).status(), Status::Success);

    own(&rig).inject("op=send,status=RETRY_EXC_ERR").unwrap();
    let failed = a.run(Request::send(rig.buffer(b"kept")));
    assert_eq!(
        (failed.status(), failed.bytes()),
        (Status::RetryExceeded, &b"kept"[..])
    );
}

#[test]
fn a_bind_that_is_refused_leaves_the_window_as_it_was() {
    let rig = rig(TestDevice::builder().fault("call=ibv_post_send,nth=2"));
    let ([mut a, _b], mut window) = (rig.pair(), rig.pd.window().unwrap());
    let region = rig.pd.shared_region(8, Access::WINDOWS).unwrap();
    let bound = a.run(Request::bind(&mut window, region.slice(..4), Access::READ));
    let before = window.remote();
    let again = Request::bind(&mut window, region.slice(4..), Access::READ);
    assert_eq!(a.qp.post(again).unwrap_err().refused(), 1);
    assert_eq!((bound.status(), window.remote()), (Status::Success, before));
    assert_eq!(
        a.run(Request::invalidate(&window)).status(),
        Status::Success
    );
}

#[test]
fn a_failed_unreliable_request_flushes_the_receives_too() {
    let rig = rig(TestDevice::builder().fault("op=send,status=LOC_PROT_ERR"));
    let [mut a, _b] = rig.pair_of(QueuePair::uc);
    let mut ud = QueuePair::ud(&rig.pd, &a.cq).build().unwrap();
    let mut check = || {
        let ends = [(); 2].map(|()| a.cq.wait(PATIENCE).unwrap().status());
        assert_eq!(ends, [Status::LocalProtection, Status::Flushed]);
    };
    a.qp.post_receive(rig.room(8)).unwrap();
    a.qp.post(Request::send(b"lost")).unwrap();
    check();
    let itself = ud.destination(&ud.endpoint().unwrap()).unwrap();
    ud.post_receive(rig.room(8)).unwrap();
    ud.post(Request::send_to(b"lost", &itself)).unwrap();
    check();
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_keeps_its_buffers() {
    let rig = rig(TestDevice::builder().fault("call=ibv_destroy_qp,errno=EBUSY"));
    let ([mut a, End { mut qp, cq }], pool) = (rig.pair(), rig.pd.pool(1, 8).unwrap());
    own(&rig).inject("call=ibv_modify_qp,errno=EINVAL").unwrap();
    qp.post_receives(pool.drain()).unwrap();
    drop((qp, cq));
    assert_eq!(
        (a.run(Request::send(b"lands")).status(), pool.available()),
        (Status::Success, 0)
    );
}

#[test]
fn a_region_that_cannot_be_deregistered_keeps_its_pages() {
    let rig = rig(TestDevice::builder().fault("call=ibv_dereg_mr,errno=EBUSY"));
    let ([mut a, _b], region) = (rig.pair(), rig.pd.shared_region(5, Access::READ).unwrap());
    region.write(0, b"there");
    let remote = region.remote();
    drop(region);
    assert_eq!(a.run(Request::read(rig.room(5), remote)).bytes(), b"there");
}

#[test]
fn a_port_that_goes_down_and_up_raises_events() {
    let rig = rig(TestDevice::builder());
    let events = rig.device.events();
    let next = || {
        events
            .wait(PATIENCE)
            .map(|event| (event.kind, event.subject))
            .unwrap()
    };
    let outage = own(&rig).inject("port=down").unwrap();
    assert_eq!(
        (next(), rig.device.port(1).unwrap().is_active),
        ((EventKind::PortError, Subject::Port(1)), false)
    );
    outage.clear();
    assert_eq!(next(), (EventKind::PortActive, Subject::Port(1)));
}

#[test]
fn an_srq_refills_itself_on_an_adapter_whose_event_never_comes() {
    let rig = rig(TestDevice::builder().profile("mthca-memfull"));
    let (events, pool, mut sender, mut cq) = (
        rig.device.events(),
        rig.pd.pool(8, 1).unwrap(),
        rig.end(),
        rig.cq(),
    );
    let srq = SharedReceiveQueue::rc(&rig.pd)
        .depth(4)
        .refill(&pool, 2)
        .build()
        .unwrap();
    let mut qp = QueuePair::rc(&rig.pd, &cq)
        .shared_receives(&srq)
        .build()
        .unwrap();
    connect(&mut sender.qp, &mut qp);
    for count in 0..20 {
        sender.qp.post(Request::send(&[count])).unwrap();
        assert_eq!(cq.wait(PATIENCE).unwrap().bytes(), [count]);
    }
    assert_eq!(events.poll(), None);
}

#[test]
fn devices_meet_only_if_they_are_put_beside_each_other() {
    let (first, stranger) = (rig(TestDevice::builder()), rig(TestDevice::builder()));
    let second = rig(TestDevice::builder().beside(own(&first)));
    let [listener, _same_port] =
        [&first, &stranger].map(|rig| Listener::bind(&rig.pd, "127.0.0.1:7471").unwrap());
    let options = ConnectionOptions::new().timeout(PATIENCE);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            options
                .connect(&second.pd, "127.0.0.1:7471")
                .unwrap()
                .send(b"hello")
                .unwrap()
        });
        assert_eq!(
            listener.accept(PATIENCE).unwrap().receive(&mut [0; 5]),
            Ok(Some(&b"hello"[..]))
        );
    });
    assert_eq!(
        _same_port.accept(Duration::ZERO).unwrap_err(),
        Error::TimedOut
    );
}

#[test]
fn the_owner_comes_back_only_from_memory_that_is_not_registered() {
    let rig = rig(TestDevice::builder().fault("call=ibv_reg_mr,nth=1"));
    let owner = rig.pd.register(vec![7]).unwrap_err().into_owner();
    let region = rig.pd.register_shared(owner, Access::WRITE).unwrap();
    (own(&rig).inject("call=ibv_dereg_mr,errno=EBUSY,nth=1")).unwrap();
    let region = region.into_owner::<Vec<u8>>().unwrap_err();
    assert_eq!(contents(&region), [7]);
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), [7]);
}

#[test]
fn a_bad_setting_is_named() {
    for (builder, cause) in [
        (TestDevice::builder().profile("mlx6"), "mlx6"),
        (
            TestDevice::builder().fault("call=ibv_reg_mrr,errno=ENOMEM"),
            "ibv_reg_mrr",
        ),
        (
            TestDevice::builder().variable("SOFTVERBS_LNK", "udp"),
            "SOFTVERBS_LNK",
        ),
        (
            TestDevice::builder().variable("SOFTVERBS_DEVICES", "2"),
            "SOFTVERBS_DEVICES",
        ),
    ] {
        let error = builder.build().unwrap_err();
        assert!(
            matches!(&error, Error::Setting { reason, .. } if reason.contains(cause)),
            "{error}"
        );
    }
}

#[test]
fn the_built_in_device_says_why_it_refuses() {
    let rig = rig(TestDevice::builder().variable("SOFTVERBS_MEMLOCK", "65536"));
    let error = rig.pd.buffer(1 << 20).unwrap_err().to_string();
    assert!(
        error.starts_with("ibv_reg_mr: ") && error.contains("65536"),
        "{error}"
    );
}
