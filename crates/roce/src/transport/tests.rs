use std::time::Duration;

use fastrand::Rng;

use super::sim::*;
use super::*;
use crate::packet::{
    AtomicEth, Feth, Nak, Packet, PacketHeader, PacketOp, Reth, Syndrome, TransportService,
};
use softverbs_model::retry::RetryPolicy;
use softverbs_model::{Access, Atomic, ImmOrInv, Key, Qpn};

fn rc() -> Sim {
    Sim::new(TransportService::Rc, config(), 0)
}

fn send(length: u32) -> WqeOp {
    let imm_or_inv = ImmOrInv::None;
    WqeOp::Send { length, imm_or_inv }
}

fn random_work(rng: &mut Rng) -> (WqeOp, Vec<u8>) {
    let length = match rng.u8(..8) {
        0 => 0,
        1 => rng.u32(1..4) * MTU,
        2 => rng.u32(..70 * MTU),
        _ => rng.u32(..4 * MTU),
    };
    let target = range(rng.u64(..=MEMORY_LEN as u64 - u64::from(length)), length);
    let word = range(8 * rng.u64(..4), 8);
    let atomic = |operation| {
        WqeOp::Atomic(AtomicEth {
            word: word.start(),
            operation,
        })
    };
    let number = rng.u32(..);
    let (work, length) = match rng.u8(..12) {
        0..3 => {
            let notices = [
                ImmOrInv::None,
                ImmOrInv::Immediate(number),
                ImmOrInv::Invalidate(KEY),
            ];
            let imm_or_inv = notices[rng.usize(..3)];
            (WqeOp::Send { length, imm_or_inv }, length)
        }
        3..5 => {
            let immediate = rng.bool().then_some(number);
            (WqeOp::Write { target, immediate }, length)
        }
        5..7 => (WqeOp::Read(target), length),
        7 => (atomic(Atomic::FetchAdd(number.into())), 8),
        8 => {
            let (compare, swap) = (0, number.into());
            (atomic(Atomic::CompareSwap { compare, swap }), 8)
        }
        9 => (WqeOp::AtomicWrite(word), 8),
        10 => {
            let feth = Feth {
                placement: Access::FLUSH_GLOBAL,
                whole_region: false,
            };
            (WqeOp::Flush(feth, target), 0)
        }
        _ => (WqeOp::Local, 0),
    };
    let mut buffer = vec![0; length as usize];
    rng.fill(&mut buffer);
    (work, buffer)
}

/// The reference model: executes a request directly, and returns its visible effect.
fn perform(work: WqeOp, buffer: &mut [u8], memory: &mut [u8]) -> Option<Effect> {
    let bytes = |range: Reth| range.address as usize..range.address as usize + buffer.len();
    match work {
        WqeOp::Send { imm_or_inv, .. } => Some(Effect::Received(buffer.to_vec(), imm_or_inv)),
        WqeOp::Write { target, immediate } => {
            memory[bytes(target)].copy_from_slice(buffer);
            Some(Effect::Written(target, immediate))
        }
        WqeOp::AtomicWrite(target) => {
            memory[bytes(target)].copy_from_slice(buffer);
            Some(Effect::Written(target, None))
        }
        WqeOp::Read(source) => {
            buffer.copy_from_slice(&memory[bytes(source)]);
            None
        }
        WqeOp::Atomic(atomic) => {
            let word = &mut memory[bytes(range(atomic.word.address, 8))];
            buffer.copy_from_slice(&apply_atomic(word, atomic.operation).to_ne_bytes());
            Some(Effect::Atomic(atomic))
        }
        WqeOp::Flush(_, range) => Some(Effect::Flushed(range)),
        WqeOp::Local => None,
    }
}

fn random_impairments(rng: &mut Rng) -> Impairments {
    let mut chance = || [0.0, 0.01, 0.05, 0.2][rng.usize(..4)];
    Impairments {
        loss: chance(),
        duplication: chance(),
        delay: chance(),
    }
}

