use std::time::Duration;

use super::*;
use crate::{Qpn, Seed};

fn fault(spec: &str) -> Injection {
    spec.parse().unwrap()
}

/// Which of the first `occasions` a spec picks.
fn picked(spec: &str, seed: u64, occasions: u64) -> Vec<u64> {
    let (schedule, mut picked) = (fault(spec).selection.schedule, Vec::new());
    for nth in 1..=occasions {
        if schedule.fires_on(Seed(seed), nth, picked.len() as u64) {
            picked.push(nth);
        }
    }
    picked
}

#[test]
fn each_effect_is_read_with_its_values() {
    let write = |status| FaultEffect::Request {
        kind: RequestKind::Write,
        status,
    };
    let register = |errno| FaultEffect::Call {
        call: FaultableCall::of("ibv_reg_mr_iova2"),
        errno,
    };
    let micros = Duration::from_micros;
    for (spec, effect) in [
        ("call=ibv_reg_mr", register(libc::ENOMEM)),
        ("errno=efault, CALL = ibv_reg_mr,", register(libc::EFAULT)),
        ("call=ibv_reg_mr,errno=5", register(libc::EIO)),
        ("op=write", write(Status::General)),
        (
            "op=write,status=RETRY_EXC_ERR",
            write(Status::RetryExceeded),
        ),
        ("op=write,status=12", write(Status::RetryExceeded)),
        (
            "op=recv,status=IBV_WC_LOC_LEN_ERR",
            FaultEffect::Receive(Status::LocalLength),
        ),
        ("drop,nth=2", FaultEffect::Drop),
        ("corrupt=0.01", FaultEffect::Corrupt),
        ("delay=1.5ms", FaultEffect::Delay(micros(1500))),
        ("latency=20 µs", FaultEffect::Latency(micros(20))),
        ("bandwidth=2.5Gbit/s", FaultEffect::Bandwidth(2_500_000_000)),
        ("bandwidth=1MB/s", FaultEffect::Bandwidth(8_000_000)),
        ("bandwidth=1Mb/s", FaultEffect::Bandwidth(1_000_000)),
        (
            "port=down,for=1ms",
            FaultEffect::PortDown(Some(micros(1000))),
        ),
        ("fatal,after=0", FaultEffect::Fatal),
        ("cm=reject", FaultEffect::Reject(28)),
        ("cm=reject,reason=8", FaultEffect::Reject(8)),
    ] {
        assert_eq!(fault(spec).effect, effect, "{spec}");
    }
}

#[test]
fn a_small_qp_is_a_place_and_a_large_one_a_number() {
    let choice = |spec| fault(spec).selection.qp.unwrap();
    assert_eq!(choice("op=any,qp=2"), QpChoice::Created(2));
    assert_eq!(
        choice("op=any,qp=0x8002"),
        QpChoice::Numbered(Qpn::new(0x8002))
    );
}

#[test]
fn counts_pick_what_they_say() {
    for (spec, expected) in [
        ("drop,nth=3", &[3][..]),
        ("drop,nth=3..5", &[3, 4, 5]),
        ("drop,nth=8..", &[8, 9, 10]),
        ("drop,every=4", &[4, 8]),
        ("drop,nth=2..,every=4", &[2, 6, 10]),
        ("drop=100%,times=2", &[1, 2]),
    ] {
        assert_eq!(picked(spec, 0, 10), expected, "{spec}");
    }
}

#[test]
fn a_probability_is_kept_and_a_seed_repeats_it() {
    let [first, again, other] = [1, 1, 2].map(|seed| picked("drop=5%", seed, 20_000));
    assert_eq!(first, again);
    assert_ne!(first, other);
    assert!((900..1100).contains(&first.len()), "{}", first.len());
}

#[test]
fn a_bad_spec_is_refused_with_its_cause() {
    for (spec, cause) in [
        ("nth=3", "it names no fault"),
        ("dorp=5%", "\"dorp\" is not a key; did you mean drop?"),
        ("call=ibv_regmr", "did you mean ibv_reg_mr?"),
        ("call=ibv_ack_cq_events", "not a verbs or CM call that can"),
        ("call=ibv_reg_mr errno=EIO", "a comma must follow"),
        ("call=ibv_reg_mr,errno=ENOMEN", "did you mean ENOMEM?"),
        ("call=ibv_reg_mr,errno=0", "from 1 to 4095"),
        ("call=ibv_reg_mr,qp=1", "never fire: the call takes no QP"),
        ("call=ibv_reg_mr,nth=0", "a count from 1 up"),
        ("call=ibv_reg_mr,nth=5..3", "a count from 1 up"),
        ("call=ibv_reg_mr,nth=3,every=2", "such as nth=3.."),
        ("call=ibv_reg_mr,status=12", "status does not go with"),
        ("call", "call needs a value"),
        ("op=recv,status=RETRY_EXC_ERR", "for this op it must be one"),
        ("op=read,status=RNR_RETRY_EXC_ERR", "for this op"),
        ("op=send,status=SUCCESS", "for this op"),
        ("op=send,op=write", "op is given twice"),
        ("drop=0%", "could never fire"),
        ("drop=5", "a percentage"),
        ("drop=1", "a percentage"),
        ("drop=101%", "a percentage"),
        ("drop=5%,probability=1%", "its probability already"),
        ("drop=5%,corrupt=1%", "two faults"),
        ("drop=5%,for=0", "could never fire"),
        ("delay=10", "such as 10ms"),
        ("delay=99999999999999999999999s", "at most a year"),
        ("latency=1ms,nth=2", "nth does not go with"),
        ("bandwidth=10", "such as 10Gbit/s"),
        ("port=dwon", "did you mean down?"),
        ("port=down,qp=1", "give nth, every or probability too"),
        ("cut=node2", "such as host2"),
        ("kill=host0", "such as host2"),
        ("kill=host2,for=1s", "for does not go with"),
        ("cut=host2,nth=3", "nth does not go with"),
        ("device=fatal", "did you mean fatal?"),
        ("fatal,program=/bin/x", "no directory"),
        ("op=any,peer=host7", "an IP address"),
        ("op=\x1b[2J", "op is \"\\u{1b}[2J\""),
    ] {
        let message = spec.parse::<Injection>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_list_has_comments_and_any_line_ends_and_is_written_back() {
    let text = "# two; of them\r\n drop = 5% ; fatal # soon\r\n\r\nport=down\r";
    let list: Injections = text.parse().unwrap();
    assert_eq!(list.to_string(), "drop=5%;fatal;port=down");
    assert_eq!(list.to_string().parse(), Ok(list));
}

proptest::proptest! {
    #[test]
    fn no_text_panics(spec in "(call|op|drop|delay|bandwidth|port)=\\PC{0,6}(,(nth|qp|for)=\\PC{0,6})?") {
        let _ = spec.parse::<Injections>();
    }
}
