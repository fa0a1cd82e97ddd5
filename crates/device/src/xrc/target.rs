//! XRC target QPs, which live in their domain's arena for as long as any process has them open.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use softverbs_model::transition::QpChange;
use softverbs_model::{AttributeMask, Error, QpAttributes, QpState, QpType, Qpn, Result};
use softverbs_os::arena::{LINE, LineIndex};
use softverbs_os::identity::ProcessTag;
use softverbs_os::lock;
use softverbs_os::robust_lock::RobustGuard;

use super::{Domain, Domains, Xrcd};
use crate::arena::Header;
use crate::arena::qp_context::{ContextId, Resources};
use crate::link::Links;
use crate::link::shm::{Message, PassedFd};
use crate::link::xrc_target::route::Carrier;
use crate::link::xrc_target::{
    OPENERS, TargetContext, has_target, is_open, line, place, tell_openers, view,
};
use crate::process::context::Context;
use crate::qp::QpStatus;
use crate::runtime::engine::Task;
use crate::runtime::events::EventSource;
use crate::runtime::life::Life;

/// How soon the engine tries again to take a domain's lock.
const LOCK_AGAIN: Duration = Duration::from_millis(1);

/// One handle to a target QP.
#[derive(Debug)]
pub struct Target {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub qpn: Qpn,
    this: Weak<Self>,
    domains: Arc<Domains>,
    domain: Arc<Domain>,
    opener: usize,
    /// The attributes that were set through this handle. The QP context has those that the responder
    /// needs.
    attributes: Mutex<QpAttributes>,
    life: Life,
}

impl Domain {
    /// Excludes the others who make, open, change or close its QPs.
    fn lock<'a>(&'a self, links: &Links) -> RobustGuard<'a> {
        let lock = &self.arena.header::<Header>().control;
        links.device.wait_for("an XRC domain", || {
            lock.take_as(&links.device.identity)
                .map(|(held, _)| held)
                .map_err(Some)
        })
    }

    /// A number that no QP has, or whose QP's openers have all died.
    fn free_number(&self, links: &Links) -> Result<Qpn> {
        let limit = links.device.limits().max_qp;
        let numbers = || (0..limit).map(|index| self.block().qpn(index));
        let qpn = numbers()
            .find(|qpn| !has_target(&self.arena, *qpn))
            .or_else(|| numbers().find(|qpn| !is_open(links, &self.arena, *qpn)))
            .ok_or(Error::Exhausted {
                what: "QPs in an XRC domain",
                limit: limit.into(),
            })?;
        self.arena.extend_over(place(qpn.index()))?;
        self.arena.header::<Header>().qps[qpn.index() as usize]
            .store((place(qpn.index()) / LINE) as LineIndex, Release);
        Ok(qpn)
    }

    fn target(&self, qpn: Qpn) -> &TargetContext {
        self.arena
            .get(line(&self.arena, qpn))
            .expect("it was mapped when the QP was made or opened")
    }

    /// Sets `state`, and waits for a request in progress.
    fn halt(&self, links: &Links, qpn: Qpn, state: QpState) {
        let context = &self.target(qpn).context;
        context.set_state(state);
        let _guard =
            links
                .device
                .lock_for_teardown(view(links, &self.arena), ContextId::of_qp(qpn), qpn);
        if state == QpState::Reset {
            context.clear();
        }
    }
}