#[test]
fn reliable_services_do_everything_once_and_in_order() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let service = [TransportService::Rc, TransportService::Xrc { srq: 0 }][rng.usize(..2)];
        let config = RequesterConfig {
            max_rd_atomic: rng.u8(1..=16),
            retry: RetryPolicy {
                timeout: None,
                ..config().retry
            },
            ..config()
        };
        let mut sim = Sim::new(service, config, seed);
        sim.impairments = random_impairments(rng);
        sim.server.no_receive = [0.0, 0.3][rng.usize(..2)];
        sim.server.busy = [0.0, 0.02][rng.usize(..2)];

        let mut memory = sim.server.memory.clone();
        let (mut effects, mut completions) = (Vec::new(), Vec::new());
        let mut reading = false;
        for _ in 0..16 {
            let (work, mut buffer) = random_work(rng);
            // Without a fence, a read that is repeated may see a later store.
            let stores = !matches!(work, WqeOp::Read(_) | WqeOp::Send { .. } | WqeOp::Local);
            sim.post(work, buffer.clone()).request.fence = reading && stores;
            reading = matches!(work, WqeOp::Read(_)) || (reading && !stores);
            effects.extend(perform(work, &mut buffer, &mut memory));
            completions.push(Ok(buffer));
            if rng.u8(..4) == 0 {
                sim.step();
            }
        }
        sim.run();
        assert_eq!(sim.client.completions, completions, "seed {seed}");
        assert_eq!(sim.server.effects, effects, "seed {seed}");
        assert_eq!(sim.server.memory, memory, "seed {seed}");
    }
}

#[test]
fn a_responder_that_takes_over_does_nothing_twice() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let config = RequesterConfig {
            retry: RetryPolicy {
                timeout: None,
                ..config().retry
            },
            ..config()
        };
        let mut sim = Sim::new(TransportService::Xrc { srq: 0 }, config, seed);
        sim.impairments.loss = 0.2;
        let mut memory = sim.server.memory.clone();
        let (mut effects, mut completions, mut atomics) = (Vec::new(), Vec::new(), Vec::new());
        let mut psn = FIRST_PSN;
        for _ in 0..16 {
            let (work, mut buffer) = random_work(rng);
            sim.post(work, buffer.clone()).request.fence = true;
            effects.extend(perform(work, &mut buffer, &mut memory));
            if let WqeOp::Atomic(_) = work {
                atomics.push((psn, u64::from_ne_bytes(buffer[..].try_into().unwrap())));
            }
            psn = psn.after(work.psns(MTU) as u32);
            completions.push(Ok(buffer));
        }
        while sim.step() {
            let is_atomic = |effect: &&Effect| matches!(effect, Effect::Atomic(_));
            let done = sim.server.effects.iter().filter(is_atomic).count();
            if rng.u8(..4) == 0 {
                let progress = sim.responder.progress();
                (sim.responder).resume(progress, atomics[..done].iter().copied());
            }
        }
        assert_eq!(sim.client.completions, completions, "seed {seed}");
        assert_eq!(sim.server.effects, effects, "seed {seed}");
    }
}

#[test]
fn an_unreliable_connection_delivers_whole_messages_or_nothing() {
    let mut delivered = 0;
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let mut sim = Sim::new(TransportService::Uc, config(), seed);
        sim.impairments = random_impairments(rng);
        sim.server.no_receive = 0.1;
        let mut sent = Vec::new();
        for _ in 0..16 {
            let bytes: Vec<u8> = (0..rng.u32(..4 * MTU)).map(|_| rng.u8(..)).collect();
            sim.post(send(bytes.len() as u32), bytes.clone());
            sent.push(Effect::Received(bytes, ImmOrInv::None));
        }
        sim.run();
        assert!(sim.client.queue.is_empty() && sim.responses == 0);
        let effects = &sim.server.effects;
        assert!(effects.iter().all(|it| sent.contains(it)), "seed {seed}");
        delivered += effects.len();
    }
    assert!(delivered > 500 * 8, "{delivered}");
}

