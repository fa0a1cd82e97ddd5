//! Queue pairs: their making, their receive side and their end.
//!
//! [`modify`] has the state changes, [`poster`] the checks of a post, [`send_queue`] the order of
//! requests, [`retry`] their timers, and [`connected`] and [`unconnected`] one attempt at a request.
//! On the wire, [`wired`] takes the place of the retries and of [`connected`].

mod captured;
mod connected;
mod fast_path;
mod modify;
mod poster;
mod published;
mod retry;
mod send_queue;
mod shaken;
mod staged;
mod troubled;
mod unconnected;
mod wired;
mod work;

use std::sync::{Arc, Mutex, Weak};

use softverbs_model::profile::{WidestOperation, require};
use softverbs_model::shake::ShakenQueue;
use softverbs_model::{
    Capacities, Completion, CompletionOpcode, DeliveryError, Error, EventKind, Gid, Operation,
    QpState, QpType, Qpn, Result, Status,
};
use softverbs_os::biased_mutex::BiasedMutex;
use softverbs_os::heap::{ArenaArc, HeapBlock};
use softverbs_os::lock;

use self::send_queue::SendQueue;
use crate::arena::qp_context::{ContextId, QpContext, Resources};
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::fault::Subject;
use crate::memory::access::Scope;
use crate::process::Device;
use crate::process::context::{Context, Pd};
use crate::queues::cq::{Cq, Member, Membership, Retired};
use crate::queues::receive_queue::{ReceivePoster, ReceiveQueue};
use crate::queues::srq::Srq;
use crate::runtime::engine::Task;
use crate::runtime::events::EventSource;
use crate::runtime::life::{Claim, Life};

pub use fast_path::Piece;
pub use modify::QpStatus;
pub use poster::Poster;
pub use work::Payload;

/// What a QP is made with. An XRC send QP has no receive side.
#[derive(Clone, Copy, Debug)]
pub struct QpOptions<'a> {
    pub qp_type: QpType,
    pub send_cq: &'a Arc<Cq>,
    pub receive_cq: Option<&'a Arc<Cq>>,
    pub srq: Option<&'a Arc<Srq>>,
    pub capacities: Capacities,
    pub widest: WidestOperation,
    pub signals_all: bool,
    pub blocks_own_multicast: bool,
}

#[derive(Debug)]
pub struct Qp {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub qpn: Qpn,
    pub qp_type: QpType,
    pub capacities: Capacities,
    pub signals_all: bool,
    pub(crate) blocks_own_multicast: bool,
    device: Arc<Device>,
    this: Weak<Self>,
    pd: u32,
    slot: Arc<HeapBlock>,
    /// What earlier QPs had moved through the slot.
    moved_before: [u64; 2],
    sends: BiasedMutex<SendQueue>,
    send_cq: Membership,
    sends_retired: ArenaArc<Retired>,
    receiving: Option<Receiving>,
    /// Held by the calls that change the QP, which may wait for a peer. The engine never takes it.
    control: Mutex<Groups>,
    life: Life,
}

/// The multicast groups that a QP is attached to. Each keeps it from being destroyed.
type Groups = Vec<(Gid, Claim)>;

#[derive(Debug)]
struct Receiving {
    cq: Membership,
    queue: Queue,
}

#[derive(Debug)]
enum Queue {
    Own(ReceiveQueue),
    Shared(Arc<Srq>),
}

impl Queue {
    fn get(&self) -> &ReceiveQueue {
        match self {
            Self::Own(queue) => queue,
            Self::Shared(srq) => &srq.queue,
        }
    }
}

