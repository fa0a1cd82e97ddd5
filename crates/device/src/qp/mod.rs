//! Queue pairs. A QP joins the [parts that never change](QpCore), a send queue, and that queue's link.
//!
//! This file creates and destroys QPs. [`post`] has the posting of work requests, [`modify`] the changes
//! of state, and [`progress`] what timers, CQs and peers ask of a QP.

mod modify;
mod post;
mod progress;

use std::sync::{Arc, Mutex, Weak};

use softverbs_model::profile::{WidestOperation, require};
use softverbs_model::shake::ShakenQueue;
use softverbs_model::{Capacities, Error, Gid, QpType, Result};
use softverbs_os::biased_mutex::BiasedMutex;
use softverbs_os::heap::ArenaArc;
use softverbs_os::lock;

use crate::arena::qp_context::QpContext;
use crate::fault::Subject;
use crate::link::Links;
use crate::link::send::Link;
use crate::memory::domain::Pd;
use crate::queues::callbacks::QpCallbacks;
use crate::queues::cq::{Cq, Member, Retired};
use crate::queues::qp_core::{QpCore, ReceiveSide, ReceiveSource};
use crate::queues::receive_queue::ReceiveQueue;
use crate::queues::send::SendQueue;
use crate::queues::send::intake::Intake;
use crate::queues::srq::Srq;
use crate::runtime::life::{Claim, Life};
use crate::runtime::table::ContextTable;

pub use self::modify::QpStatus;
pub use self::post::Poster;

/// What a QP is created with. An XRC send QP has no receive side.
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
    core: QpCore,
    send_side: BiasedMutex<SendSide>,
    links: Arc<Links>,
    table: Arc<ContextTable<Self>>,
    /// The bytes that earlier QPs had sent and received through the QP context.
    moved_before: [u64; 2],
    /// The multicast groups that the QP is attached to, each of which keeps it from being destroyed. Calls
    /// that change the QP hold this lock, and may wait for a peer meanwhile. The engine never takes it.
    control: Mutex<Vec<(Gid, Claim)>>,
    life: Life,
}

#[derive(Debug)]
struct SendSide {
    queue: SendQueue,
    link: Link,
}

impl SendSide {
    fn advance(&mut self, qp: &QpCore) {
        self.link.advance(qp, &mut self.queue);
    }
}

impl std::ops::Deref for Qp {
    type Target = QpCore;

    #[inline(always)]
    fn deref(&self) -> &QpCore {
        &self.core
    }
}

