//! The socket on one of the device's addresses, or on a multicast group, and who reads it.
//!
//! The engine reads it, unless threads keep polling a CQ. Then they get a lease: the engine stops
//! watching, since waking it for each packet would cost more than the packet, and only looks now and
//! then whether they still poll.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::{Duration, Instant};

use super::arrival::{Arrivals, Origin};
use super::connection::Connection;
use super::impaired::Impaired;
use crate::device::Device;
use crate::device::engine::{Alarm, Task, Watched};
use crate::os::udp::{Addressee, Batch, Inbox, Member, Outbox, Socket};
use crate::os::{Fd, exit, lock, log};
use crate::roce::Envelope;
use crate::roce::transport::Pace;

/// Polls since a CQ was last armed that earn a lease.
const POLLS_FOR_LEASE: u32 = 16;
/// How often the engine looks at a lease, and how recent a poll must be to renew it.
const LEASE: Duration = Duration::from_millis(1);
const RECENT: Duration = Duration::from_micros(200);
/// When packets have had to wait for a lease to end, the next is held back: for longer each time,
/// up to this. That happens to a program that polls a CQ at times, and at others its own memory.
const MAX_PENALTY: Duration = Duration::from_millis(500);
/// A lease under which this many batches were read has paid for itself, however it ends.
const WORTHWHILE: u32 = 32;
/// After this long without a packet, polling a CQ costs no system call again.
const QUIET: Duration = Duration::from_millis(100);
/// The batches that are read before acknowledgements go out.
const BATCHES: usize = 4;
/// How many times the engine does that before it turns to other work.
const ROUNDS: usize = 16;

#[derive(Debug)]
pub struct Endpoint {
    this: Weak<Self>,
    device: Weak<Device>,
    pub(super) socket: Arc<Socket>,
    /// Those that no [`super::Sender`] is using.
    pub(super) outboxes: Mutex<Vec<Outbox>>,
    pub(super) pace: Mutex<Pace>,
    pub(super) impaired: Arc<Impaired>,
    reader: Mutex<Reader>,
    /// A multicast socket is not shared.
    share: Option<Arc<Share>>,
}

#[derive(Debug)]
struct Reader {
    inbox: Inbox,
    /// Empty during a lease.
    watch: Option<Watched<Arc<Socket>>>,
    /// The connections that owe an acknowledgement.
    owing: Vec<Arc<Connection>>,
    polls: u32,
    last_poll: Instant,
    last_packet: Instant,
    no_lease_before: Instant,
    penalty: Duration,
    /// The batches that pollers have read under the latest lease.
    served: u32,
    alarm: Alarm,
    is_closed: bool,
}

/// Our membership among the processes that share the port.
#[derive(Debug)]
struct Share {
    endpoint: Weak<Endpoint>,
    member: Mutex<(Member, Alarm)>,
    watch: OnceLock<Watched<Arc<Fd>>>,
}

