//! XRC target QPs, which live in their domain's arena for as long as any process has them open.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::transition::QpChange;
use softverbs_model::{AttributeMask, Error, QpAttributes, QpState, QpType, Qpn, QpnBlock, Result};
use softverbs_os::arena::{Arena, LINE, LineIndex};
use softverbs_os::identity::ProcessTag;
use softverbs_os::lock;
use softverbs_os::robust_lock::RobustGuard;

use super::wired::{Carrier, WireRoute};
use super::{Domain, Xrcd, host};
use crate::arena::Header;
use crate::arena::qp_context::{ContextId, QpContext, Resources};
use crate::link::shm::{Enclosure, Message};
use crate::process::Device;
use crate::process::context::Context;
use crate::qp::QpStatus;
use crate::runtime::engine::Task;
use crate::runtime::events::EventSource;
use crate::runtime::life::Life;

const OPENERS: usize = 256;
/// How soon the engine tries again to take a domain's lock.
const LOCK_AGAIN: Duration = Duration::from_millis(1);

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub(super) struct TargetSlot {
    pub slot: QpContext,
    /// The process of each handle, or 0.
    openers: [AtomicU32; OPENERS],
    pub route: WireRoute,
}

/// No process's heap can serve them all, so each index has a fixed place.
fn place(index: u32) -> usize {
    let size = size_of::<TargetSlot>().next_power_of_two();
    size_of::<Header>().next_multiple_of(size) + index as usize * size
}

fn line(arena: &Arena, qpn: Qpn) -> LineIndex {
    arena.header::<Header>().qps[qpn.index() as usize].load(Acquire)
}

pub(super) fn find(arena: &Arena, qpn: Qpn) -> Option<&TargetSlot> {
    arena
        .get::<TargetSlot>(line(arena, qpn))
        .filter(|target| target.slot.qp_type().is_some() && target.slot.qpn() == qpn)
}

impl TargetSlot {
    pub fn openers(&self) -> impl Iterator<Item = ProcessTag> {
        self.openers
            .iter()
            .map(|cell| ProcessTag(cell.load(Acquire)))
            .filter(|holder| holder.0 != 0)
    }

    fn is_open(&self, device: &Device) -> bool {
        self.openers()
            .any(|holder| !device.identity.is_dead(holder))
    }
}

pub fn has_target(arena: &Arena, qpn: Qpn) -> bool {
    find(arena, qpn).is_some()
}

/// Whether a living process has the target QP open.
pub fn is_open(device: &Device, arena: &Arena, qpn: Qpn) -> bool {
    find(arena, qpn).is_some_and(|target| target.is_open(device))
}

/// Whether a target QP of the domain is connected to the process that has `block`, or is served by it.
pub(super) fn connects(arena: &Arena, block: QpnBlock) -> bool {
    let lines = arena.header::<Header>().slots();
    lines
        .filter_map(|line| arena.get::<TargetSlot>(line))
        .any(|target| {
            let is_party = match target.route.is_published() {
                true => target.openers().any(|opener| opener.block() == block),
                false => target.slot.dest_qpn().block() == block,
            };
            target.slot.state().responds() && is_party
        })
}

/// Passes the events that a request has caused to each process that has the target QP open.
pub fn spread_news(device: &Device, arena: &Arena, qpn: Qpn) {
    let Some(target) = find(arena, qpn).filter(|target| target.slot.has_news()) else {
        return;
    };
    tell_openers(device, target, target.slot.take_news().0);
}

pub(super) fn tell_openers(device: &Device, target: &TargetSlot, news: u32) {
    let qpn = target.slot.qpn();
    let mut blocks: Vec<_> = target.openers().map(ProcessTag::block).collect();
    blocks.sort_unstable();
    blocks.dedup();
    for block in blocks {
        device.fabric.peer(block).send(Message::TargetNews {
            qpn: qpn.get(),
            news,
        });
    }
}

/// One handle to a target QP.
#[derive(Debug)]
pub struct Target {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub qpn: Qpn,
    this: Weak<Self>,
    domain: Arc<Domain>,
    opener: usize,
    /// What was set through this handle. The slot has what the responder needs.
    attributes: Mutex<QpAttributes>,
    life: Life,
}

