//! A requester and a responder joined by a lossy network, on a virtual clock.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::task::Poll;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;
use crate::packet::{AtomicEth, Feth, Nak, Packet, PacketHeader, Reth, TransportService};
use softverbs_model::retry::RetryPolicy;
use softverbs_model::{Atomic, ImmOrInv, Key, Qpn};

/// Far below any real MTU, so that short messages have many packets.
pub const MTU: u32 = 16;
pub const MEMORY_LEN: usize = 2048;
pub const KEY: Key = Key(0x1234);
/// A PSN just before the wrap-around, so that nearly every run crosses it.
pub const FIRST_PSN: Psn = Psn::new(0xff_fff0);
const PEER: Qpn = Qpn::new(0x11);

/// A work request with its local buffer. One with no buffer has a bad local key.
#[derive(Clone, Debug)]
pub struct Posted {
    pub request: RequesterWqe,
    pub buffer: Option<Vec<u8>>,
}

pub type Outcome = Result<Vec<u8>, RequesterError<()>>;

#[derive(Default)]
pub struct Client {
    pub queue: VecDeque<Posted>,
    /// Each completion, with the request's buffer.
    pub completions: Vec<Outcome>,
    pub outbox: Vec<Vec<u8>>,
    pub pace: Option<Pacer>,
}

impl RequesterBackend for Client {
    type Error = ();

    fn request(&mut self, index: usize) -> Option<RequesterWqe> {
        self.queue.get(index).map(|posted| posted.request)
    }

    fn admit(&mut self, now: Instant, len: u32) -> Result<(), Instant> {
        (self.pace.as_mut()).map_or(Ok(()), |pace| pace.admit(now, len))
    }

    fn transmit(
        &mut self,
        index: usize,
        header: &PacketHeader,
        bytes: Range<u32>,
    ) -> Result<(), ()> {
        let buffer = self.queue[index].buffer.as_ref().ok_or(())?;
        let payload = &buffer[bytes.start as usize..bytes.end as usize];
        let header = *header;
        self.outbox.push(Packet { header, payload }.to_vec());
        Ok(())
    }

    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), ()> {
        let buffer = self.queue[0].buffer.as_mut().ok_or(())?;
        buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn run_local(&mut self) -> Poll<Result<(), ()>> {
        Poll::Ready(Ok(()))
    }

    fn complete(&mut self, outcome: Result<(), RequesterError<()>>) {
        let buffer = self.queue.pop_front().unwrap().buffer;
        self.completions.push(outcome.map(|()| buffer.unwrap()));
    }
}

/// An effect of a request that the responder's program can observe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    Received(Vec<u8>, ImmOrInv),
    Written(Reth, Option<u32>),
    Atomic(AtomicEth),
    Flushed(Reth),
    Violated(ProtocolViolation),
}

pub struct Server {
    pub memory: Vec<u8>,
    pub effects: Vec<Effect>,
    pub outbox: Vec<Vec<u8>>,
    /// The chance that no receive is posted when one is needed, and that the QP is busy.
    pub no_receive: f32,
    pub busy: f32,
    receiving: Vec<u8>,
    rng: Rng,
}

impl Server {
    fn range(&mut self, range: Reth) -> Result<&mut [u8], ExecuteError> {
        let start = range.address as usize;
        (self
            .memory
            .get_mut(start..start.saturating_add(range.length as usize)))
        .filter(|_| range.key == KEY)
        .ok_or(ExecuteError::Nak(Nak::RemoteAccess))
    }

    fn admit(&mut self, needs_receive: bool) -> Result<(), ExecuteError> {
        if self.rng.f32() < self.busy {
            return Err([ExecuteError::Later, ExecuteError::Busy]
                [usize::from(self.busy == 1.0 || self.rng.bool())]);
        }
        if needs_receive && self.rng.f32() < self.no_receive {
            return Err(ExecuteError::NoReceive { timer: 12 });
        }
        Ok(())
    }
}

impl ResponderBackend for Server {
    fn send(
        &mut self,
        _: TransportService,
        segment: PacketPayload,
        imm_or_inv: ImmOrInv,
    ) -> Result<(), ExecuteError> {
        self.admit(segment.position.is_first())?;
        if segment.position.is_first() {
            self.receiving.clear();
        }
        assert_eq!(segment.offset as usize, self.receiving.len());
        self.receiving.extend(segment.payload);
        if segment.position.is_last() {
            let bytes = std::mem::take(&mut self.receiving);
            self.effects.push(Effect::Received(bytes, imm_or_inv));
        }
        Ok(())
    }

    fn write(
        &mut self,
        _: TransportService,
        target: Reth,
        part: PacketPayload,
        immediate: Option<u32>,
    ) -> Result<(), ExecuteError> {
        self.admit(immediate.is_some())?;
        self.range(target)?[part.offset as usize..][..part.payload.len()]
            .copy_from_slice(part.payload);
        if part.position.is_last() {
            self.effects.push(Effect::Written(target, immediate));
        }
        Ok(())
    }

    fn admit_read(&mut self, _: TransportService, source: Reth) -> Result<(), ExecuteError> {
        self.admit(false)?;
        self.range(source).map(drop)
    }

    fn atomic(&mut self, _: TransportService, atomic: AtomicEth) -> Result<u64, ExecuteError> {
        self.admit(false)?;
        let word = self.range(range(atomic.word.address, 8))?;
        let original = apply_atomic(word, atomic.operation);
        self.effects.push(Effect::Atomic(atomic));
        Ok(original)
    }

    fn atomic_write(
        &mut self,
        _: TransportService,
        target: Reth,
        value: [u8; 8],
    ) -> Result<(), ExecuteError> {
        self.range(target)?.copy_from_slice(&value);
        self.effects.push(Effect::Written(target, None));
        Ok(())
    }

