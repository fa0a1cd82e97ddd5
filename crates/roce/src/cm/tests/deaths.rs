//! Tests with peers that die without disconnecting, and hosts whose UDP port is closed.

use std::time::Duration;

use super::network::{CLIENT, Network, SERVER, machine, reply, successor};
use crate::cm::*;
use softverbs_model::Qpn;

const MINUTE: Duration = Duration::from_secs(60);

fn with_probe_policy(policy: fn(usize) -> ProbePolicy) -> Network {
    let mut net = Network::new();
    net.ends[CLIENT] = machine(CLIENT, 0).with_probe_policy(policy);
    net
}

fn is_probe(message: &CmMessage) -> bool {
    matches!(message, CmMessage::Mra(_))
}

/// Takes the client's next message off the network, at the time when it is sent.
fn intercept(net: &mut Network) -> Mad {
    loop {
        match net.ends[CLIENT].next_output() {
            Some(CmOutput::Send(_, mad)) => return mad,
            Some(other) => panic!("{other:?}"),
            None => {
                net.now = net.ends[CLIENT].deadline().expect("a message to come");
                net.ends[CLIENT].expire(net.now);
            }
        }
    }
}

/// Connects the client's QP 9 to a second process at the server's address.
fn establish_with_another(net: &mut Network) {
    net.ends[SERVER] = successor(SERVER);
    net.establish(9);
}

#[test]
fn a_process_gets_one_probe_a_round_and_silence_is_no_death() {
    let mut net = with_probe_policy(|_| ProbePolicy::Always);
    (0..10).for_each(|qpn| _ = net.establish(qpn));
    let before = net.sent.len();
    assert_eq!(net.next_within(MINUTE), None);
    assert_eq!((net.count(is_probe), net.sent.len() - before), (85, 85));
}

#[test]
fn a_refused_probe_ends_the_connections_of_that_process_only() {
    let mut net = with_probe_policy(|_| ProbePolicy::Always);
    net.establish(7);
    net.establish(8);
    establish_with_another(&mut net);
    let (death, refusal) = (net.now, intercept(&mut net).rejection().unwrap());
    assert!(net.now - death < Duration::from_secs(1));
    net.ends[CLIENT].receive(net.now, SERVER, refusal);
    assert_eq!(
        [net.event(CLIENT), net.event(CLIENT)],
        [CmProtocolEvent::Disconnected, CmProtocolEvent::Disconnected]
    );
    assert_eq!(
        [net.event(CLIENT), net.event(CLIENT)],
        [CmProtocolEvent::TimeWaitOver, CmProtocolEvent::TimeWaitOver]
    );
    assert_eq!(net.next_within(MINUTE), None);
}

#[test]
fn one_probe_that_finds_the_port_closed_ends_all_that_were_probed() {
    let mut net = with_probe_policy(|_| ProbePolicy::Always);
    net.establish(7);
    establish_with_another(&mut net);
    let probe = intercept(&mut net);
    net.ends[CLIENT].message_bounced(net.now, SERVER, &probe);
    assert_eq!(
        [net.event(CLIENT), net.event(CLIENT)],
        [CmProtocolEvent::Disconnected, CmProtocolEvent::Disconnected]
    );
}

#[test]
fn a_late_error_spares_a_process_that_has_come_since() {
    let mut net = with_probe_policy(|_| ProbePolicy::Always);
    net.establish(7);
    let probe = intercept(&mut net);
    establish_with_another(&mut net);
    net.ends[CLIENT].message_bounced(net.now, SERVER, &probe);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::TimeWaitOver);
    assert_eq!(net.next_within(MINUTE), None);
}

#[test]
fn only_an_error_for_a_connected_qp_counts() {
    let mut net = with_probe_policy(|_| ProbePolicy::Always);
    net.establish(7);
    net.ends[CLIENT].packet_bounced(net.now, SERVER, Qpn::new(8));
    net.ends[CLIENT].packet_bounced(net.now, 9, Qpn::new(7));
    assert_eq!(net.next_within(MINUTE), None);
    net.ends[CLIENT].packet_bounced(net.now, SERVER, Qpn::new(7));
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
}

#[test]
fn probes_on_suspicion_come_to_an_end() {
    let mut net = with_probe_policy(|_| ProbePolicy::OnSuspicion);
    net.establish(7);
    assert_eq!(net.ends[CLIENT].deadline(), None);
    net.ends[CLIENT].suspect(net.now);
    assert_eq!(net.next_within(MINUTE), None);
    assert_eq!(
        (net.count(is_probe), net.ends[CLIENT].deadline()),
        (7, None)
    );
}

#[test]
fn a_request_that_finds_the_port_closed_twice_is_rejected() {
    let mut net = Network::new();
    let start = net.now;
    net.dial(7);
    for _ in 0..2 {
        let request = intercept(&mut net);
        net.ends[CLIENT].message_bounced(net.now, SERVER, &request);
    }
    let rejection = CmProtocolEvent::Rejected(RejectReason::INVALID_SERVICE_ID, Padded::default());
    assert_eq!(net.event(CLIENT), rejection);
    assert_eq!(net.now - start, Duration::from_millis(250));
    net.assert_drains();
}

#[test]
fn a_server_that_opens_its_port_a_moment_late_is_reached() {
    let mut net = Network::new();
    net.dial(7);
    let request = intercept(&mut net);
    net.ends[CLIENT].message_bounced(net.now, SERVER, &request);
    let id = net.incoming();
    net.ends[SERVER].accept(net.now, id, reply(7), 0).unwrap();
    assert!(matches!(net.event(CLIENT), CmProtocolEvent::Accepted(..)));
}
