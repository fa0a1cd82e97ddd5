//! Two machines joined by a network that a test controls, on a virtual clock.

use std::time::{Duration, Instant};

use crate::cm::*;
use softverbs_model::Qpn;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

/// Decides how a message is delivered: it arrives once after each of the returned delays.
pub type Impairment = Box<dyn FnMut(&CmMessage) -> Vec<Duration>>;

pub struct Network {
    pub now: Instant,
    pub ends: [CmStateMachine<usize>; 2],
    pub impairment: Impairment,
    /// Every message that was sent, whether it arrived or not.
    pub sent: Vec<CmMessage>,
    in_flight: Vec<(Instant, usize, [u8; Mad::SIZE])>,
}

pub fn machine(end: usize, seed: u32) -> CmStateMachine<usize> {
    let first = (end as u32) << 16;
    CmStateMachine::new(0xa0 + end as u64, first..=first + 0xffff, seed)
}

/// A new process at an end's address, with the same communication ids but another GUID.
pub fn successor(end: usize) -> CmStateMachine<usize> {
    let first = (end as u32) << 16;
    CmStateMachine::new(0xb0 + end as u64, first..=first + 0xffff, 500)
}

pub fn request(qpn: u32) -> CmReq {
    CmReq {
        qpn: Qpn::new(qpn),
        remote_response_timeout: CmTimeouts::DEFAULT.timeout,
        local_response_timeout: CmTimeouts::DEFAULT.timeout,
        max_retries: CmTimeouts::DEFAULT.retries,
        ..Default::default()
    }
}

pub fn reply(qpn: u32) -> CmRep {
    CmRep {
        qpn: Qpn::new(qpn),
        ..Default::default()
    }
}

impl Network {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            ends: [machine(CLIENT, 0), machine(SERVER, 0)],
            impairment: Box::new(|_| vec![Duration::ZERO]),
            sent: Vec::new(),
            in_flight: Vec::new(),
        }
    }

    /// Loses the next `count` messages of a kind.
    pub fn lose(&mut self, mut count: usize, kind: fn(&CmMessage) -> bool) {
        self.impairment = Box::new(move |message| {
            if count > 0 && kind(message) {
                count -= 1;
                return vec![];
            }
            vec![Duration::ZERO]
        });
    }

    /// Lets time pass until an end has something to report, but no longer than `limit`.
    pub fn next_within(&mut self, limit: Duration) -> Option<(usize, CmOutput<usize>)> {
        let end_of_wait = self.now + limit;
        loop {
            for end in [CLIENT, SERVER] {
                while let Some(output) = self.ends[end].next_output() {
                    let CmOutput::Send(to, mad) = output else {
                        return Some((end, output));
                    };
                    for delay in (self.impairment)(&mad.message) {
                        self.in_flight.push((self.now + delay, to, mad.encode()));
                    }
                    self.sent.push(mad.message);
                }
            }
            let arrivals = self.in_flight.iter().map(|&(time, ..)| time);
            let next = arrivals
                .chain(self.ends.iter().filter_map(CmStateMachine::deadline))
                .min();
            let Some(next) = next.filter(|&next| next <= end_of_wait) else {
                self.now = end_of_wait;
                return None;
            };
            self.now = next;
            if let Some(due) = self.in_flight.iter().position(|&(time, ..)| time == next) {
                let (_, to, bytes) = self.in_flight.remove(due);
                self.ends[to].receive(next, 1 - to, Mad::parse(&bytes).unwrap());
            } else {
                self.ends.iter_mut().for_each(|end| end.expire(next));
            }
        }
    }

    pub fn next(&mut self) -> Option<(usize, CmOutput<usize>)> {
        self.next_within(Duration::from_secs(3600))
    }

    /// The next thing to happen must be an event at `end`.
    #[track_caller]
    pub fn event(&mut self, end: usize) -> CmProtocolEvent {
        match self.next() {
            Some((at, CmOutput::Event(_, event))) if at == end => event,
            other => panic!("expected an event at {end}, got {other:?}"),
        }
    }

    /// The next thing to happen must be a request at the server.
    #[track_caller]
    pub fn incoming(&mut self) -> CommId {
        match self.next() {
            Some((SERVER, CmOutput::Request(id, CLIENT, _))) => id,
            other => panic!("expected a request, got {other:?}"),
        }
    }

    pub fn dial(&mut self, qpn: u32) -> CommId {
        self.ends[CLIENT].connect(self.now, SERVER, request(qpn), 0)
    }

    /// Goes as far as sending the RTU, between two QPs that are both numbered `qpn`.
    #[track_caller]
    pub fn handshake(&mut self, qpn: u32) -> [CommId; 2] {
        let ids = [self.dial(qpn), self.incoming()];
        self.ends[SERVER]
            .accept(self.now, ids[SERVER], reply(qpn), 0)
            .unwrap();
        assert!(matches!(self.event(CLIENT), CmProtocolEvent::Accepted(..)));
        self.ends[CLIENT].confirm(self.now, ids[CLIENT]).unwrap();
        ids
    }

    #[track_caller]
    pub fn establish(&mut self, qpn: u32) -> [CommId; 2] {
        let ids = self.handshake(qpn);
        assert_eq!(self.event(SERVER), CmProtocolEvent::Established);
        ids
    }

    pub fn count(&self, kind: fn(&CmMessage) -> bool) -> usize {
        self.sent.iter().filter(|message| kind(message)).count()
    }

    /// Asserts that only time-waits remain, and that nothing remains after they end.
    #[track_caller]
    pub fn assert_drains(&mut self) {
        while let Some((_, output)) = self.next() {
            assert!(
                matches!(output, CmOutput::Event(_, CmProtocolEvent::TimeWaitOver)),
                "{output:?}"
            );
        }
        assert!(
            self.ends.iter().all(CmStateMachine::is_empty),
            "{:?}",
            self.ends
        );
    }
}