impl Domain {
    /// Excludes the others who make, open, change or close its QPs.
    fn lock<'a>(&'a self, device: &Device) -> RobustGuard<'a> {
        let lock = &self.arena.header::<Header>().control;
        device.wait_for("an XRC domain", || {
            lock.take_as(&device.identity)
                .map(|(held, _)| held)
                .map_err(Some)
        })
    }

    /// A number that no QP has, or whose QP's openers have all died.
    fn free_number(&self, device: &Device) -> Result<Qpn> {
        let limit = device.limits().max_qp;
        let numbers = || (0..limit).map(|index| self.block().qpn(index));
        let qpn = numbers()
            .find(|qpn| !has_target(&self.arena, *qpn))
            .or_else(|| numbers().find(|qpn| !is_open(device, &self.arena, *qpn)))
            .ok_or(Error::Exhausted {
                what: "QPs in an XRC domain",
                limit: limit.into(),
            })?;
        self.arena.extend_over(place(qpn.index()))?;
        self.arena.header::<Header>().qps[qpn.index() as usize]
            .store((place(qpn.index()) / LINE) as LineIndex, Release);
        Ok(qpn)
    }

    fn slot(&self, qpn: Qpn) -> &TargetSlot {
        self.arena
            .get(line(&self.arena, qpn))
            .expect("it was mapped when the QP was made or opened")
    }

    /// Sets `state`, and waits for a request in progress.
    fn halt(&self, device: &Device, qpn: Qpn, state: QpState) {
        let slot = &self.slot(qpn).slot;
        slot.set_state(state);
        let _guard =
            device.lock_for_teardown(host(device, &self.arena), ContextId::of_qp(qpn), qpn);
        if state == QpState::Reset {
            slot.clear();
        }
    }
}

impl Target {
    pub fn create(xrcd: &Xrcd) -> Result<Arc<Self>> {
        let (device, domain) = (&xrcd.context.device, &xrcd.domain);
        let _held = domain.lock(device);
        let qpn = domain.free_number(device)?;
        domain.slot(qpn).route.publish(None);
        domain.halt(device, qpn, QpState::Reset);
        domain.slot(qpn).slot.occupy(
            qpn,
            QpType::XrcReceive,
            Resources {
                domain: domain.id,
                ..Resources::default()
            },
        );
        Self::add_handle(xrcd, qpn)
    }

    pub fn open(xrcd: &Xrcd, qpn: Qpn) -> Result<Arc<Self>> {
        let device = &xrcd.context.device;
        let _held = xrcd.domain.lock(device);
        if !is_open(device, &xrcd.domain.arena, qpn) {
            return Err(Error::Invalid("the XRC domain has no QP with this number"));
        }
        Self::add_handle(xrcd, qpn)
    }

