//! A bad network in front of an endpoint's sockets, for the faults that act on packets.
//!
//! While one is armed, each packet goes this way instead of joining a batch. The capture shows what
//! comes out.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::Qpn;
use softverbs_os::lock;
use softverbs_os::udp::Transmit;
use softverbs_roce::IpUdpHeader;

use crate::fault::Subject;
use crate::link::Links;
use crate::runtime::engine::{Alarm, Task};

/// How long a packet waits for another to change places with.
const REORDER_WAIT: Duration = Duration::from_millis(1);
/// Send queues wait while a limited link has more than this to do.
const BACKLOG: Duration = Duration::from_millis(1);
/// The network holds this many bytes, and drops what does not fit.
const CAPACITY: usize = 64 << 20;
/// How long the end of a process waits for packets that are on their way. The rest arrive early.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct ImpairedNetwork {
    this: Weak<Self>,
    links: Weak<Links>,
    state: Mutex<State>,
}

/// When a packet is due, and a number that keeps those of one instant in order.
type DueTime = (Instant, u64);

/// A datagram, and the socket that it is to leave by.
type Held = (IpUdpHeader, Vec<u8>, Arc<dyn Transmit>);

#[derive(Debug, Default)]
struct State {
    held: BTreeMap<DueTime, Held>,
    held_bytes: usize,
    count: u64,
    /// The packet that is to follow the next.
    yielding: Option<DueTime>,
    /// For each QP and peer that a bandwidth limit holds back: when its last packet is through.
    busy_until: HashMap<(Option<Qpn>, IpAddr), Instant>,
    alarm: Alarm,
    is_ending: bool,
}

impl ImpairedNetwork {
    pub fn new(links: &Links) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            links: links.this.clone(),
            state: Mutex::default(),
        })
    }

    /// Says when to ask again, if a bandwidth limit has a backlog of this QP's for this peer.
    pub fn admit(&self, qp: Option<Qpn>, peer: IpAddr, now: Instant) -> Result<(), Instant> {
        match lock(&self.state).busy_until.get(&(qp, peer)) {
            Some(&time) if time > now + BACKLOG => Err(time - BACKLOG / 2),
            _ => Ok(()),
        }
    }

    /// Takes a datagram whose ICRC is still to be written.
    pub fn send(
        &self,
        links: &Links,
        subject: &Subject,
        socket: &Arc<dyn Transmit>,
        envelope: IpUdpHeader,
        mut datagram: Vec<u8>,
    ) {
        let state = &mut *lock(&self.state);
        let now = Instant::now();
        let outcome = links.device.faults.impair(subject, datagram.len(), now);
        if outcome.queueing > BACKLOG {
            let way = (subject.qp, envelope.destination.ip());
            state.busy_until.retain(|_, time| *time > now);
            state.busy_until.insert(way, now + outcome.queueing);
        }
        if outcome.is_dropped || state.held_bytes > CAPACITY {
            return;
        }
        envelope.write_icrc(&mut datagram);
        if let Some(number) = outcome.corruption {
            corrupt(&envelope, &mut datagram, number);
        }
        let due = now + outcome.delay;
        let packet = (envelope, datagram, Arc::clone(socket));
        if outcome.is_duplicated {
            state.hold(due, packet.clone());
        }
        let yielding = state.yielding.take();
        match yielding.and_then(|turn| Some((turn.0, state.remove(turn)?))) {
            Some((latest, earlier)) => {
                state.hold(due, packet);
                state.hold(due.max(latest - REORDER_WAIT), earlier);
            }
            None if outcome.is_reordered => {
                state.yielding = Some(state.hold(due + REORDER_WAIT, packet));
            }
            None => _ = state.hold(due, packet),
        }
        self.release(links, state, now);
    }

    fn release(&self, links: &Links, state: &mut State, now: Instant) {
        while let Some(&turn) = state.held.keys().next() {
            if turn.0 > now && !state.is_ending {
                return state
                    .alarm
                    .set(&links.device.engine, turn.0, self.this.clone());
            }
            let (envelope, datagram, socket) = state.remove(turn).expect("it was just found");
            match socket.send(&envelope, &datagram, datagram.len()) {
                Ok(()) => links.note_sent(std::iter::once((envelope, &datagram[..]))),
                Err(errno) => links.note_unsent(&envelope, errno),
            }
        }
    }

    /// Lets what has left the port arrive, although the process or its device ends. Returns whether that
    /// could be done without waiting for another thread.
    pub fn finish(&self, links: &Links) -> bool {
        let Ok(mut state) = self.state.try_lock() else {
            return false;
        };
        let end = Instant::now() + LINGER;
        while let Some(&(due, _)) = state.held.keys().next().filter(|(due, _)| *due < end) {
            let pause = due.saturating_duration_since(Instant::now());
            let _ = rustix::thread::nanosleep(&pause.try_into().expect("it is a second at most"));
            self.release(links, &mut state, Instant::now());
        }
        state.is_ending = true;
        self.release(links, &mut state, end);
        true
    }
}

impl State {
    fn hold(&mut self, due: Instant, packet: Held) -> DueTime {
        self.count += 1;
        self.held_bytes += packet.1.len();
        self.held.insert((due, self.count), packet);
        (due, self.count)
    }

    fn remove(&mut self, turn: DueTime) -> Option<Held> {
        (self.held.remove(&turn)).inspect(|(_, datagram, _)| self.held_bytes -= datagram.len())
    }
}

impl Task for ImpairedNetwork {
    fn run(&self) {
        if let Some(links) = self.links.upgrade() {
            let state = &mut *lock(&self.state);
            state.alarm.rang();
            self.release(&links, state, Instant::now());
        }
    }
}

/// Flips the first bit from `number` on whose change the ICRC shows. It does not cover them all.
fn corrupt(envelope: &IpUdpHeader, datagram: &mut [u8], number: u64) {
    let bits = datagram.len() * 8;
    for bit in (0..bits).cycle().skip((number % bits as u64) as usize) {
        datagram[bit / 8] ^= 1 << (bit % 8);
        if envelope.verify_icrc(datagram).is_none() {
            return;
        }
        datagram[bit / 8] ^= 1 << (bit % 8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_corruption_goes_unnoticed() {
        let address = ([192, 0, 2, 1], 4791).into();
        let (envelope, mut sound) = (IpUdpHeader::new(address, address), [7; 64]);
        envelope.write_icrc(&mut sound);
        for number in 0..600 {
            let mut datagram = sound;
            corrupt(&envelope, &mut datagram, number);
            assert_eq!(envelope.verify_icrc(&datagram), None, "bit {number}");
        }
    }
}