impl Qp {
    pub(crate) fn new(
        links: &Arc<Links>,
        table: &Arc<ContextTable<Self>>,
        pd: &Pd,
        options: QpOptions<'_>,
    ) -> Result<Arc<Self>> {
        let (context, device, qp_type) = (&pd.context, &pd.context.device, options.qp_type);
        let profile = device.profile();
        require!(profile.features.xrc || qp_type != QpType::XrcSend, "XRC")?;
        let receive_cq = match qp_type {
            QpType::XrcSend => None,
            _ => Some(options.receive_cq.ok_or(Error::Null("recv_cq"))?),
        };
        let srq = options.srq.filter(|_| receive_cq.is_some());
        let mut wanted = options.capacities;
        if receive_cq.is_none() || srq.is_some() {
            (wanted.receives, wanted.receive_sges) = (0, 0);
        }
        let capacities = profile.grant(qp_type, options.widest, wanted)?;

        let mut claims = vec![pd.life.claim()?];
        let bytes = (profile.wqe.for_operations(options.widest)).queue_bytes(qp_type, &capacities);
        claims.extend(device.adapter.lock_memory(0, bytes)?);
        for cq in receive_cq.into_iter().chain([options.send_cq]) {
            context.check_same(&cq.context)?;
            claims.push(cq.life.claim()?);
        }
        let source = match srq {
            Some(srq) if srq.number().is_some() => {
                return Err(Error::Invalid("an XRC SRQ cannot be given to a QP"));
            }
            Some(srq) => {
                context.check_same(&srq.context)?;
                claims.push(srq.life.claim()?);
                ReceiveSource::Srq(Arc::clone(srq))
            }
            None => ReceiveSource::Own(ReceiveQueue::new(
                device,
                pd.number,
                capacities.receives,
                capacities.receive_sges,
            )?),
        };
        let sends_retired = ArenaArc::zeroed(&device.heap)?;
        if qp_type == QpType::Ud {
            links.open_wire();
        }

        let qp = table.insert(
            &device.heap,
            &device.view().header().qps,
            |index, context_block| {
                let qpn = device.block().qpn(index);
                let qp = Arc::new_cyclic(|this: &Weak<Self>| {
                    let this: Weak<dyn QpCallbacks> = this.clone();
                    let member = |retired: &ArenaArc<Retired>, is_shared| {
                        Member::new(Some((qpn, this.clone())), retired, is_shared)
                    };
                    Self {
                        moved_before: context_block.get::<QpContext>().bytes_moved(),
                        core: QpCore {
                            context: Arc::clone(context),
                            source: Arc::default(),
                            qpn,
                            qp_type,
                            capacities,
                            signals_all: options.signals_all,
                            blocks_own_multicast: options.blocks_own_multicast,
                            device: Arc::clone(device),
                            memory: Arc::clone(&pd.memory),
                            pd: pd.number,
                            context_block,
                            send_cq: options.send_cq.join(member(&sends_retired, false)),
                            receive_side: receive_cq.map(|cq| ReceiveSide {
                                cq: cq.join(member(&source.queue().retired, srq.is_some())),
                                source,
                            }),
                            sends_retired,
                            this,
                        },
                        send_side: BiasedMutex::new(SendSide {
                            queue: SendQueue::new(Intake::new(
                                device.adapter.shaker(ShakenQueue::Qp(index)),
                            )),
                            link: Link::new(links, qp_type),
                        }),
                        links: Arc::clone(links),
                        table: Arc::clone(table),
                        control: Mutex::default(),
                        life: Life::new("QP", claims),
                    }
                });
                qp.occupy_context();
                Ok(qp)
            },
        )?;
        device.faults.note_qp(Subject::of(qp.qpn));
        Ok(qp)
    }

    /// Attaches the QP to a multicast group.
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
            self.links.attach(group, self.qpn)?;
            groups.push((group, claim));
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        let mut groups = lock(&self.control);
        let at = groups.iter().position(|(other, _)| *other == group);
        groups.swap_remove(at.ok_or(Error::Invalid("the QP is not attached to this group"))?);
        self.links.detach(group, self.qpn);
        Ok(())
    }

    pub fn detach_all(&self) {
        for (group, _) in lock(&self.control).drain(..) {
            self.links.detach(group, self.qpn);
        }
    }

    /// When this returns, no peer touches memory through this QP again.
    pub fn destroy(&self) -> Result<()> {
        let control = lock(&self.control);
        let _claims = self.life.end()?;
        let mut side = self.send_side.lock();
        self.start_posted_requests(&mut side);
        side.queue.is_destroyed = true;
        drop(side);
        self.reset(|guard| {
            guard.set_receive(0);
            guard.context.vacate();
        });
        let queues = (self.receive_side.iter()).flat_map(|side| {
            side.source
                .queue()
                .memory()
                .into_iter()
                .chain([&side.cq.cq.memory])
        });
        self.device
            .leave_context(self.context_id(), &Vec::from_iter(queues));
        self.log_traffic();
        self.send_cq.leave();
        self.receive_side.as_ref().inspect(|side| side.cq.leave());
        self.table.remove(self.qpn.index());
        drop(control);
        self.context.retire(&self.source, "QP");
        Ok(())
    }

    fn log_traffic(&self) {
        let moved = self.qp_context().bytes_moved();
        let [requested, served] = [0, 1].map(|at| moved[at].wrapping_sub(self.moved_before[at]));
        self.device.log().debug(format_args!(
            "QP {}: destroyed; {} moved {requested} bytes as requester and {served} as responder",
            self.qpn, self.qp_type
        ));
    }
}