#[test]
fn a_paced_sender_does_not_fill_the_buffer_of_a_receiver_that_is_a_millisecond_late() {
    const BUFFER_PACKETS: usize = 200;
    let mut sim = Sim::new(TransportService::Uc, config(), 0);
    let buffer_len = BUFFER_PACKETS * (1024 + MTU as usize);
    sim.client.pace = Some(Pacer::new(sim.start, buffer_len));
    for _ in 0..50 {
        sim.post(send(100 * MTU), vec![1; 100 * MTU as usize]);
    }
    let mut sent = vec![(Duration::ZERO, 0)];
    while sim.step() {
        sent.push((sim.elapsed(), sim.requests));
    }
    for (time, count) in &sent {
        let late = sent.partition_point(|(later, _)| *later <= *time + Duration::from_millis(1));
        assert!(sent[late - 1].1 - count < BUFFER_PACKETS, "at {time:?}");
    }
    assert_eq!(sim.server.effects.len(), 50);
    assert_eq!(sim.elapsed().as_millis(), 49);
}

#[test]
fn a_pause_in_a_nearly_full_window_causes_no_retransmission() {
    for buffer_packets in 10..100 {
        let mut sim = rc();
        sim.post(send(2 * MTU), vec![1; 2 * MTU as usize]);
        sim.impairments.loss = 1.0;
        sim.step();
        sim.impairments.loss = 0.0;
        sim.run();

        let before = sim.requests;
        sim.client.pace = Some(Pacer::new(sim.now, buffer_packets * (1024 + MTU as usize)));
        sim.post(send(100 * MTU), vec![2; 100 * MTU as usize]);
        sim.run();
        assert_eq!(sim.requests - before, 100, "{buffer_packets}");
    }
}

#[test]
fn a_calm_network_sees_no_packet_twice_and_one_ack_for_a_batch() {
    let mut sim = rc();
    for _ in 0..10 {
        sim.post(send(3 * MTU), vec![1; 3 * MTU as usize]);
    }
    sim.run();
    assert_eq!((sim.requests, sim.responses), (30, 1));
    assert_eq!(sim.requester.take_retransmitted(), 0);
}

#[test]
fn the_window_grows_in_calm_and_halves_on_loss() {
    let mut sim = rc();
    sim.post(send(1 << 20), vec![0; 1 << 20]);
    let mut round_trip = |loss| {
        let before = sim.requests;
        sim.impairments.loss = loss;
        sim.step();
        sim.impairments.loss = 0.0;
        sim.step();
        sim.requests - before
    };
    let bursts: Vec<_> = (0..50).map(|_| round_trip(0.0)).collect();
    assert_eq!((bursts[0], bursts[49]), (32, 256));
    round_trip(0.05);
    assert!((128..140).contains(&round_trip(0.0)));
}

#[test]
fn congestion_halves_the_window_once_for_each_round_trip_and_repeats_nothing() {
    let mut sim = rc();
    sim.post(send(1 << 20), vec![0; 1 << 20]);
    let header = PacketHeader::new(
        TransportService::Rc,
        PacketOp::Congestion,
        Qpn::new(7),
        Psn::default(),
    );
    let notification = Packet {
        header,
        payload: &[0; 16],
    }
    .to_vec();
    let mut round_trip = |notifications| {
        let before = sim.requests;
        sim.step();
        (0..notifications).for_each(|_| sim.deliver(&notification));
        sim.step();
        sim.requests - before
    };
    (0..50).for_each(|_| _ = round_trip(0));
    assert_eq!(round_trip(10), 256);
    assert!((128..150).contains(&round_trip(10)));
    assert!((64..90).contains(&round_trip(0)));
    assert_eq!(sim.requester.take_retransmitted(), 0);
}

#[test]
fn congestion_pauses_a_paced_sender() {
    let now = rc().now;
    let mut pace = Pacer::new(now, 1 << 20);
    (0..10).for_each(|_| pace.pause(now));
    let again = pace.admit(now, MTU).unwrap_err();
    assert!(again < now + Duration::from_millis(1));
    assert_eq!(pace.admit(again, MTU), Ok(()));
}

#[test]
fn a_nearly_full_window_waits_for_room_for_a_batch() {
    let mut sim = rc();
    sim.post(send(25 * MTU), vec![1; 25 * MTU as usize]);
    sim.requester.advance(sim.now, &mut sim.client);
    sim.post(send(MTU), vec![2; MTU as usize]);
    sim.requester.advance(sim.now, &mut sim.client);
    assert_eq!(sim.client.outbox.len(), 25);
    sim.run();
    assert_eq!(sim.requests, 26);
    assert!(matches!(sim.client.completions[..], [Ok(_), Ok(_)]));
}