    fn flush(&mut self, _: TransportService, _: Feth, range: Reth) -> Result<(), ExecuteError> {
        self.effects.push(Effect::Flushed(range));
        Ok(())
    }

    fn violated(&mut self, violation: ProtocolViolation) {
        self.effects.push(Effect::Violated(violation));
    }

    fn transmit(&mut self, header: &PacketHeader) {
        let (header, payload) = (*header, &[]);
        self.outbox.push(Packet { header, payload }.to_vec());
    }

    fn transmit_read(
        &mut self,
        _: TransportService,
        header: &PacketHeader,
        rest: Reth,
        len: u32,
    ) -> Result<(), ExecuteError> {
        self.admit(false)?;
        let (header, payload) = (*header, &self.range(rest)?[..len as usize]);
        let datagram = Packet { header, payload }.to_vec();
        self.outbox.push(datagram);
        Ok(())
    }
}

pub fn apply_atomic(word: &mut [u8], operation: Atomic) -> u64 {
    let original = u64::from_ne_bytes(word.try_into().unwrap());
    let value = operation.apply(original).unwrap_or(original);
    word.copy_from_slice(&value.to_ne_bytes());
    original
}

pub fn range(address: u64, length: u32) -> Reth {
    Reth {
        address,
        key: KEY,
        length,
    }
}

/// What the network does to each packet, in either direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Impairments {
    pub loss: f32,
    pub duplication: f32,
    /// The chance of a delay of up to 20 ms, in which later packets overtake.
    pub delay: f32,
}

pub struct Sim {
    pub start: Instant,
    pub now: Instant,
    pub impairments: Impairments,
    pub requester: Requester,
    pub responder: Responder,
    pub client: Client,
    pub server: Server,
    /// How many packets each side has sent.
    pub requests: usize,
    pub responses: usize,
    service: TransportService,
    /// By arrival time, and then by order of sending.
    in_flight: BTreeMap<(Instant, usize), Vec<u8>>,
    launched: usize,
    rng: Rng,
}

pub fn config() -> RequesterConfig {
    RequesterConfig {
        first_psn: FIRST_PSN,
        mtu: MTU,
        retry: RetryPolicy {
            timeout: Some(Duration::from_millis(67)),
            retries: 7,
            rnr_retries: None,
        },
        max_rd_atomic: 4,
    }
}

impl Sim {
    pub fn new(service: TransportService, config: RequesterConfig, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut memory = vec![0; MEMORY_LEN];
        rng.fill(&mut memory);
        let start = Instant::now();
        Self {
            start,
            now: start,
            impairments: Impairments::default(),
            requester: Requester::new(config),
            responder: Responder::new(ResponderConfig {
                service,
                requester: PEER,
                first_psn: FIRST_PSN,
                mtu: MTU,
            }),
            client: Client::default(),
            server: Server {
                memory,
                effects: Vec::new(),
                outbox: Vec::new(),
                no_receive: 0.0,
                busy: 0.0,
                receiving: Vec::new(),
                rng: rng.fork(),
            },
            requests: 0,
            responses: 0,
            service,
            in_flight: BTreeMap::new(),
            launched: 0,
            rng,
        }
    }

    /// Queues a request, and returns it so that it can still be changed.
    pub fn post(&mut self, work: WqeOp, buffer: Vec<u8>) -> &mut Posted {
        let request = RequesterWqe {
            service: self.service,
            destination: PEER,
            work,
            solicited: false,
            fence: false,
        };
        let buffer = Some(buffer);
        self.client.queue.push_back(Posted { request, buffer });
        self.client.queue.back_mut().unwrap()
    }

    pub fn elapsed(&self) -> Duration {
        self.now - self.start
    }

    /// Runs until nothing more will happen.
    pub fn run(&mut self) {
        while self.step() {
            assert!(self.requests < 100_000, "no end: {:?}", self.requester);
        }
    }

    /// Lets both sides send, and goes on to the next arrival or deadline, if there is one.
    pub fn step(&mut self) -> bool {
        self.requester.advance(self.now, &mut self.client);
        while self.responder.owes_response() {
            self.responder.respond(&mut self.server);
        }
        self.requests += self.client.outbox.len();
        self.responses += self.server.outbox.len();
        let mut sent = std::mem::take(&mut self.client.outbox);
        sent.append(&mut self.server.outbox);
        for datagram in sent {
            if self.rng.f32() < self.impairments.duplication {
                self.launch(datagram.clone());
            }
            self.launch(datagram);
        }

        let arrival = self.in_flight.keys().next().map(|&(time, _)| time);
        let Some(next) = arrival.into_iter().chain(self.requester.deadline()).min() else {
            return false;
        };
        self.now = next;
        while let Some(entry) = self.in_flight.first_entry()
            && entry.key().0 <= next
        {
            let datagram = entry.remove();
            self.deliver(&datagram);
        }
        true
    }

    /// Hands a datagram to the side that it is for.
    pub fn deliver(&mut self, datagram: &[u8]) {
        match Packet::parse(datagram) {
            Ok(packet) if packet.header.operation.is_response() => {
                self.requester.receive(self.now, &packet, &mut self.client);
            }
            Ok(packet) => {
                self.responder.receive(&packet, &mut self.server);
            }
            Err(_) => {}
        }
    }

    fn launch(&mut self, datagram: Vec<u8>) {
        if self.rng.f32() < self.impairments.loss {
            return;
        }
        let delayed = self.rng.f32() < self.impairments.delay;
        let microseconds = 50 + if delayed { self.rng.u64(..20_000) } else { 0 };
        let arrival = self.now + Duration::from_micros(microseconds);
        self.launched += 1;
        self.in_flight.insert((arrival, self.launched), datagram);
    }
}
