//! What the owner of an arena does about peers that have died, or were stopped, in the middle of a
//! request.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use softverbs_os::heap::HeapBlock;
use softverbs_os::identity::ProcessTag;
use softverbs_os::lock;
use softverbs_os::wait::Backoff;

use crate::arena::dma::Ticket;
use crate::arena::qp_context::ContextId;
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::process::Device;
use crate::queues::channel;
use crate::runtime::engine::Task;

/// All the parts of the arena that a CQ or an SRQ has ever had.
#[derive(Debug)]
pub(crate) struct QueueMemory(Mutex<Vec<Arc<HeapBlock>>>);

impl QueueMemory {
    pub fn of<'a>(extents: impl IntoIterator<Item = &'a Arc<HeapBlock>>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(extents.into_iter().cloned().collect())))
    }

    pub fn add(&self, extent: &Arc<HeapBlock>) {
        lock(&self.0).push(Arc::clone(extent));
    }
}

#[derive(Debug, Default)]
pub(crate) struct Repairs {
    /// Peers that have hung up, and may have left a lock or a doorbell behind.
    departed: Vec<ProcessTag>,
    /// Whether a completion event waits for a peer.
    is_stalled: bool,
    backoff: Backoff,
    /// The queues of destroyed QPs, in which a revoked thread may try a store when it goes on. Its
    /// stores fail there, but in other data they might not.
    set_aside: Vec<(Ticket, Arc<QueueMemory>)>,
}

impl Device {
    pub(crate) fn note_departure(&self, holder: Option<ProcessTag>) {
        self.schedule_repair(|repairs| repairs.departed.extend(holder));
    }

    pub(crate) fn note_stall(&self) {
        self.schedule_repair(|repairs| repairs.is_stalled = true);
    }

    fn schedule_repair(&self, note: impl FnOnce(&mut Repairs)) {
        let repairs = &mut *lock(&self.repairs);
        note(repairs);
        repairs.backoff = Backoff::default();
        self.engine.soon(self.this.clone());
    }

    /// Waits until no responder can touch the `queues` of a context that has been vacated, or else
    /// keeps them from being used again.
    pub(crate) fn leave_context(&self, id: ContextId, queues: &[&Arc<QueueMemory>]) {
        let host = self.host();
        for begun in host.dma_uses().filter(|begun| begun.context() == id) {
            self.wait_for("destroying a QP", || {
                begun.ends(&host).then_some(()).ok_or(Some(begun.holder))
            });
            if begun.is_revoked() {
                let kept = queues
                    .iter()
                    .map(|memory| (begun.ticket(), Arc::clone(memory)));
                lock(&self.repairs).set_aside.extend(kept);
            }
        }
        self.release_set_aside();
    }

    fn release_set_aside(&self) {
        let is_needed = |(ticket, _): &(Ticket, _)| {
            self.host()
                .dma_use(*ticket)
                .is_some_and(|it| it.is_revoked())
        };
        lock(&self.repairs).set_aside.retain(is_needed);
    }

    /// Frees the locks and the DMA slots of `departed`. Gives those that still have some: a hang-up can
    /// come a moment before the death is certain.
    fn recover_from(&self, departed: &[ProcessTag]) -> Vec<ProcessTag> {
        let host = self.host();
        let mut left = Vec::new();
        for begun in host
            .dma_uses()
            .filter(|begun| departed.contains(&begun.holder))
        {
            if !begun.reap(&host) {
                drop(QpGuard::enter(host, begun.context(), Purpose::Request));
                left.push(begun.holder);
            }
        }
        (self.qps.all().iter().filter(|qp| qp.needs_attention())).for_each(|qp| qp.run());
        self.srqs.all().iter().for_each(|srq| srq.attend());
        let cqs = self.cqs.all();
        cqs.iter().for_each(|cq| cq.attend());
        channel::recount(&cqs);
        left
    }

    /// Sends the tokens that stopped peers have not. Says whether one that runs has yet to send its own.
    fn send_stalled_tokens(&self) -> bool {
        let (host, mut is_stalled) = (self.host(), false);
        for ringing in host.dma_uses().filter(|it| it.is_ringing()) {
            if !ringing.ends(&host) {
                is_stalled = true;
            } else if ringing.is_revoked() && ringing.take_unsent_token() {
                channel::recount(&self.cqs.all());
            }
        }
        is_stalled
    }
}

impl Task for Device {
    fn run(&self) {
        let (departed, is_stalled) = {
            let repairs = &mut *lock(&self.repairs);
            (
                std::mem::take(&mut repairs.departed),
                std::mem::take(&mut repairs.is_stalled),
            )
        };
        let left = if departed.is_empty() {
            departed
        } else {
            self.recover_from(&departed)
        };
        let is_stalled = is_stalled && self.send_stalled_tokens();
        self.release_set_aside();
        if is_stalled || !left.is_empty() {
            let repairs = &mut *lock(&self.repairs);
            repairs.departed.extend(left);
            repairs.is_stalled |= is_stalled;
            self.engine.at(
                Instant::now() + repairs.backoff.next_pause(),
                self.this.clone(),
            );
        }
    }
}
