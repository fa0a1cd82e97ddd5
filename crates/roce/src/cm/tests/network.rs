//! Two machines joined by a network that a test controls, on a virtual clock.

use std::time::{Duration, Instant};

use crate::cm::*;
use softverbs_model::Qpn;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

/// Decides a message's fate: it arrives once after each of the delays.
pub type Weather = Box<dyn FnMut(&Message) -> Vec<Duration>>;

pub struct Network {
    pub now: Instant,
    pub ends: [Machine<usize>; 2],
    pub weather: Weather,
    /// Every message that was sent, whether it arrived or not.
    pub sent: Vec<Message>,
    in_flight: Vec<(Instant, usize, [u8; Mad::SIZE])>,
}

pub fn machine(end: usize, seed: u32) -> Machine<usize> {
    let first = (end as u32) << 16;
    Machine::new(0xa0 + end as u64, first..=first + 0xffff, seed)
}

/// The next process at an end's address, which has its ids but another GUID.
pub fn successor(end: usize) -> Machine<usize> {
    let first = (end as u32) << 16;
    Machine::new(0xb0 + end as u64, first..=first + 0xffff, 500)
}

pub fn request(qpn: u32) -> Request {
    Request {
        qpn: Qpn::new(qpn),
        remote_response_timeout: Patience::USUAL.timeout,
        local_response_timeout: Patience::USUAL.timeout,
        max_retries: Patience::USUAL.retries,
        ..Default::default()
    }
}

pub fn reply(qpn: u32) -> Reply {
    Reply {
        qpn: Qpn::new(qpn),
        ..Default::default()
    }
}

impl Network {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            ends: [machine(CLIENT, 0), machine(SERVER, 0)],
            weather: Box::new(|_| vec![Duration::ZERO]),
            sent: Vec::new(),
            in_flight: Vec::new(),
        }
    }

    /// Loses the next `count` messages of a kind.
    pub fn lose(&mut self, mut count: usize, kind: fn(&Message) -> bool) {
        self.weather = Box::new(move |message| {
            if count > 0 && kind(message) {
                count -= 1;
                return vec![];
            }
            vec![Duration::ZERO]
        });
    }

    /// Lets time pass until an end has something to report, but no longer than `limit`.
    pub fn next_within(&mut self, limit: Duration) -> Option<(usize, Output<usize>)> {
        let end_of_wait = self.now + limit;
        loop {
            for end in [CLIENT, SERVER] {
                while let Some(output) = self.ends[end].next_output() {
                    let Output::Send(to, mad) = output else {
                        return Some((end, output));
                    };
                    for delay in (self.weather)(&mad.message) {
                        self.in_flight.push((self.now + delay, to, mad.encode()));
                    }
                    self.sent.push(mad.message);
                }
            }
            let arrivals = self.in_flight.iter().map(|&(time, ..)| time);
            let next = arrivals
                .chain(self.ends.iter().filter_map(Machine::deadline))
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

    pub fn next(&mut self) -> Option<(usize, Output<usize>)> {
        self.next_within(Duration::from_secs(3600))
    }

    /// The next thing to happen must be an event at `end`.
    #[track_caller]
    pub fn event(&mut self, end: usize) -> Event {
        match self.next() {
            Some((at, Output::Event(_, event))) if at == end => event,
            other => panic!("expected an event at {end}, got {other:?}"),
        }
    }

    /// The next thing to happen must be a request at the server.
    #[track_caller]
    pub fn incoming(&mut self) -> CommId {
        match self.next() {
            Some((SERVER, Output::Request(id, CLIENT, _))) => id,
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
        assert!(matches!(self.event(CLIENT), Event::Accepted(..)));
        self.ends[CLIENT].confirm(self.now, ids[CLIENT]).unwrap();
        ids
    }

    #[track_caller]
    pub fn establish(&mut self, qpn: u32) -> [CommId; 2] {
        let ids = self.handshake(qpn);
        assert_eq!(self.event(SERVER), Event::Established);
        ids
    }

    pub fn count(&self, kind: fn(&Message) -> bool) -> usize {
        self.sent.iter().filter(|message| kind(message)).count()
    }

    /// Nothing but time-waits may remain, and after those nothing at all.
    #[track_caller]
    pub fn assert_drains(&mut self) {
        while let Some((_, output)) = self.next() {
            assert!(
                matches!(output, Output::Event(_, Event::TimeWaitOver)),
                "{output:?}"
            );
        }
        assert!(self.ends.iter().all(Machine::is_empty), "{:?}", self.ends);
    }
}