impl Endpoint {
    pub(super) fn open(
        device: &Device,
        local: SocketAddr,
        claims: impl Iterator<Item = Addressee>,
    ) -> Result<Arc<Self>, Box<dyn std::error::Error>> {
        let interface = device.adapter.port.interface.index;
        let (socket, member) = if local.ip().is_multicast() {
            (Arc::new(Socket::multicast(local, interface)?), None)
        } else {
            let member = Member::join(local, &device.adapter.settings.fabric, claims)?;
            member.socket().aim_multicast(interface)?;
            (Arc::clone(member.socket()), Some(member))
        };
        let now = Instant::now();
        let pace = Mutex::new(Pace::new(now, socket.room()?));
        let endpoint = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            device: device.this.clone(),
            impaired: Impaired::new(device, &socket),
            socket,
            outboxes: Mutex::default(),
            pace,
            reader: Mutex::new(Reader {
                inbox: Inbox::default(),
                watch: None,
                owing: Vec::new(),
                polls: 0,
                last_poll: now,
                last_packet: now,
                no_lease_before: now,
                penalty: Duration::ZERO,
                served: 0,
                alarm: Alarm::default(),
                is_closed: false,
            }),
            share: member.map(|member| {
                Arc::new(Share {
                    endpoint: this.clone(),
                    member: Mutex::new((member, Alarm::default())),
                    watch: OnceLock::new(),
                })
            }),
        });
        endpoint.watch(device, &mut lock(&endpoint.reader))?;
        if let Some(share) = &endpoint.share {
            let events = Arc::clone(lock(&share.member).0.events());
            let watch = device.engine.watch(events, Arc::downgrade(share) as _)?;
            share.watch.get_or_init(|| watch);
            device.engine.soon(Arc::downgrade(share) as _);
        }

        exit::before(Arc::downgrade(&endpoint) as _);
        Ok(endpoint)
    }

    pub(super) fn local(&self) -> SocketAddr {
        self.socket.local()
    }

    pub(super) fn claim(&self, device: &Device, addressees: &[Addressee]) {
        if let Some(Err(errno)) = self.with_member(|member| member.claim(addressees)) {
            let text = format_args!("cannot claim packets on {}: {errno}", self.local());
            device.log().warn(log::kind("claim packets"), text);
        }
    }

    pub(super) fn release(&self, addressees: &[Addressee]) {
        self.with_member(|member| member.release(addressees));
    }

    /// Passes a datagram on, if it concerns the sharing of the port or is another process's.
    pub(super) fn passes_on(&self, envelope: &Envelope, datagram: &[u8]) -> bool {
        self.with_member(|member| member.heed(envelope, datagram)) == Some(true)
    }

    fn with_member<T>(&self, call: impl FnOnce(&mut Member) -> T) -> Option<T> {
        Some(call(&mut lock(&self.share.as_ref()?.member).0))
    }

    fn try_reader(&self) -> Option<MutexGuard<'_, Reader>> {
        match self.reader.try_lock() {
            Ok(reader) => Some(reader),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Reads on behalf of a thread whose CQ is empty. Says whether anything came.
    pub(super) fn poll(&self, device: &Device) -> bool {
        let Some(mut reader) = self.try_reader() else {
            return false;
        };
        let (reader, now) = (&mut *reader, Instant::now());
        // The program has looked for more work instead of answering.
        reader.acknowledge(device);
        (reader.last_poll, reader.polls) = (now, reader.polls.saturating_add(1));
        if reader.polls >= POLLS_FOR_LEASE
            && now >= reader.no_lease_before
            && reader.watch.take().is_some()
        {
            reader.served = 0;
            reader
                .alarm
                .set(&device.engine, now + LEASE, self.this.clone());
        }
        if !self.read_batch(device, reader) {
            if now > reader.last_packet + QUIET {
                self.leave_pollers(device, reader);
            }
            return false;
        }
        (reader.last_packet, reader.served) = (now, reader.served.saturating_add(1));
        // The lease's timer bounds the wait for an answer that the acknowledgement can ride with.
        let is_leased = reader.watch.is_none();
        if !(is_leased
            && reader
                .owing
                .iter()
                .all(|connection| connection.expects_answer()))
        {
            (1..BATCHES).all(|_| self.read_batch(device, reader));
            reader.acknowledge(device);
        }
        true
    }

    pub(super) fn end_lease(&self, device: &Device) {
        self.take_back(device, &mut lock(&self.reader));
    }

    /// Stops reading for good, although pollers or the engine may still have it in hand.
    pub(super) fn close(&self, device: &Device) {
        let reader = &mut *lock(&self.reader);
        reader.is_closed = true;
        self.leave_pollers(device, reader);
    }

    fn leave_pollers(&self, device: &Device, reader: &mut Reader) {
        self.take_back(device, reader);
        device.wire.set_busiest(|busiest| {
            busiest.take_if(|busiest| std::ptr::eq(&**busiest, self));
        });
    }

    fn take_back(&self, device: &Device, reader: &mut Reader) {
        reader.polls = 0;
        reader.acknowledge(device);
        // If this fails the lease's timer goes on, and reads.
        let _ = self.watch(device, reader);
    }

    fn watch(&self, device: &Device, reader: &mut Reader) -> crate::model::Result<()> {
        if reader.watch.is_none() {
            reader.watch = Some(
                device
                    .engine
                    .watch(Arc::clone(&self.socket), self.this.clone())?,
            );
        }
        Ok(())
    }

    fn read_batch(&self, device: &Device, reader: &mut Reader) -> bool {
        if reader.is_closed {
            return false;
        }
        let Some(batch) = self.socket.receive(&mut reader.inbox) else {
            return false;
        };
        self.arrivals(device, &mut reader.owing, Origin::Socket)
            .take(batch);
        true
    }

    fn arrivals<'a>(
        &'a self,
        device: &'a Device,
        owing: &'a mut Vec<Arc<Connection>>,
        origin: Origin,
    ) -> Arrivals<'a> {
        Arrivals {
            device,
            endpoint: self,
            owing,
            origin,
        }
    }

    /// Reads until the socket is empty, or it is others' turn. Says whether anything came.
    fn drain(&self, device: &Device, reader: &mut Reader) -> bool {
        for round in 0..ROUNDS {
            let count = (0..BATCHES)
                .take_while(|_| self.read_batch(device, reader))
                .count();
            reader.acknowledge(device);
            if count < BATCHES {
                return round > 0 || count > 0;
            }
        }
        device.engine.soon(self.this.clone());
        true
    }
}

