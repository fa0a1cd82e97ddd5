//! XRC target QPs whose peer is on the wire.
//!
//! A target must outlive the process that connected it, and must not stop with it. So its address is
//! published in its domain, and each process that has it open can serve it. One of them, the server,
//! claims its packets and keeps a count going. The others take over when that count stands still.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::{AddressVector, Gid, GlobalRoute, Psn, QpAttributes, QpType, Qpn};
use softverbs_os::arena::Arena;
use softverbs_os::identity::ProcessTag;
use softverbs_os::{lock, random};

use super::target::{TargetSlot, find, tell_openers};
use crate::link::udp::{Attachment, Owner};
use crate::link::xrc_target::checkpoint::{Checkpoint, Turn};
use crate::link::xrc_target::spool::Spool;
use crate::process::Device;
use crate::runtime::engine::{Alarm, Task};

/// How often the openers of a shared target count, or look at the count.
const BEAT: Duration = Duration::from_millis(20);
/// A server that has missed this many beats is taken for stopped.
const MISSED: u8 = 3;

/// What carries the packets of a target QP.
#[derive(Clone, Copy, Debug)]
pub(super) enum Carrier {
    Udp,
    LocalSocket,
}

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub(super) struct WireRoute {
    /// Tells one connection from the next. It is 0 while there is none on the wire.
    number: AtomicU64,
    destination: [AtomicU64; 2],
    details: AtomicU32,
    flow_label: AtomicU32,
    first_psn: AtomicU32,
    /// A process, or 0.
    server: AtomicU32,
    beats: AtomicU32,
    checkpoint: Checkpoint,
}

impl WireRoute {
    /// Says whether that changes anything. The caller holds the domain's lock.
    pub fn publish(&self, route: Option<(&QpAttributes, Carrier)>) -> bool {
        let was_on_wire = self.number.swap(0, Release) != 0;
        let Some((attributes, carrier)) = route else {
            return was_on_wire;
        };
        let route = attributes.address.global.unwrap_or_default();
        for (word, bytes) in self
            .destination
            .iter()
            .zip(route.destination.0.as_chunks().0)
        {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let details = [
            route.source_index,
            route.traffic_class,
            attributes.address.service_level,
            carrier as u8,
        ];
        self.details.store(u32::from_ne_bytes(details), Relaxed);
        self.flow_label.store(route.flow_label, Relaxed);
        self.first_psn.store(attributes.rq_psn.get(), Relaxed);
        self.server.store(0, Relaxed);
        self.number.store(random() | 1, Release);
        true
    }

    pub fn is_published(&self) -> bool {
        self.number.load(Acquire) != 0
    }

    fn is_local(&self) -> bool {
        self.details.load(Relaxed).to_ne_bytes()[3] == Carrier::LocalSocket as u8
    }

    fn address(&self) -> AddressVector {
        let [source_index, traffic_class, service_level, _] =
            self.details.load(Relaxed).to_ne_bytes();
        let halves = self
            .destination
            .each_ref()
            .map(|word| word.load(Relaxed).to_ne_bytes());
        let destination = Gid(zerocopy::transmute!(halves));
        AddressVector {
            global: Some(GlobalRoute {
                destination,
                source_index,
                traffic_class,
                flow_label: self.flow_label.load(Relaxed),
                ..GlobalRoute::default()
            }),
            service_level,
            ..AddressVector::default()
        }
    }

    fn hand_over(&self, from: u32, to: u32) -> bool {
        (self.server.compare_exchange(from, to, Relaxed, Relaxed)).is_ok()
    }
}

/// One connection of a target QP, as one of its openers sees it.
#[derive(Clone, Debug)]
pub struct Seat {
    pub arena: Arc<Arena>,
    spool: Arc<Spool>,
    qpn: Qpn,
    route: u64,
}

impl Seat {
    /// Gives nothing once the connection has ended.
    fn target(&self) -> Option<&TargetSlot> {
        find(&self.arena, self.qpn).filter(|target| target.route.number.load(Acquire) == self.route)
    }

    /// What waited in the socket of a process that has been relieved may be of any age.
    pub fn is_server(&self, device: &Device) -> bool {
        self.target()
            .is_some_and(|target| target.route.server.load(Relaxed) == device.identity.tag().0)
    }

    /// Gives nothing while the last server is still in the middle of its turn.
    pub fn take_turn(&self, device: &Device) -> Option<Turn<'_>> {
        let checkpoint = &self.target()?.route.checkpoint;
        checkpoint.take(&device.identity, &self.spool, self.qpn, self.route)
    }

    pub fn expected(&self) -> Option<Psn> {
        let route = &self.target()?.route;
        let first = Psn::new(route.first_psn.load(Relaxed));
        Some(route.checkpoint.expected(self.route).unwrap_or(first))
    }
}

