//! A test for each way in which an exchange of messages can go.

use std::time::Duration;

use super::network::{CLIENT, Network, SERVER, machine, reply, successor};
use crate::cm::message::{Disconnect, Ids};
use crate::cm::*;
use softverbs_model::Qpn;

macro_rules! kind {
    ($name:ident) => {
        |message| matches!(message, CmMessage::$name(_))
    };
}

fn rejected(reason: RejectReason) -> CmProtocolEvent {
    CmProtocolEvent::Rejected(reason, Padded::default())
}

#[test]
fn a_connection_takes_five_messages_and_ends_in_time_wait() {
    let mut net = Network::new();
    let [client, server] = net.establish(7);
    net.ends[CLIENT].disconnect(net.now, client).unwrap();
    assert_eq!(net.event(SERVER), CmProtocolEvent::Disconnected);
    net.ends[SERVER].disconnect(net.now, server).unwrap();
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);

    assert_eq!(net.next_within(Duration::from_secs(2)), None);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::TimeWaitOver);
    assert_eq!(net.event(SERVER), CmProtocolEvent::TimeWaitOver);
    assert_eq!(net.sent.len(), 5);
    net.assert_drains();
}

#[test]
fn each_message_of_the_handshake_may_be_lost() {
    let kinds: [fn(&CmMessage) -> bool; 3] = [kind!(Req), kind!(Rep), kind!(Rtu)];
    for kind in kinds {
        let mut net = Network::new();
        net.lose(3, kind);
        net.establish(7);
        assert!(net.count(kind) >= 4);
        assert_eq!(net.next(), None);
    }
}

#[test]
fn an_unanswered_request_is_sent_sixteen_times_in_a_minute() {
    let mut net = Network::new();
    net.lose(usize::MAX, |_| true);
    let start = net.now;
    net.dial(7);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::TimedOut);
    assert_eq!((net.sent.len(), (net.now - start).as_secs()), (16, 59));
    net.assert_drains();
}

#[test]
fn a_slow_program_is_waited_for_but_not_for_ever() {
    let mut net = Network::new();
    net.dial(7);
    net.incoming();
    assert_eq!(net.next_within(Duration::from_secs(600)), None);
    assert!(net.count(kind!(Mra)) > 0);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::TimedOut);
}

#[test]
fn a_lost_rejection_is_repeated_without_asking_the_program_again() {
    let mut net = Network::new();
    net.lose(2, kind!(Rej));
    net.dial(7);
    let (id, why) = (net.incoming(), Padded::new(b"busy").unwrap());
    net.ends[SERVER]
        .reject(net.now, id, RejectReason::CONSUMER, why)
        .unwrap();
    assert_eq!(
        net.event(CLIENT),
        CmProtocolEvent::Rejected(RejectReason::CONSUMER, why)
    );
    net.assert_drains();
}

#[test]
fn a_forgotten_request_comes_again() {
    let mut net = Network::new();
    net.dial(7);
    let first = net.incoming();
    net.ends[SERVER].forget(net.now, first);
    assert_ne!(net.incoming(), first);
}

#[test]
fn a_withdrawn_request_cannot_be_accepted() {
    let mut net = Network::new();
    let [client, server] = [net.dial(7), net.incoming()];
    net.ends[CLIENT].close(net.now, client);
    assert_eq!(net.event(SERVER), rejected(RejectReason::TIMEOUT));
    assert_eq!(
        net.ends[SERVER].accept(net.now, server, reply(7), 0),
        Err(WrongState)
    );
    net.assert_drains();
}

#[test]
fn a_reply_to_a_request_that_is_gone_is_rejected() {
    let mut net = Network::new();
    let [client, server] = [net.dial(7), net.incoming()];
    net.ends[CLIENT].forget(net.now, client);
    net.ends[SERVER]
        .accept(net.now, server, reply(7), 0)
        .unwrap();
    assert_eq!(net.event(SERVER), rejected(RejectReason::INVALID_COMM_ID));
    net.assert_drains();
}

#[test]
fn a_disconnection_that_overtakes_the_confirmation_implies_it() {
    let mut net = Network::new();
    net.lose(1, kind!(Rtu));
    let [client, _] = net.handshake(7);
    net.ends[CLIENT].disconnect(net.now, client).unwrap();
    assert_eq!(net.event(SERVER), CmProtocolEvent::Established);
    assert_eq!(net.event(SERVER), CmProtocolEvent::Disconnected);
}