    fn add_handle(xrcd: &Xrcd, qpn: Qpn) -> Result<Arc<Self>> {
        let (device, cells) = (&xrcd.context.device, &xrcd.domain.slot(qpn).openers);
        let life = Life::new("QP", vec![xrcd.life.claim()?]);
        let is_free = |cell: &AtomicU32| {
            cell.load(Relaxed) == 0 || device.identity.is_dead(ProcessTag(cell.load(Relaxed)))
        };
        let opener = cells.iter().position(is_free).ok_or(Error::Exhausted {
            what: "handles to an XRC QP",
            limit: OPENERS as u64,
        })?;
        cells[opener].store(device.identity.tag().0, Release);
        let target = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            context: Arc::clone(&xrcd.context),
            source: Arc::default(),
            qpn,
            domain: Arc::clone(&xrcd.domain),
            opener,
            attributes: Mutex::default(),

            life,
        });
        lock(&device.domains.targets).push(Arc::downgrade(&target));
        if xrcd.domain.slot(qpn).route.is_published() {
            target.announce();
        }
        Ok(target)
    }

    pub fn modify(&self, change: &QpChange) -> Result<QpState> {
        let (device, domain) = (&self.context.device, &self.domain);
        let _held = domain.lock(device);
        let QpStatus {
            state: from,
            mut attributes,
            ..
        } = self.query();
        let to = change.check(
            QpType::XrcReceive,
            from,
            device.limits(),
            &device.adapter.port,
        )?;
        attributes.update(&change.attributes, change.mask);
        *lock(&self.attributes) = if to == QpState::Reset {
            QpAttributes::default()
        } else {
            attributes
        };
        if let QpState::Reset | QpState::Error = to {
            self.publish_route(None);
            domain.halt(device, self.qpn, to);
            return Ok(to);
        }
        let slot = &domain.slot(self.qpn).slot;
        slot.configure(&attributes);
        if change.mask.contains(AttributeMask::RQ_PSN) {
            slot.set_psn(attributes.rq_psn);
        }
        slot.change_state(from, to);
        if change.mask.contains(AttributeMask::DEST_QPN) {
            self.connect(&attributes);
        }
        Ok(to)
    }

    fn connect(&self, attributes: &QpAttributes) {
        let (device, sender) = (&self.context.device, attributes.dest_qpn);
        match device.choose_link(&attributes.address, sender) {
            Ok(Some(_)) => self.publish_route(Some((attributes, Carrier::Udp))),
            Ok(None) if !device.fabric.peer(sender.block()).settle_on_memory() => {
                self.publish_route(Some((attributes, Carrier::LocalSocket)));
            }
            Ok(None) => self.send_domain(attributes.dest_qpn),
            // The sender finds that nobody answers.
            Err(_) => {}
        }
    }

    fn publish_route(&self, route: Option<(&QpAttributes, Carrier)>) {
        if self.domain.slot(self.qpn).route.publish(route) {
            self.announce();
        }
    }

    /// Has each opener look at the route, and at who else is there.
    fn announce(&self) {
        self.follow_route();
        tell_openers(&self.context.device, self.domain.slot(self.qpn), 0);
    }

    /// Joins or leaves the wire, as the QP's route says.
    pub(super) fn follow_route(&self) {
        let (device, target) = (&self.context.device, self.domain.slot(self.qpn));
        // A sender on a local socket connects to the domain's block only to learn whose it is.
        while let Ok(Some(_)) = self.domain.claim.accept_any_user() {}
        let memory = (&self.domain.arena, &self.domain.spool);
        device.domains.duties.follow(device, memory, target);
    }

    fn send_domain(&self, sender: Qpn) {
        let (device, arena) = (&self.context.device, Arc::clone(&self.domain.arena));
        if sender.block() == device.block() {
            device.qps.with(sender.index(), |qp| qp.set_domain(arena));
        } else {
            let message = Message::Domain {
                index: sender.index(),
                id: self.domain.id,
            };
            device
                .fabric
                .peer(sender.block())
                .send_with(message, Some(Enclosure::Arena(arena)));
        }
    }

    pub fn query(&self) -> QpStatus {
        let slot = &self.domain.slot(self.qpn).slot;
        let mut attributes = *lock(&self.attributes);
        let shared = AttributeMask::PATH_MTU
            | AttributeMask::MIN_RNR_TIMER
            | AttributeMask::MAX_DEST_RD_ATOMIC
            | AttributeMask::DEST_QPN
            | AttributeMask::ACCESS_FLAGS
            | AttributeMask::RQ_PSN;
        attributes.update(&slot.attributes(), shared);
        QpStatus {
            state: slot.state(),
            attributes,
            is_draining: false,
        }
    }

    /// Closes this handle. The last one destroys the QP.
    pub fn destroy(&self) -> Result<()> {
        let _claims = self.life.end()?;
        let (device, target) = (&self.context.device, self.domain.slot(self.qpn));
        lock(&device.domains.targets).retain(|other| !std::ptr::eq(other.as_ptr(), self));
        if device.domains.handles(self.qpn).is_empty() {
            device.domains.duties.leave(device, self.qpn);
        }
        {
            let _held = self.domain.lock(device);
            target.openers[self.opener].store(0, Release);
            if !target.is_open(device) {
                self.domain.halt(device, self.qpn, QpState::Reset);
                target.slot.vacate();
            }
        }
        self.context.retire(&self.source, "QP");
        Ok(())
    }
}

/// Chooses the link again, after the sender's process has refused to share memory.
impl Task for Target {
    fn run(&self) {
        let (device, control) = (
            &self.context.device,
            &self.domain.arena.header::<Header>().control,
        );
        let Ok(_held) = control.take_as(&device.identity) else {
            return (device.engine).at(Instant::now() + LOCK_AGAIN, self.this.clone());
        };
        let status = self.query();
        if status.state.responds() && !self.domain.slot(self.qpn).route.is_published() {
            self.connect(&status.attributes);
        }
    }
}
