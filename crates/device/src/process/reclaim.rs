//! Keeping a destroyed QP's queues from being used again while a stopped peer may still store to them.

use std::sync::{Arc, Mutex};

use softverbs_os::heap::HeapBlock;
use softverbs_os::lock;

use super::Device;
use crate::arena::dma::Ticket;
use crate::arena::qp_context::ContextId;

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

/// The queues of destroyed QPs, each with a revoked thread that may try a store there when it continues.
/// Its compare-and-swap fails in the old queue, but in other data it might succeed.
#[derive(Debug, Default)]
pub struct RetiredQueues(Mutex<Vec<(Ticket, Arc<QueueMemory>)>>);

impl Device {
    /// Waits until no responder can touch the `queues` of a context that has been vacated, or else
    /// keeps them from being used again.
    pub(crate) fn leave_context(&self, id: ContextId, queues: &[&Arc<QueueMemory>]) {
        let view = self.view();
        for begun in view.dma_uses().filter(|begun| begun.context() == id) {
            self.wait_for("destroying a QP", || {
                begun.ends(&view).then_some(()).ok_or(Some(begun.holder))
            });
            if begun.is_revoked() {
                let kept = queues
                    .iter()
                    .map(|memory| (begun.ticket(), Arc::clone(memory)));
                lock(&self.retired_queues.0).extend(kept);
            }
        }
        self.free_retired_queues();
    }

    /// Frees the queues whose revoked threads have continued or died.
    pub(crate) fn free_retired_queues(&self) {
        let is_needed = |(ticket, _): &(Ticket, _)| {
            self.view()
                .dma_use(*ticket)
                .is_some_and(|it| it.is_revoked())
        };
        lock(&self.retired_queues.0).retain(is_needed);
    }
}
