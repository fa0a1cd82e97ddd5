//! Shared receive queues, plain and XRC.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use softverbs_model::profile::{WqeLayout, require};
use softverbs_model::{Error, EventKind, QpState, QpType, Qpn, Result};
use softverbs_os::heap::HeapBlock;

use super::Queues;
use super::cq::{Cq, Member, Membership};
use super::receive_queue::{ReceivePoster, ReceiveQueue};
use crate::arena::qp_context::{ContextId, QpContext, Resources};
use crate::memory::domain::Pd;
use crate::process::context::Context;
use crate::runtime::events::EventSource;
use crate::runtime::life::{Claim, Life};

#[derive(Clone, Copy, Debug)]
pub struct SrqSize {
    pub depth: u32,
    pub sges: u32,
}

#[derive(Debug)]
pub struct Srq {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub(crate) life: Life,
    pub(crate) queue: ReceiveQueue,
    queues: Arc<Queues>,
    index: u32,
    /// The SRQ limit, under a profile whose adapter accepts one and never raises its event.
    idle_limit: AtomicU32,
    xrc: OnceLock<Xrc>,
}

/// What lets an SRQ receive from the target QPs of its domain.
#[derive(Debug)]
struct Xrc {
    number: Qpn,
    domain: u64,
    context: Arc<HeapBlock>,
    cq: Membership,
}

impl Srq {
    pub(crate) fn new(queues: &Arc<Queues>, pd: &Pd, size: SrqSize) -> Result<Arc<Self>> {
        Self::with_claims(queues, pd, size, Vec::new())
    }

    fn with_claims(
        queues: &Arc<Queues>,
        pd: &Pd,
        size: SrqSize,
        mut claims: Vec<Claim>,
    ) -> Result<Arc<Self>> {
        let device = &pd.context.device;
        require!(device.limits().max_srq > 0, "an SRQ")?;
        Error::check_range("max_wr", size.depth, 1, device.limits().max_srq_wr)?;
        Error::check_range("max_sge", size.sges, 0, device.limits().max_srq_sge)?;
        let bytes = WqeLayout::receive_bytes(size.depth, size.sges);
        claims.extend(device.adapter.lock_memory(0, bytes)?);
        claims.push(pd.life.claim()?);
        let queue = ReceiveQueue::new_shared(device, pd.number, size.depth, size.sges.max(1))?;
        queues.srqs.insert(|index| {
            queue.shared().srq.store(index + 1, Relaxed);
            Ok(Arc::new(Self {
                context: Arc::clone(&pd.context),
                source: Arc::default(),
                life: Life::new("SRQ", claims),
                queue,
                queues: Arc::clone(queues),
                index,
                idle_limit: AtomicU32::new(0),
                xrc: OnceLock::new(),
            }))
        })
    }

    /// `domain` is the id of its XRC domain, which `claim` keeps open.
    pub(crate) fn new_xrc(
        queues: &Arc<Queues>,
        pd: &Pd,
        size: SrqSize,
        (domain, claim): (u64, Claim),
        cq: &Arc<Cq>,
    ) -> Result<Arc<Self>> {
        pd.context.check_same(&cq.context)?;
        let device = &pd.context.device;
        let srq = Self::with_claims(queues, pd, size, vec![claim, cq.life.claim()?])?;
        let entered = queues.xrc_srqs.insert(
            &device.heap,
            &device.view().header().srqs,
            |index, context| {
                let cq = cq.join(Member::new(None, &srq.queue.retired, true));
                let number = device.block().qpn(index);
                let resources = Resources {
                    pd: pd.number,
                    receive_pd: pd.number,
                    receives: srq.queue.line(),
                    cq: cq.line(),
                    member: cq.member,
                    domain,
                };
                context
                    .get::<QpContext>()
                    .occupy(number, QpType::XrcReceive, resources);
                context.get::<QpContext>().set_state(QpState::Rts);
                srq.xrc.get_or_init(|| Xrc {
                    number,
                    domain,
                    context,
                    cq,
                });
                Ok(Arc::clone(&srq))
            },
        );
        entered.inspect_err(|_| drop(srq.destroy()))
    }

    /// The number that XRC senders give.
    pub fn number(&self) -> Option<Qpn> {
        self.xrc.get().map(|xrc| xrc.number)
    }

    /// The id of an XRC SRQ's domain.
    pub(crate) fn domain(&self) -> Option<u64> {
        self.xrc.get().map(|xrc| xrc.domain)
    }

    /// The CQ of an XRC SRQ.
    pub fn cq(&self) -> Option<&Cq> {
        self.xrc.get().map(|xrc| &*xrc.cq.cq)
    }

    pub fn size(&self) -> SrqSize {
        let (depth, sges) = self.queue.size();
        SrqSize { depth, sges }
    }

    /// The armed limit, or 0.
    pub fn limit(&self) -> u32 {
        self.queue
            .srq_state()
            .limit()
            .max(self.idle_limit.load(Relaxed))
    }

    #[inline]
    pub fn poster(&self) -> ReceivePoster<'_> {
        self.queue.poster()
    }

    /// Changes the depth, the limit or both, or on an error neither.
    pub fn modify(&self, depth: Option<u32>, limit: Option<u32>) -> Result<()> {
        let device = &self.context.device;
        let (features, quirks) = (device.profile().features, device.profile().quirks);
        require!(features.srq_resize || depth.is_none(), "resizing an SRQ")?;
        let new_depth = depth.unwrap_or(self.size().depth);
        Error::check_range("max_wr", new_depth, 1, device.limits().max_srq_wr)?;
        Error::check_range("srq_limit", limit.unwrap_or(self.limit()), 0, new_depth)?;
        if let Some(depth) = depth {
            self.queue.resize(depth)?;
        }
        match limit {
            Some(limit) if quirks.no_srq_limit_event => self.idle_limit.store(limit, Relaxed),
            Some(limit) => {
                self.queue.arm(limit);
                self.attend();
            }
            None => {}
        }
        Ok(())
    }

    pub(crate) fn attend(&self) {
        for _ in 0..self.queue.srq_state().take_fired() {
            self.context.events.raise(EventKind::SrqLimit, &self.source);
        }
    }

    pub fn destroy(&self) -> Result<()> {
        let _claims = self.life.end()?;
        let device = &self.context.device;
        if let Some(xrc) = self.xrc.get() {
            let context: &QpContext = xrc.context.get();
            context.set_state(QpState::Reset);
            let id = ContextId::of_xrc_srq(xrc.number);
            if let Some(guard) = device.lock_for_teardown(device.view(), id, xrc.number) {
                guard.set_receive(0);
                context.vacate();
            }
            device.leave_context(
                id,
                &Vec::from_iter(self.queue.memory().into_iter().chain([&xrc.cq.cq.memory])),
            );
            xrc.cq.discard();
            xrc.cq.leave();
            self.queues.xrc_srqs.remove(xrc.number.index());
        }
        self.queues.srqs.remove(self.index);
        self.context.retire(&self.source, "SRQ");
        Ok(())
    }
}