impl Qp {
    pub fn new(pd: &Pd, options: QpOptions<'_>) -> Result<Arc<Self>> {
        let (context, device) = (&pd.context, &pd.context.device);
        let profile = device.profile();
        require!(
            profile.features.xrc || options.qp_type != QpType::XrcSend,
            "XRC"
        )?;
        let receive_cq = match options.qp_type {
            QpType::XrcSend => None,
            _ => Some(options.receive_cq.ok_or(Error::Null("recv_cq"))?),
        };
        let srq = options.srq.filter(|_| receive_cq.is_some());
        let mut wanted = options.capacities;
        if receive_cq.is_none() || srq.is_some() {
            (wanted.receives, wanted.receive_sges) = (0, 0);
        }
        let capacities = profile.grant(options.qp_type, options.widest, wanted)?;
        let mut claims = vec![pd.life.claim()?];
        let entry = profile.wqe.for_operations(options.widest);
        let bytes = entry.queue_bytes(options.qp_type, &capacities);
        claims.extend(device.adapter.lock_memory(0, bytes)?);
        for cq in receive_cq.into_iter().chain([options.send_cq]) {
            context.check_same(&cq.context)?;
            claims.push(cq.life.claim()?);
        }
        let queue = match srq {
            Some(srq) if srq.number().is_some() => {
                return Err(Error::Invalid("an XRC SRQ cannot be given to a QP"));
            }
            Some(srq) => {
                context.check_same(&srq.context)?;
                claims.push(srq.life.claim()?);
                Queue::Shared(Arc::clone(srq))
            }
            None => Queue::Own(ReceiveQueue::new(
                device,
                pd.number,
                capacities.receives,
                capacities.receive_sges,
            )?),
        };

        let sends_retired = ArenaArc::zeroed(&device.heap)?;
        if options.qp_type == QpType::Ud {
            device.open_wire();
        }
        device
            .qps
            .insert(&device.heap, &device.host().header().qps, |index, slot| {
                let qpn = device.block().qpn(index);
                let qp = Arc::new_cyclic(|this: &Weak<Self>| {
                    let member = |retired: &ArenaArc<Retired>, is_shared| {
                        Member::new(Some((qpn, this.clone())), retired, is_shared)
                    };
                    Self {
                        context: Arc::clone(context),
                        source: Arc::default(),
                        qpn,
                        qp_type: options.qp_type,
                        capacities,
                        signals_all: options.signals_all,
                        blocks_own_multicast: options.blocks_own_multicast,
                        device: Arc::clone(device),
                        this: this.clone(),
                        pd: pd.number,
                        moved_before: slot.get::<QpContext>().bytes_moved(),
                        slot,
                        sends: BiasedMutex::new(SendQueue::new(
                            device.shaker(ShakenQueue::Qp(index)),
                        )),
                        send_cq: options.send_cq.join(member(&sends_retired, false)),
                        receiving: receive_cq.map(|cq| Receiving {
                            cq: cq.join(member(&queue.get().retired, srq.is_some())),
                            queue,
                        }),
                        sends_retired,
                        control: Mutex::default(),
                        life: Life::new("QP", claims),
                    }
                });
                qp.publish_creation();
                qp.slot().occupy(qpn, qp.qp_type, qp.resources());
                Ok(qp)
            })
            .inspect(|qp| device.adapter.note_qp(Subject::of(qp.qpn)))
    }

    fn resources(&self) -> Resources {
        let none = Resources {
            pd: self.pd,
            ..Resources::default()
        };
        self.receiving
            .as_ref()
            .map_or(none, |Receiving { cq, queue }| Resources {
                receive_pd: queue.get().pd,
                receives: queue.get().line(),
                cq: cq.line(),
                member: cq.member,
                ..none
            })
    }

    #[inline]
    fn slot(&self) -> &QpContext {
        self.slot.get()
    }

    fn context_id(&self) -> ContextId {
        ContextId::of_qp(self.qpn)
    }

    #[inline]
    fn scope(&self) -> Scope {
        Scope {
            pd: self.pd,
            qpn: self.qpn,
        }
    }

    /// As [`Profile::admit`](softverbs_model::Profile::admit).
    #[inline(always)]
    pub fn admit(&self, operation: &Operation, sges: usize) -> Result<()> {
        self.device.profile().check_operation(operation, sges)
    }

    fn raise(&self, kind: EventKind) {
        self.context.events.raise(kind, &self.source);
    }

