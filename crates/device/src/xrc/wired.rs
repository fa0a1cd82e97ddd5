//! XRC target QPs whose peer is on the wire.
//!
//! A target must outlive the process that connected it, and must not stop with it. So its address is
//! published in its domain, and each process that has it open can serve it. One of them, the server,
//! claims its packets and keeps a count going. The others take over when that count stands still.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::{Psn, QpAttributes, QpType, Qpn};
use softverbs_os::arena::Arena;
use softverbs_os::identity::ProcessTag;
use softverbs_os::lock;

use crate::link::Links;
use crate::link::udp::{Attachment, Owner};
use crate::link::xrc_target::route::Seat;
use crate::link::xrc_target::spool::Spool;
use crate::link::xrc_target::{TargetSlot, tell_openers};
use crate::runtime::engine::{Alarm, Task};

/// How often the openers of a shared target count, or look at the count.
const BEAT: Duration = Duration::from_millis(20);
/// A server that has missed this many beats is taken for stopped.
const MISSED: u8 = 3;

/// The target QPs on the wire that this process has open.
#[derive(Debug)]
pub(super) struct Duties(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    this: Weak<Duties>,
    links: Weak<Links>,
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
    pub fn new() -> Arc<Self> {
        Arc::new_cyclic(|this| {
            Self(Mutex::new(State {
                this: this.clone(),
                ..State::default()
            }))
        })
    }

    /// Joins or leaves the wire, as the route of `target` says.
    pub fn follow(
        &self,
        links: &Links,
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
            let duty = Duty::new(links, seat, target);
            state.duties.extend(duty.map(|duty| (qpn, duty)));
        }
        state.links = links.this.clone();
        state.attend(links);
    }

    pub fn leave(&self, links: &Links, qpn: Qpn) {
        let Some(Duty { seat, .. }) = lock(&self.0).duties.remove(&qpn) else {
            return;
        };
        if let Some(target) = seat.target()
            && target.route.hand_over(links.device.identity.tag().0, 0)
        {
            tell_openers(links, target, 0);
        }
    }
}

impl Duty {
    fn new(links: &Links, seat: Seat, target: &TargetSlot) -> Option<Self> {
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
            true => links.local_path(sender, address.global?.destination).ok()?,
            false => links.choose_link(address, sender).ok()??,
        };
        let (owner, qp_type) = (Owner::Domain(seat.clone()), QpType::XrcReceive);
        Some(Self {
            attachment: Attachment::new(links, owner, seat.qpn, qp_type, &attributes, path),
            seat,
            has_claim: false,
            seen: Default::default(),
        })
    }
}

impl State {
    /// Keeps the count going for the targets that we serve, and takes over those that nobody does.
    fn attend(&mut self, links: &Links) {
        let (me, now) = (links.device.identity.tag(), Instant::now());
        let is_beat = self.next_beat.take_if(|time| *time <= now).is_some();
        let mut living = HashMap::from([(ProcessTag(0).0, false)]);
        let mut lives = |holder: ProcessTag| {
            *(living.entry(holder.0)).or_insert_with(|| !links.device.identity.is_dead(holder))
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
        Attachment::claim(links, &won);
        if is_any_shared {
            let next = *self.next_beat.get_or_insert(now + BEAT);
            self.alarm
                .set(&links.device.engine, next, self.this.clone());
        }
    }
}

impl Task for Duties {
    fn run(&self) {
        let state = &mut *lock(&self.0);
        state.alarm.rang();
        if let Some(links) = state.links.upgrade() {
            state.attend(&links);
        }
    }
}