impl Reader {
    fn penalise(&mut self, now: Instant) {
        self.penalty = if self.served < WORTHWHILE {
            (self.penalty * 4).clamp(LEASE, MAX_PENALTY)
        } else {
            Duration::ZERO
        };
        self.no_lease_before = now + self.penalty;
    }

    fn acknowledge(&mut self, device: &Device) {
        for connection in self.owing.drain(..) {
            connection.settle(device);
        }
    }
}

/// Runs when the socket has input, and during a lease by its timer.
impl Task for Endpoint {
    fn run(&self) {
        let Some(device) = self.device.upgrade() else {
            return;
        };
        let now = Instant::now();
        let reader = &mut *lock(&self.reader);
        reader.alarm.rang();
        let is_leased = reader.watch.is_none();
        if !is_leased || now > reader.last_poll + RECENT {
            if is_leased {
                self.take_back(&device, reader);
            }
            if self.drain(&device, reader) {
                reader.last_packet = now;
                if is_leased {
                    reader.penalise(now);
                }
                device
                    .wire
                    .set_busiest(|busiest| *busiest = self.this.upgrade());
            }
        }
        if reader.watch.is_none() {
            reader
                .alarm
                .set(&device.engine, now + LEASE, self.this.clone());
        }
    }
}

/// A program may exit as soon as it has seen a message, and its peer still needs to hear of that.
impl exit::Farewell for Endpoint {
    fn say(&self) -> bool {
        let (Some(device), Some(reader)) = (self.device.upgrade(), self.try_reader()) else {
            return false;
        };
        reader
            .owing
            .iter()
            .all(|connection| connection.try_settle(&device))
            && self.impaired.finish(&device)
    }
}

impl Task for Share {
    fn run(&self) {
        let endpoint = self.endpoint.upgrade();
        let Some((endpoint, device)) = endpoint
            .as_ref()
            .and_then(|it| Some((it, it.device.upgrade()?)))
        else {
            return;
        };
        let forwarded = {
            let (member, alarm) = &mut *lock(&self.member);
            alarm.rang();
            let forwarded = member.attend();
            if let Some((deadline, share)) = member.deadline().zip(endpoint.share.as_ref()) {
                alarm.set(&device.engine, deadline, Arc::downgrade(share) as _);
            }
            forwarded
        };
        let mut reader = lock(&endpoint.reader);
        for (envelope, bytes) in &forwarded {
            let batch = Batch {
                envelope: *envelope,
                bytes,
                segment_len: bytes.len(),
            };
            endpoint
                .arrivals(&device, &mut reader.owing, Origin::Forwarded)
                .take(batch);
        }
        reader.acknowledge(&device);
    }
}
