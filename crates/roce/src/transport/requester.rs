//! The requester: sends the queue's requests in order, and goes back to the first packet that is
//! not acknowledged when one is lost.
//!
//! It stores nothing for each request. It knows the PSN of the queue's head, and derives the rest.

use std::ops::Range;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::request::{RequesterWqe, WqeOp};
use super::timer::{Expiry, Timer};
use super::window::Window;
use super::{Sequence, byte_range, first_sequence, psn_of, sequence_of};
use crate::packet::{Nak, Packet, PacketHeader, PacketOp, Syndrome};
use softverbs_model::Psn;
use softverbs_model::retry::{Retries, RetryPolicy};

/// A long message asks for an acknowledgement this often, so that the window keeps moving.
const ACK_PERIOD: u64 = 16;
/// With no window to stop it, an unreliable service yields after this many packets.
const BURST: u32 = 256;
/// How soon local work that could not be done is tried again.
const LOCAL_PAUSE: Duration = Duration::from_millis(1);

/// The send queue that a requester works on, and its way to the network.
pub trait RequesterBackend {
    /// A fault on our own side, such as a bad local key.
    type Error;

    /// The request `index` places behind the head, if it is there and may be sent.
    fn request(&mut self, index: usize) -> Option<RequesterWqe>;

    /// Lets a packet with `len` bytes of payload leave now, or says when to ask again.
    fn admit(&mut self, now: Instant, len: u32) -> Result<(), Instant>;

    /// Sends a packet whose payload is these bytes of a request's buffers.
    fn transmit(
        &mut self,
        index: usize,
        header: &PacketHeader,
        payload: Range<u32>,
    ) -> Result<(), Self::Error>;

    /// Stores response data in the head request's buffers.
    fn scatter(&mut self, offset: u32, bytes: &[u8]) -> Result<(), Self::Error>;

    /// Carries out the head request, which is [`WqeOp::Local`].
    fn run_local(&mut self) -> Poll<Result<(), Self::Error>>;

    /// Completes and removes the head request.
    fn complete(&mut self, outcome: Result<(), RequesterError<Self::Error>>);
}

/// Why a request failed. The requester does nothing more after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequesterError<E> {
    Local(E),
    Remote(Nak),
    RetriesExceeded,
    RnrRetriesExceeded,
    /// The response had the wrong opcode or length for its request.
    BadResponse,
}

#[derive(Clone, Copy, Debug)]
pub struct RequesterConfig {
    pub first_psn: Psn,
    pub mtu: u32,
    pub retry: RetryPolicy,
    pub max_rd_atomic: u8,
}

#[derive(Debug)]
pub struct Requester {
    config: RequesterConfig,
    mode: Mode,
    /// The first PSN of the head request.
    head: Sequence,
    /// The first PSN that is not acknowledged.
    unacknowledged: Sequence,
    /// The first PSN that was never sent.
    unsent: Sequence,
    cursor: Cursor,
    window: Window,
    /// The first PSN that was sent after congestion last halved the window.
    slowed_from: Sequence,
    timer: Timer,
    /// When to go on with a packet that the queue did not admit.
    paused_until: Option<Instant>,
    retries: Retries,
    retransmitted: u64,
}

/// The next packet to send.
#[derive(Clone, Copy, Debug)]
struct Cursor {
    /// Its request's place in the queue, and that request's first PSN.
    index: usize,
    first: Sequence,
    next: Sequence,
    /// How many requests before it await a response with data.
    awaited: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Sending,
    /// Went back after a sign of loss. Until there is progress, more such signs are old news.
    Recovering,
    /// Sends one packet at a time until there is progress.
    Probing,
    /// Sends nothing until then: the responder had no receive, or we yield.
    Waiting(Instant),
    Failed,
}