#[test]
fn silence_fails_the_head_after_its_timeouts_whatever_the_probes() {
    let mut sim = rc();
    sim.impairments.loss = 1.0;
    sim.post(send(0), vec![]);
    sim.post(send(0), vec![]);
    sim.run();
    assert_eq!(
        sim.client.completions,
        [Err(RequesterError::RetriesExceeded)]
    );
    assert_eq!(sim.elapsed(), 8 * config().retry.timeout.unwrap());
}

#[test]
fn a_busy_responder_uses_up_no_retry() {
    let config = RequesterConfig {
        retry: RetryPolicy {
            retries: 0,
            rnr_retries: Some(0),
            ..config().retry
        },
        ..config()
    };
    for calm_steps in 0..3 {
        for work in [send(100 * MTU), WqeOp::Read(range(0, 100 * MTU))] {
            let mut sim = Sim::new(TransportService::Rc, config, 0);
            sim.post(work, vec![0; 100 * MTU as usize]);
            (0..calm_steps).for_each(|_| _ = sim.step());
            sim.server.busy = 1.0;
            while sim.elapsed() < Duration::from_secs(3) {
                assert!(sim.step(), "{:?}", sim.client.completions);
            }
            sim.server.busy = 0.0;
            sim.run();
            assert!(matches!(sim.client.completions[..], [Ok(_)]));
        }
    }
}

#[test]
fn a_wrong_first_psn_exceeds_the_retries() {
    for first_psn in [Psn::new(0xff_0000), Psn::new(0x1000)] {
        let config = RequesterConfig {
            first_psn,
            ..config()
        };
        let mut sim = Sim::new(TransportService::Rc, config, 0);
        sim.post(send(0), vec![]);
        sim.run();
        assert_eq!(
            sim.client.completions,
            [Err(RequesterError::RetriesExceeded)]
        );
        assert_eq!(sim.server.effects, []);
    }
}

#[test]
fn rnr_retries_wait_for_the_responders_timer_and_run_out() {
    let config = RequesterConfig {
        retry: RetryPolicy {
            rnr_retries: Some(2),
            ..config().retry
        },
        ..config()
    };
    let mut sim = Sim::new(TransportService::Rc, config, 0);
    sim.server.no_receive = 1.0;
    sim.post(send(0), vec![]);
    sim.run();
    assert_eq!(
        sim.client.completions,
        [Err(RequesterError::RnrRetriesExceeded)]
    );
    assert_eq!(sim.requests, 3);
    assert_eq!(sim.elapsed(), Duration::from_micros(3 * 100 + 2 * 640));
}

#[test]
fn a_failure_completes_after_the_requests_before_it() {
    let source = Reth {
        key: Key(1),
        ..range(0, 1)
    };
    let mut remote = rc();
    remote.post(send(1), vec![7]);
    remote.post(WqeOp::Read(source), vec![0]);
    let mut local = rc();
    local.post(send(1), vec![7]);
    local.post(send(1), vec![]).buffer = None;
    for (mut sim, failure) in [
        (remote, RequesterError::Remote(Nak::RemoteAccess)),
        (local, RequesterError::Local(())),
    ] {
        sim.post(send(1), vec![8]);
        sim.run();
        assert_eq!(sim.client.completions, [Ok(vec![7]), Err(failure)]);
        assert_eq!(
            sim.server.effects,
            [Effect::Received(vec![7], ImmOrInv::None)]
        );
    }
}

#[test]
fn max_rd_atomic_bounds_the_reads_in_flight() {
    let mut sim = rc();
    for _ in 0..6 {
        sim.post(WqeOp::Read(range(0, 1)), vec![0]);
    }
    sim.step();
    assert_eq!(sim.requests, usize::from(config().max_rd_atomic));
}