/// The target QPs on the wire that this process has open.
#[derive(Debug, Default)]
pub(super) struct Duties(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    device: Weak<Device>,
    duties: HashMap<Qpn, Duty>,
    alarm: Alarm,
    next_beat: Option<Instant>,
}

#[derive(Debug)]
struct Duty {
    seat: Seat,
    attachment: Attachment,
    has_claim: bool,
    /// The server and its count, and for how many beats they have been the same.
    seen: ((u32, u32), u8),
}

impl Duties {
    /// Joins or leaves the wire, as the route of `target` says.
    pub fn follow(
        self: &Arc<Self>,
        device: &Device,
        (arena, spool): (&Arc<Arena>, &Arc<Spool>),
        target: &TargetSlot,
    ) {
        let (qpn, state) = (target.slot.qpn(), &mut *lock(&self.0));
        let route = target.route.number.load(Acquire);
        if state.duties.get(&qpn).map_or(0, |duty| duty.seat.route) != route {
            state.duties.remove(&qpn);
            let seat = Seat {
                arena: Arc::clone(arena),
                spool: Arc::clone(spool),
                qpn,
                route,
            };
            let duty = Duty::new(device, seat, target);
            state.duties.extend(duty.map(|duty| (qpn, duty)));
        }
        state.device = device.this.clone();
        state.attend(device, Arc::downgrade(self));
    }

    pub fn leave(&self, device: &Device, qpn: Qpn) {
        let Some(Duty { seat, .. }) = lock(&self.0).duties.remove(&qpn) else {
            return;
        };
        if let Some(target) = seat.target()
            && target.route.hand_over(device.identity.tag().0, 0)
        {
            tell_openers(device, target, 0);
        }
    }
}

impl Duty {
    fn new(device: &Device, seat: Seat, target: &TargetSlot) -> Option<Self> {
        if seat.route == 0 {
            return None;
        }
        let attributes = QpAttributes {
            address: target.route.address(),
            rq_psn: Psn::new(target.route.first_psn.load(Relaxed)),
            ..target.slot.attributes()
        };
        let (address, sender) = (&attributes.address, attributes.dest_qpn);
        let path = match target.route.is_local() {
            true => device
                .local_path(sender, address.global?.destination)
                .ok()?,
            false => device.choose_link(address, sender).ok()??,
        };
        let (owner, qp_type) = (Owner::Domain(seat.clone()), QpType::XrcReceive);
        Some(Self {
            attachment: Attachment::new(device, owner, seat.qpn, qp_type, &attributes, path),
            seat,
            has_claim: false,
            seen: Default::default(),
        })
    }
}

impl State {
    /// Keeps the count going for the targets that we serve, and takes over those that nobody does.
    fn attend(&mut self, device: &Device, task: Weak<Duties>) {
        let (me, now) = (device.identity.tag(), Instant::now());
        let is_beat = self.next_beat.take_if(|time| *time <= now).is_some();
        let mut living = HashMap::from([(ProcessTag(0).0, false)]);
        let mut lives = |holder: ProcessTag| {
            *(living.entry(holder.0)).or_insert_with(|| !device.identity.is_dead(holder))
        };
        let (mut lost, mut won, mut is_any_shared) = (Vec::new(), Vec::new(), false);
        for duty in self.duties.values_mut() {
            let Some(target) = duty.seat.target() else {
                continue;
            };
            let route = &target.route;
            is_any_shared = is_any_shared || target.openers().any(|it| it != me && lives(it));
            let server = route.server.load(Relaxed);
            if server == me.0 {
                route.beats.fetch_add(1, Relaxed);
                continue;
            }
            if std::mem::take(&mut duty.has_claim) {
                lost.push(&duty.attachment);
            }
            let (pulse, (last, missed)) = ((server, route.beats.load(Relaxed)), duty.seen);
            let missed = u8::from(pulse == last) * missed.saturating_add(is_beat.into());
            duty.seen = (pulse, missed);
            if (missed >= MISSED || !lives(ProcessTag(server))) && route.hand_over(server, me.0) {
                (duty.has_claim, duty.seen) = (true, Default::default());
                won.push(&duty.attachment);
            }
        }
        Attachment::release(&lost);
        Attachment::claim(device, &won);
        if is_any_shared {
            let next = *self.next_beat.get_or_insert(now + BEAT);
            self.alarm.set(&device.engine, next, task);
        }
    }
}

impl Task for Duties {
    fn run(&self) {
        let state = &mut *lock(&self.0);
        state.alarm.rang();
        if let Some(device) = state.device.upgrade() {
            state.attend(&device, Arc::downgrade(&device.domains.duties));
        }
    }
}