impl Requester {
    pub fn new(config: RequesterConfig) -> Self {
        let first = first_sequence(config.first_psn);
        Self {
            config,
            mode: Mode::Sending,
            head: first,
            unacknowledged: first,
            unsent: first,
            cursor: Cursor {
                index: 0,
                first,
                next: first,
                awaited: 0,
            },
            window: Window::new(),
            slowed_from: first,
            timer: Timer::new(config.retry.timeout),
            paused_until: None,
            retries: Retries::default(),
            retransmitted: 0,
        }
    }

    /// When [`Self::advance`] must be called, even if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        match self.mode {
            Mode::Sending | Mode::Recovering | Mode::Probing => (self.timer.deadline().into_iter())
                .chain(self.paused_until)
                .min(),
            Mode::Waiting(until) => Some(until),
            Mode::Failed => None,
        }
    }

    /// Whether the oldest request has had an RNR NAK.
    pub fn is_starved(&self) -> bool {
        self.retries.has_had_rnr_nak()
    }

    /// Whether there has been progress since the last loss or RNR NAK.
    pub fn is_unhindered(&self) -> bool {
        self.mode == Mode::Sending && !self.is_starved()
    }

    /// How many packets were sent again since this was last asked.
    pub fn take_retransmitted(&mut self) -> u64 {
        std::mem::take(&mut self.retransmitted)
    }

    /// Acts on the timers, and sends what may be sent. Call it after posting, after a batch of
    /// responses, and at the deadline.
    pub fn advance<Q: RequesterBackend>(&mut self, now: Instant, queue: &mut Q) {
        let outcome = self.expire(now).and_then(|()| self.send(now, queue));
        self.settle(outcome, queue);
    }

    /// Takes a packet from the responder. One for a PSN that is not in flight is ignored, unless it
    /// shows that the responder lives and expects our oldest packet: then that has all its retries again.
    pub fn receive<Q: RequesterBackend>(&mut self, now: Instant, packet: &Packet, queue: &mut Q) {
        if packet.header.operation == PacketOp::Congestion {
            return self.slow_down();
        }
        let sequence = sequence_of(packet.header.psn, self.unacknowledged);
        let positive = matches!(packet.header.operation,
            PacketOp::Ack(aeth) if matches!(aeth.syndrome, Syndrome::Ack { .. }));
        if positive && sequence + 1 == self.unacknowledged {
            self.retries.clear_timeouts();
            return self.timer.extend(now);
        }
        if self.mode == Mode::Failed || !(self.unacknowledged..self.unsent).contains(&sequence) {
            return;
        }
        let before = self.unacknowledged;
        // Every response acknowledges all that came before it.
        let end = sequence + u64::from(positive);
        self.acknowledge(end, queue);
        if self.unacknowledged > before {
            self.progressed(now, before);
        }
        if self.unacknowledged < end {
            // The responder has got past a read or an atomic whose response we have not seen.
            self.recover();
        } else if !positive {
            let outcome = self.take_response(now, packet, queue);
            self.settle(outcome, queue);
        }
    }

    fn settle<Q: RequesterBackend>(
        &mut self,
        outcome: Result<(), RequesterError<Q::Error>>,
        queue: &mut Q,
    ) {
        if outcome.is_err() {
            self.mode = Mode::Failed;
            queue.complete(outcome);
        }
    }

    fn expire<E>(&mut self, now: Instant) -> Result<(), RequesterError<E>> {
        match self.mode {
            Mode::Failed => {}
            Mode::Waiting(until) if now < until => {}
            Mode::Waiting(_) => self.mode = Mode::Probing,
            Mode::Sending | Mode::Recovering | Mode::Probing => {
                match self.timer.expire(now) {
                    None => return Ok(()),
                    Some(Expiry::Probe) => {}
                    Some(Expiry::Timeout) if self.retries.count_timeout(&self.config.retry) => {}
                    Some(Expiry::Timeout) => return Err(RequesterError::RetriesExceeded),
                }
                self.recover();
                self.rewind();
                self.mode = Mode::Probing;
            }
        }
        Ok(())
    }

    fn send<Q: RequesterBackend>(
        &mut self,
        now: Instant,
        queue: &mut Q,
    ) -> Result<(), RequesterError<Q::Error>> {
        let window = match self.mode {
            Mode::Sending | Mode::Recovering => self.window.packets(),
            Mode::Probing => 1,
            Mode::Waiting(_) | Mode::Failed => return Ok(()),
        };
        let mut burst = 0;
        // A batch that was paused must go on, since it may not have asked for an acknowledgement yet.
        let is_open = self.paused_until.take().is_some()
            || (self.window).has_room_for_batch(self.cursor.next - self.unacknowledged);
        let mut unfinished = None;
        while is_open
            && let Some(request) = (unfinished.take()).or_else(|| queue.request(self.cursor.index))
        {
            let Cursor {
                index, first, next, ..
            } = self.cursor;
            let Some(mut piece) = request.piece(self.config.mtu, next - first, psn_of(next)) else {
                // Local work may take away a key that earlier requests need in order to be resent.
                if index > 0 {
                    break;
                }
                if queue
                    .run_local()
                    .map_err(RequesterError::Local)?
                    .is_pending()
                {
                    self.mode = Mode::Waiting(now + LOCAL_PAUSE);
                    break;
                }
                queue.complete(Ok(()));
                continue;
            };
            let end = next + piece.psns;
            let in_flight = end - self.unacknowledged;
            if (in_flight > window && next > self.unacknowledged) || self.is_held(&request) {
                break;
            }
            self.paused_until = queue.admit(now, piece.payload.len() as u32).err();
            if self.paused_until.is_some() {
                break;
            }
            let reliable = request.service.is_reliable();
            piece.header.ack_request |=
                reliable && (in_flight >= window || (end - first).is_multiple_of(ACK_PERIOD));
            match queue.transmit(index, &piece.header, piece.payload) {
                Ok(()) => self.step_cursor(&request.work, end),
                // Completions come in order: this one fails again when it is the head.
                Err(_) if index > 0 => break,
                Err(error) => return Err(RequesterError::Local(error)),
            }
            unfinished = Some(request).filter(|_| self.cursor.first == first);
            if !reliable {
                self.acknowledge(end, queue);
                burst += 1;
                if burst == BURST {
                    self.mode = Mode::Waiting(now);
                    break;
                }
            }
        }
        if self.unacknowledged < self.unsent {
            self.timer.start(now);
        }
        Ok(())
    }

    /// Whether the request at the cursor must wait for responses to earlier ones.
    fn is_held(&self, request: &RequesterWqe) -> bool {
        let Cursor {
            first,
            next,
            awaited,
            ..
        } = self.cursor;
        (request.fence && next == first && awaited > 0)
            || (request.work.needs_response() && awaited >= self.config.max_rd_atomic.max(1))
    }

    /// Moves the cursor past the packet that was just sent, whose PSNs reach up to `end`.
    fn step_cursor(&mut self, work: &WqeOp, end: Sequence) {
        self.retransmitted += u64::from(self.cursor.next < self.unsent);
        self.unsent = self.unsent.max(end);
        self.cursor.next = end;
        self.cursor.awaited += u8::from(work.needs_response());
        if end == self.cursor.first + work.psns(self.config.mtu) {
            self.cursor.index += 1;
            self.cursor.first = end;
        }
    }

    /// Acknowledges the PSNs before `end`, but stops at work that needs a response of its own.
    fn acknowledge(&mut self, end: Sequence, queue: &mut impl RequesterBackend) {
        while self.unacknowledged < end
            && let Some(RequesterWqe { work, .. }) = queue.request(0)
            && !work.needs_response()
        {
            self.retire(&work, end, queue);
        }
    }

    /// Marks the head request's PSNs before `end` as done, and completes it if that is all of them.
    fn retire(&mut self, work: &WqeOp, end: Sequence, queue: &mut impl RequesterBackend) {
        let head_end = self.head + work.psns(self.config.mtu);
        self.unacknowledged = end.min(head_end);
        if self.unacknowledged == head_end {
            queue.complete(Ok(()));
            self.head = head_end;
            self.cursor.index = self.cursor.index.saturating_sub(1);
        }
        // What we went back for had arrived after all.
        if self.cursor.next <= self.unacknowledged {
            self.rewind();
        }
    }

    /// Takes a NAK or a response with data, for the first PSN that is not acknowledged.
    fn take_response<Q: RequesterBackend>(
        &mut self,
        now: Instant,
        packet: &Packet,
        queue: &mut Q,
    ) -> Result<(), RequesterError<Q::Error>> {
        let Some(RequesterWqe { work, .. }) = queue.request(0) else {
            return Ok(());
        };
        let (sequence, mtu) = (self.unacknowledged, self.config.mtu);
        let index = sequence - self.head;
        match (packet.header.operation, work) {
            (PacketOp::Ack(aeth), _) => return self.take_nak(now, aeth.syndrome),
            (PacketOp::ReadResponse { .. }, WqeOp::Read(source)) => {
                let bytes = byte_range(source.length, mtu, index, 1);
                if packet.payload.len() != bytes.len() {
                    return Err(RequesterError::BadResponse);
                }
                queue.scatter(bytes.start, packet.payload)
            }
            (PacketOp::ReadResponse { .. }, WqeOp::AtomicWrite(_) | WqeOp::Flush(..)) => Ok(()),
            (PacketOp::AtomicAck { original, .. }, WqeOp::Atomic(_)) => {
                queue.scatter(0, &original.to_ne_bytes())
            }
            _ => return Err(RequesterError::BadResponse),
        }
        .map_err(RequesterError::Local)?;
        if work.ends_piece(mtu, index) {
            self.cursor.awaited = self.cursor.awaited.saturating_sub(1);
        }
        self.retire(&work, sequence + 1, queue);
        self.progressed(now, sequence);
        Ok(())
    }

    fn take_nak<E>(&mut self, now: Instant, syndrome: Syndrome) -> Result<(), RequesterError<E>> {
        match syndrome {
            Syndrome::Fatal(nak) => return Err(RequesterError::Remote(nak)),
            Syndrome::OutOfSequence => self.recover(),
            Syndrome::ReceiverNotReady { timer } if !matches!(self.mode, Mode::Waiting(_)) => {
                let delay = (self.retries.count_rnr_nak(&self.config.retry, timer))
                    .ok_or(RequesterError::RnrRetriesExceeded)?;
                self.timer.answered(now);
                self.rewind();
                self.mode = Mode::Waiting(now + delay);
            }
            Syndrome::ReceiverNotReady { .. } | Syndrome::Ack { .. } => {}
        }
        Ok(())
    }

    fn progressed(&mut self, now: Instant, from: Sequence) {
        self.window.grow(self.unacknowledged - from);
        self.retries = Retries::default();
        self.mode = Mode::Sending;
        self.timer.answered(now);
    }

    /// Halves the window once for each round trip, as TCP does for ECN (RFC 3168, section 6.1.2).
    fn slow_down(&mut self) {
        if self.unacknowledged >= self.slowed_from {
            self.window.shrink();
            self.slowed_from = self.unsent.max(self.unacknowledged + 1);
        }
    }

    /// Goes back to the first packet that is not acknowledged, once for each loss.
    fn recover(&mut self) {
        if self.mode == Mode::Sending {
            self.window.shrink();
            self.rewind();
            self.mode = Mode::Recovering;
        }
    }

    fn rewind(&mut self) {
        self.cursor = Cursor {
            index: 0,
            first: self.head,
            next: self.unacknowledged,
            awaited: 0,
        };
    }
}