#[test]
fn both_ends_may_disconnect_at_once() {
    let mut net = Network::new();
    let ids = net.establish(7);
    for end in [CLIENT, SERVER] {
        net.ends[end].disconnect(net.now, ids[end]).unwrap();
    }
    assert_eq!(net.event(SERVER), CmProtocolEvent::Disconnected);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
    net.assert_drains();
}

#[test]
fn an_unanswered_disconnection_ends_all_the_same() {
    let mut net = Network::new();
    let [client, _] = net.establish(7);
    net.lose(usize::MAX, |_| true);
    net.ends[CLIENT].disconnect(net.now, client).unwrap();
    assert_eq!(net.event(CLIENT), CmProtocolEvent::DisconnectTimedOut);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::TimeWaitOver);
}

#[test]
fn a_rebooted_client_clears_its_stale_connection() {
    let mut net = Network::new();
    net.establish(7);
    net.ends[CLIENT] = machine(CLIENT, 500);
    net.dial(7);
    assert_eq!(net.event(CLIENT), rejected(RejectReason::STALE_CONNECTION));
    assert_eq!(net.event(SERVER), CmProtocolEvent::Disconnected);
    net.establish(7);
}

#[test]
fn a_rebooted_server_clears_its_stale_connection() {
    let mut net = Network::new();
    net.establish(7);
    net.ends[SERVER] = machine(SERVER, 500);
    net.dial(8);
    let id = net.incoming();
    net.ends[SERVER].accept(net.now, id, reply(7), 0).unwrap();
    assert_eq!(net.event(CLIENT), rejected(RejectReason::STALE_CONNECTION));
    assert_eq!(net.event(SERVER), rejected(RejectReason::STALE_CONNECTION));
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
    net.assert_drains();
}

#[test]
fn a_new_client_with_a_dead_ones_qp_number_is_let_in() {
    let mut net = Network::new();
    net.establish(7);
    net.ends[CLIENT] = successor(CLIENT);
    net.dial(7);
    assert_eq!(net.event(SERVER), CmProtocolEvent::Disconnected);
    net.incoming();
    assert_eq!(net.count(kind!(Rej)), 0);
}

#[test]
fn a_new_server_with_a_dead_ones_qp_number_is_heard() {
    let mut net = Network::new();
    net.establish(7);
    net.ends[SERVER] = successor(SERVER);
    net.dial(8);
    let id = net.incoming();
    net.ends[SERVER].accept(net.now, id, reply(7), 0).unwrap();
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
    assert!(matches!(net.event(CLIENT), CmProtocolEvent::Accepted(..)));
}

#[test]
fn only_the_peer_with_the_right_names_can_disconnect() {
    let mut net = Network::new();
    let [client, server] = net.establish(7);
    let mut heeded = |sender, local, qpn| {
        let ids = Ids {
            local,
            remote: server,
        };
        let request = Disconnect {
            ids,
            remote_qpn: Qpn::new(qpn),
            ..Default::default()
        };
        let mad = Mad {
            transaction: 0,
            modifier: 0,
            message: CmMessage::Dreq(request),
        };
        net.ends[SERVER].receive(net.now, sender, mad);
        matches!(net.ends[SERVER].next_output(), Some(CmOutput::Event(..)))
    };
    assert!(!heeded(9, client, 7));
    assert!(!heeded(CLIENT, CommId(999), 7));
    assert!(!heeded(CLIENT, client, 8));
    assert!(heeded(CLIENT, client, 7));
}

#[test]
fn a_death_ends_every_connection_at_once() {
    let mut net = Network::new();
    net.establish(7);
    net.dial(8);
    net.incoming();
    let time_of_death = net.now;
    net.ends[SERVER] = machine(SERVER, 500);
    net.ends[CLIENT].peer_died(net.now, SERVER);
    assert_eq!(net.event(CLIENT), CmProtocolEvent::Disconnected);
    assert_eq!(net.event(CLIENT), rejected(RejectReason::CONSUMER));
    assert_eq!(net.now, time_of_death);
    net.assert_drains();
}

#[test]
fn a_lost_answer_to_a_look_up_is_repeated() {
    let mut net = Network::new();
    net.lose(2, kind!(SidrRep));
    let request_id = net.ends[CLIENT].send_sidr_req(net.now, SERVER, SidrReq::default());
    let id = net.incoming();
    let answer = SidrRep {
        qpn: Qpn::new(7),
        qkey: 5,
        ..Default::default()
    };
    net.ends[SERVER]
        .send_sidr_rep(net.now, id, answer.clone())
        .unwrap();
    assert_eq!(
        net.event(CLIENT),
        CmProtocolEvent::LookupAnswered(SidrRep {
            request_id,
            ..answer
        })
    );
    net.assert_drains();
}
