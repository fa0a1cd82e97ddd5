//! XRC target QPs whose peer is on the wire.
//!
//! A target must outlive the process that connected it, and must not stop with it. So its address is
//! published in its domain, and each process that has it open can serve it. One of them, the server,
//! claims its packets and increments a heartbeat counter. Another takes over when that counter stands
//! still.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::{Psn, QpAttributes, QpType, Qpn};
use softverbs_os::arena::Arena;
use softverbs_os::identity::ProcessTag;
use softverbs_os::lock;

use crate::link::Links;
use crate::link::udp::{ConnectionGuard, ConnectionOwner};
use crate::link::xrc_target::reassembly::ReassemblyBuffer;
use crate::link::xrc_target::route::TargetConnection;
use crate::link::xrc_target::{TargetContext, tell_openers};
use crate::runtime::engine::{Alarm, Task};

/// How often the server of a shared target increments the heartbeat, and the other openers check it.
const HEARTBEAT: Duration = Duration::from_millis(20);
/// A server that has missed this many heartbeats counts as stopped.
const MISSED: u8 = 3;

/// The target QPs on the wire that this process has open.
#[derive(Debug)]
pub(super) struct TargetServers(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    this: Weak<TargetServers>,
    links: Weak<Links>,
    servers: HashMap<Qpn, TargetServer>,
    alarm: Alarm,
    next_heartbeat: Option<Instant>,
}

#[derive(Debug)]
struct TargetServer {
    target_connection: TargetConnection,
    attachment: ConnectionGuard,
    has_claim: bool,
    /// The server and its heartbeat counter, and for how many checks they have been the same.
    seen: ((u32, u32), u8),
}

impl TargetServers {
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
        (arena, reassembly): (&Arc<Arena>, &Arc<ReassemblyBuffer>),
        target: &TargetContext,
    ) {
        let (qpn, state) = (target.context.qpn(), &mut *lock(&self.0));
        let route = target.route.number.load(Acquire);
        if state
            .servers
            .get(&qpn)
            .map_or(0, |candidate| candidate.target_connection.route)
            != route
        {
            state.servers.remove(&qpn);
            let target_connection = TargetConnection {
                arena: Arc::clone(arena),
                reassembly: Arc::clone(reassembly),
                qpn,
                route,
            };
            let candidate = TargetServer::new(links, target_connection, target);
            state
                .servers
                .extend(candidate.map(|candidate| (qpn, candidate)));
        }
        state.links = links.this.clone();
        state.attend(links);
    }

    pub fn leave(&self, links: &Links, qpn: Qpn) {
        let Some(TargetServer {
            target_connection, ..
        }) = lock(&self.0).servers.remove(&qpn)
        else {
            return;
        };
        if let Some(target) = target_connection.target()
            && target.route.hand_over(links.device.identity.tag().0, 0)
        {
            tell_openers(links, target, 0);
        }
    }
}

impl TargetServer {
    fn new(
        links: &Links,
        target_connection: TargetConnection,
        target: &TargetContext,
    ) -> Option<Self> {
        if target_connection.route == 0 {
            return None;
        }
        let attributes = QpAttributes {
            address: target.route.address(),
            rq_psn: Psn::new(target.route.first_psn.load(Relaxed)),
            ..target.context.attributes()
        };
        let (address, sender) = (&attributes.address, attributes.dest_qpn);
        let path = match target.route.is_local() {
            true => links.local_path(sender, address.global?.destination).ok()?,
            false => links.choose_link(address, sender).ok()??,
        };
        let (owner, qp_type) = (
            ConnectionOwner::Domain(target_connection.clone()),
            QpType::XrcReceive,
        );
        Some(Self {
            attachment: ConnectionGuard::new(
                links,
                owner,
                target_connection.qpn,
                qp_type,
                &attributes,
                path,
            ),
            target_connection,
            has_claim: false,
            seen: Default::default(),
        })
    }
}

impl State {
    /// Increments the heartbeats of the targets that we serve, and takes over those that nobody serves.
    fn attend(&mut self, links: &Links) {
        let (me, now) = (links.device.identity.tag(), Instant::now());
        let is_heartbeat = self.next_heartbeat.take_if(|time| *time <= now).is_some();
        let mut living = HashMap::from([(ProcessTag(0).0, false)]);
        let mut lives = |holder: ProcessTag| {
            *(living.entry(holder.0)).or_insert_with(|| !links.device.identity.is_dead(holder))
        };
        let (mut lost, mut won, mut is_any_shared) = (Vec::new(), Vec::new(), false);
        for candidate in self.servers.values_mut() {
            let Some(target) = candidate.target_connection.target() else {
                continue;
            };
            let route = &target.route;
            is_any_shared = is_any_shared || target.openers().any(|it| it != me && lives(it));
            let server = route.server.load(Relaxed);
            if server == me.0 {
                route.heartbeats.fetch_add(1, Relaxed);
                continue;
            }
            if std::mem::take(&mut candidate.has_claim) {
                lost.push(&candidate.attachment);
            }
            let (liveness, (last, missed)) =
                ((server, route.heartbeats.load(Relaxed)), candidate.seen);
            let missed = u8::from(liveness == last) * missed.saturating_add(is_heartbeat.into());
            candidate.seen = (liveness, missed);
            if (missed >= MISSED || !lives(ProcessTag(server))) && route.hand_over(server, me.0) {
                (candidate.has_claim, candidate.seen) = (true, Default::default());
                won.push(&candidate.attachment);
            }
        }
        ConnectionGuard::release(&lost);
        ConnectionGuard::claim(links, &won);
        if is_any_shared {
            let next = *self.next_heartbeat.get_or_insert(now + HEARTBEAT);
            self.alarm
                .set(&links.device.engine, next, self.this.clone());
        }
    }
}

impl Task for TargetServers {
    fn run(&self) {
        let state = &mut *lock(&self.0);
        state.alarm.rang();
        if let Some(links) = state.links.upgrade() {
            state.attend(&links);
        }
    }
}