#[test]
fn a_requester_with_another_mtu_gets_an_error() {
    let config = RequesterConfig {
        mtu: 2 * MTU,
        ..config()
    };
    for (work, failure) in [
        (send(2 * MTU), RequesterError::Remote(Nak::InvalidRequest)),
        (WqeOp::Read(range(0, 2 * MTU)), RequesterError::BadResponse),
    ] {
        let mut sim = Sim::new(TransportService::Rc, config, 0);
        sim.post(work, vec![0; 2 * MTU as usize]);
        sim.run();
        assert_eq!(sim.client.completions, [Err(failure)]);
    }
}

/// Passes these packets to the responder in order, and returns what it did with the last.
fn feed(sim: &mut Sim, packets: &[(PacketOp, u32)]) -> Disposition {
    let mut verdict = Disposition::Accepted;
    for (psn, &(operation, length)) in (FIRST_PSN.get()..).zip(packets) {
        let header = PacketHeader::new(TransportService::Rc, operation, Qpn::new(2), Psn::new(psn));
        let payload = &vec![0; length as usize];
        verdict = (sim.responder).receive(&Packet { header, payload }, &mut sim.server);
    }
    sim.responder.respond(&mut sim.server);
    verdict
}

#[test]
fn only_an_older_packet_of_an_unreliable_service_is_overtaken() {
    let only = PacketOp::Send {
        first: true,
        last: true,
        imm_or_inv: ImmOrInv::None,
    };
    for (service, expected) in [
        (TransportService::Uc, [true, true, false, false]),
        (TransportService::Rc, [false; 4]),
    ] {
        let packet = |offset| Packet {
            header: PacketHeader::new(
                service,
                only,
                Qpn::new(2),
                Psn::new(FIRST_PSN.get() + offset),
            ),
            payload: &[],
        };
        let mut sim = Sim::new(service, config(), 0);
        for offset in [0, 100] {
            sim.responder.receive(&packet(offset), &mut sim.server);
        }
        let found = [0, 99, 101, 500].map(|offset| sim.responder.is_overtaken(&packet(offset)));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_broken_protocol_is_an_invalid_request() {
    use ProtocolViolation::*;
    let send = |first, last| PacketOp::Send {
        first,
        last,
        imm_or_inv: ImmOrInv::None,
    };
    let write = |length: Option<u32>, last| PacketOp::Write {
        target: length.map(|length| range(0, length)),
        last,
        immediate: None,
    };
    let begun = (send(true, false), MTU);
    let short = |length| PacketLength { length, mtu: MTU };
    let cases: [(&[_], _); 11] = [
        (&[(PacketOp::Reserved(0x15), 0)], ReservedOpcode),
        (&[(send(false, true), 1)], OpcodeOrder),
        (&[begun, begun], OpcodeOrder),
        (&[begun, (write(None, true), 1)], OpcodeOrder),
        (&[begun, (PacketOp::Read(range(0, 1)), 0)], OpcodeOrder),
        (&[(send(true, false), MTU - 1)], short(15)),
        (&[begun, (send(false, true), 0)], short(0)),
        (&[(write(Some(4), true), 8)], MessageLength),
        (&[(write(Some(MTU), false), MTU)], MessageLength),
        (&[(PacketOp::Read(range(0, u32::MAX)), 0)], MessageLength),
        (&[(PacketOp::AtomicWrite(range(0, 8)), 4)], MessageLength),
    ];
    for (packets, violation) in cases {
        let mut sim = rc();
        assert_eq!(feed(&mut sim, packets), Disposition::Invalid(violation));
        assert_eq!(sim.server.effects, [Effect::Violated(violation)]);
        let nak = Packet::parse(&sim.server.outbox[0]).unwrap().header;
        let syndrome = Syndrome::Fatal(Nak::InvalidRequest);
        assert!(matches!(nak.operation, PacketOp::Ack(aeth) if aeth.syndrome == syndrome));
    }
}

#[test]
fn a_long_read_from_another_implementation_is_answered_in_bursts() {
    let mut sim = rc();
    sim.server.memory.resize(1000 * MTU as usize, 0);
    feed(&mut sim, &[(PacketOp::Read(range(0, 1000 * MTU)), 0)]);
    assert!(sim.server.outbox.len() < 200);
    while sim.responder.owes_response() {
        sim.responder.respond(&mut sim.server);
    }
    assert_eq!(sim.server.outbox.len(), 1000);
}