impl Target {
    pub fn create(xrcd: &Xrcd) -> Result<Arc<Self>> {
        let (links, domain) = (&xrcd.domains.links, &xrcd.domain);
        let _held = domain.lock(links);
        let qpn = domain.free_number(links)?;
        domain.target(qpn).route.publish(None);
        domain.halt(links, qpn, QpState::Reset);
        domain.target(qpn).context.occupy(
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
        let links = &xrcd.domains.links;
        let _held = xrcd.domain.lock(links);
        if !is_open(links, &xrcd.domain.arena, qpn) {
            return Err(Error::Invalid("the XRC domain has no QP with this number"));
        }
        Self::add_handle(xrcd, qpn)
    }

    fn add_handle(xrcd: &Xrcd, qpn: Qpn) -> Result<Arc<Self>> {
        let (links, cells) = (&xrcd.domains.links, &xrcd.domain.target(qpn).openers);
        let life = Life::new("QP", vec![xrcd.life.claim()?]);
        let is_free = |cell: &AtomicU32| {
            cell.load(Relaxed) == 0
                || links
                    .device
                    .identity
                    .is_dead(ProcessTag(cell.load(Relaxed)))
        };
        let opener = cells.iter().position(is_free).ok_or(Error::Exhausted {
            what: "handles to an XRC QP",
            limit: OPENERS as u64,
        })?;
        cells[opener].store(links.device.identity.tag().0, Release);
        let target = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            domains: Arc::clone(&xrcd.domains),
            context: Arc::clone(&xrcd.context),
            source: Arc::default(),
            qpn,
            domain: Arc::clone(&xrcd.domain),
            opener,
            attributes: Mutex::default(),

            life,
        });
        lock(&xrcd.domains.targets).push(Arc::downgrade(&target));
        if xrcd.domain.target(qpn).route.is_published() {
            target.announce();
        }
        Ok(target)
    }

    pub fn modify(&self, change: &QpChange) -> Result<QpState> {
        let (links, domain) = (&self.domains.links, &self.domain);
        let _held = domain.lock(links);
        let QpStatus {
            state: from,
            mut attributes,
            ..
        } = self.query();
        let to = change.check(
            QpType::XrcReceive,
            from,
            links.device.limits(),
            &links.device.adapter.port,
        )?;
        attributes.update(&change.attributes, change.mask);
        *lock(&self.attributes) = if to == QpState::Reset {
            QpAttributes::default()
        } else {
            attributes
        };
        if let QpState::Reset | QpState::Error = to {
            self.publish_route(None);
            domain.halt(links, self.qpn, to);
            return Ok(to);
        }
        let context = &domain.target(self.qpn).context;
        context.configure(&attributes);
        if change.mask.contains(AttributeMask::RQ_PSN) {
            context.set_psn(attributes.rq_psn);
        }
        context.change_state(from, to);
        if change.mask.contains(AttributeMask::DEST_QPN) {
            self.connect(&attributes);
        }
        Ok(to)
    }

    fn connect(&self, attributes: &QpAttributes) {
        let (links, sender) = (&self.domains.links, attributes.dest_qpn);
        match links.choose_link(&attributes.address, sender) {
            Ok(Some(_)) => self.publish_route(Some((attributes, Carrier::Udp))),
            Ok(None) if !links.fabric.peer(sender.block()).settle_on_memory() => {
                self.publish_route(Some((attributes, Carrier::LocalSocket)));
            }
            Ok(None) => self.send_domain(attributes.dest_qpn),
            // The sender finds that nobody answers.
            Err(_) => {}
        }
    }

    fn publish_route(&self, route: Option<(&QpAttributes, Carrier)>) {
        if self.domain.target(self.qpn).route.publish(route) {
            self.announce();
        }
    }

    /// Has each opener look at the route, and at who else is there.
    fn announce(&self) {
        self.follow_route();
        tell_openers(&self.domains.links, self.domain.target(self.qpn), 0);
    }

    /// Joins or leaves the wire, as the QP's route says.
    pub(super) fn follow_route(&self) {
        let (links, target) = (&self.domains.links, self.domain.target(self.qpn));
        // A sender on a local socket connects to the domain's block only to learn whose it is.
        while let Ok(Some(_)) = self.domain.claim.accept_any_user() {}
        let memory = (&self.domain.arena, &self.domain.reassembly);
        self.domains.servers.follow(links, memory, target);
    }

    fn send_domain(&self, sender: Qpn) {
        let (links, arena) = (&self.domains.links, Arc::clone(&self.domain.arena));
        if sender.block() == links.device.block() {
            self.domains
                .qps
                .with(sender.index(), |qp| qp.set_xrc_domain(arena));
        } else {
            let message = Message::Domain {
                index: sender.index(),
                id: self.domain.id,
            };
            links
                .fabric
                .peer(sender.block())
                .send_with(message, Some(PassedFd::Arena(arena)));
        }
    }

    pub fn query(&self) -> QpStatus {
        let context = &self.domain.target(self.qpn).context;
        let mut attributes = *lock(&self.attributes);
        let shared = AttributeMask::PATH_MTU
            | AttributeMask::MIN_RNR_TIMER
            | AttributeMask::MAX_DEST_RD_ATOMIC
            | AttributeMask::DEST_QPN
            | AttributeMask::ACCESS_FLAGS
            | AttributeMask::RQ_PSN;
        attributes.update(&context.attributes(), shared);
        QpStatus {
            state: context.state(),
            attributes,
            is_draining: false,
        }
    }

    /// Closes this handle. The last one destroys the QP.
    pub fn destroy(&self) -> Result<()> {
        let _claims = self.life.end()?;
        let (links, target) = (&self.domains.links, self.domain.target(self.qpn));
        lock(&self.domains.targets).retain(|other| !std::ptr::eq(other.as_ptr(), self));
        if self.domains.handles(self.qpn).is_empty() {
            self.domains.servers.leave(links, self.qpn);
        }
        {
            let _held = self.domain.lock(links);
            target.openers[self.opener].store(0, Release);
            if !target.is_open(links) {
                self.domain.halt(links, self.qpn, QpState::Reset);
                target.context.vacate();
            }
        }
        self.context.retire(&self.source, "QP");
        Ok(())
    }
}

/// Chooses the link again, after the sender's process has refused to share memory.
impl Task for Target {
    fn run(&self) {
        let (links, control) = (
            &self.domains.links,
            &self.domain.arena.header::<Header>().control,
        );
        let Ok(_held) = control.take_as(&links.device.identity) else {
            return (links.device.engine).at(Instant::now() + LOCK_AGAIN, self.this.clone());
        };
        let status = self.query();
        if status.state.responds() && !self.domain.target(self.qpn).route.is_published() {
            self.connect(&status.attributes);
        }
    }
}
