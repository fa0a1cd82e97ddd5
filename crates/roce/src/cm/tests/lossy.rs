//! Many connections at once, over a network that loses, repeats, delays and reorders.

use std::collections::HashMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::network::{CLIENT, Network, SERVER, reply};
use crate::cm::*;

const CONNECTIONS: u32 = 8;

/// Each end accepts, confirms, and disconnects as soon as it can. Returns their events' names.
fn event_histories(seed: u8) -> HashMap<(usize, CommId), Vec<&'static str>> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let mut net = Network::new();
    net.impairment = Box::new(move |_| {
        let copies = [0, 0, 1, 1, 1, 1, 1, 1, 1, 2][random.next_u32() as usize % 10];
        (0..copies)
            .map(|_| Duration::from_millis(random.next_u64() % 900))
            .collect()
    });
    for qpn in 0..CONNECTIONS {
        net.dial(qpn);
    }

    let mut event_histories: HashMap<_, Vec<_>> = HashMap::new();
    while let Some((end, output)) = net.next() {
        let (machine, now) = (&mut net.ends[end], net.now);
        let (id, name) = match output {
            CmOutput::Request(id, ..) => {
                machine.accept(now, id, reply(id.0), 0).unwrap();
                (id, "request")
            }
            CmOutput::Event(id, CmProtocolEvent::Accepted(..)) => {
                machine.confirm(now, id).unwrap();
                if id.0 % 2 == 0 {
                    machine.disconnect(now, id).unwrap();
                }
                (id, "accepted")
            }
            CmOutput::Event(id, CmProtocolEvent::Established) => {
                machine.close(now, id);
                (id, "established")
            }
            CmOutput::Event(id, CmProtocolEvent::Disconnected) => {
                machine.close(now, id);
                (id, "disconnected")
            }
            CmOutput::Event(id, CmProtocolEvent::TimeWaitOver) => (id, "over"),
            other => panic!("seed {seed}: {other:?}"),
        };
        event_histories.entry((end, id)).or_default().push(name);
    }
    net.assert_drains();
    event_histories
}

#[test]
fn each_connection_is_made_and_ended_exactly_once() {
    for seed in 0..=u8::MAX {
        let event_histories = event_histories(seed);
        assert_eq!(
            event_histories.len(),
            2 * CONNECTIONS as usize,
            "seed {seed}"
        );
        for ((end, _), story) in event_histories {
            let expected: &[&str] = match end {
                CLIENT => &["accepted", "disconnected", "over"],
                _ => &["request", "established", "disconnected", "over"],
            };
            assert_eq!(story, expected, "seed {seed}");
        }
    }
}

/// A message of any kind, with ids so small that they often name a connection.
fn noise() -> impl Strategy<Value = Mad> {
    (0x10..=0x18u8, 0..3u8, 0..3u8, any::<[u8; 256]>()).prop_map(
        |(kind, local, remote, mut bytes)| {
            bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
            bytes[16..18].copy_from_slice(&[0, kind]);
            bytes[24..32].copy_from_slice(&[0, 1, 0, local, 0, 0, 0, remote]);
            Mad::parse(&bytes).unwrap()
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn noise_leaves_nothing_behind(noise in proptest::collection::vec(noise(), 0..12)) {
        let mut net = Network::new();
        let mut ids = vec![net.establish(7)[CLIENT], net.dial(8)];
        net.lose(usize::MAX, |_| true);
        let machine = &mut net.ends[CLIENT];
        for mad in noise {
            machine.receive(net.now, SERVER, mad);
        }
        while let Some(output) = machine.next_output() {
            if let CmOutput::Request(id, ..) = output {
                ids.push(id);
            }
        }
        for id in ids {
            machine.close(net.now, id);
        }
        while net.next().is_some() {}
        prop_assert!(net.ends[CLIENT].is_empty());
    }
}