    /// Runs `post` on the QP's own receive queue.
    #[inline]
    pub fn post_receives(
        &self,
        post: impl FnOnce(&mut ReceivePoster<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some(Receiving {
            queue: Queue::Own(queue),
            ..
        }) = &self.receiving
        else {
            return Err(Error::Invalid("the QP has no receive queue of its own"));
        };
        let mut poster = queue.poster();
        // The flush takes the poster after the state is ERR. So it finds these, or we see that state.
        let state = self.slot().state();
        if state == QpState::Reset {
            return Err(Error::WrongState {
                work: "receives",
                state,
                needs: QpState::Init,
            });
        }
        let posted = post(&mut poster);
        drop(poster);
        if state == QpState::Error {
            self.run();
        }
        posted
    }

    /// Completes the receives of a QP in ERR: all of its own, or the one that it took from an SRQ.
    fn flush_receives(&self) -> Result<(), DeliveryError> {
        let Some(Receiving { cq, queue }) = &self.receiving else {
            return Ok(());
        };
        let guard = QpGuard::enter(self.device.host(), self.context_id(), Purpose::Teardown)?;
        drop(queue.get().poster());
        let next = || {
            if let Queue::Own(_) = queue {
                guard.hold()
            } else {
                Ok(guard.held())
            }
        };
        while let Some(wqe) = next()? {
            let (id, qpn) = (wqe.id(), self.qpn);
            cq.complete(
                Completion {
                    id,
                    qpn,
                    status: Status::Flushed,
                    opcode: CompletionOpcode::Receive,
                    ..Completion::default()
                },
                1,
            );
            guard.consume();
        }
        Ok(())
    }

    /// Whether a peer may have left it something to do.
    pub(crate) fn needs_attention(&self) -> bool {
        self.slot().has_news() || self.slot().state() == QpState::Error
    }

    /// Fails it for a cause that lies in no request, such as a CQ that has overrun.
    pub fn fail_fatally(&self, cause: &str) {
        let mut sends = self.sends.lock();
        if !sends.is_destroyed && self.slot().fail() {
            self.facts().error.set(cause);
            self.raise(EventKind::QpFatal);
            self.advance(&mut sends);
        }
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        if self.qp_type != QpType::Ud {
            return Err(Error::Invalid(
                "only a UD QP can be attached to a multicast group",
            ));
        }
        if !group.is_multicast() {
            return Err(Error::BadAddress("the GID is not a multicast address"));
        }
        let mut groups = lock(&self.control);
        if groups.iter().all(|(other, _)| *other != group) {
            let claim = self.life.claim()?;
            self.device.attach(group, self.qpn)?;
            groups.push((group, claim));
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        let mut groups = lock(&self.control);
        let at = groups.iter().position(|(other, _)| *other == group);
        groups.swap_remove(at.ok_or(Error::Invalid("the QP is not attached to this group"))?);
        self.device.detach(group, self.qpn);
        Ok(())
    }

    pub fn detach_all(&self) {
        lock(&self.control)
            .drain(..)
            .for_each(|(group, _)| self.device.detach(group, self.qpn));
    }

    fn log_traffic(&self) {
        let moved = self.slot().bytes_moved();
        let [requested, served] = [0, 1].map(|at| moved[at].wrapping_sub(self.moved_before[at]));
        self.device.log().debug(format_args!(
            "QP {}: destroyed; {} moved {requested} bytes as requester and {served} as responder",
            self.qpn, self.qp_type
        ));
    }

    /// When this returns, no peer touches memory through this QP again.
    pub fn destroy(&self) -> Result<()> {
        let control = lock(&self.control);
        let _claims = self.life.end()?;
        let mut sends = self.sends.lock();
        self.drain_staged(&mut sends);
        self.stop_lagging(&mut sends);
        sends.is_destroyed = true;
        drop(sends);
        self.reset(|guard| {
            guard.set_receive(0);
            guard.slot.vacate();
        });
        let queues = (self.receiving.iter()).flat_map(|it| {
            it.queue
                .get()
                .memory()
                .into_iter()
                .chain([&it.cq.cq.memory])
        });
        self.device
            .leave_context(self.context_id(), &Vec::from_iter(queues));
        self.log_traffic();
        self.send_cq.leave();
        self.receiving
            .as_ref()
            .inspect(|receiving| receiving.cq.leave());
        self.device.qps.remove(self.qpn.index());
        drop(control);
        self.context.retire(&self.source, "QP");
        Ok(())
    }
}

/// Does whatever is due: after a timer, the doorbell, or a peer's hello.
impl Task for Qp {
    fn run(&self) {
        let mut sends = self.sends.lock();
        if !sends.is_destroyed {
            sends.alarm.rang();
            self.advance(&mut sends);
        }
    }
}
