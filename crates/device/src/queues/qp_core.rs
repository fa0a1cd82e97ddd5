//! The part of a QP that does not change after its creation, and needs no lock to be read.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};

use softverbs_model::{
    Capacities, Completion, CompletionOpcode, DeliveryError, EventKind, Operation, QpType, Qpn,
    Result, SendFlags, SendRequest, Status,
};
use softverbs_os::heap::{ArenaArc, HeapBlock};

use super::callbacks::QpCallbacks;
use super::cq::{Membership, Retired};
use super::receive_queue::ReceiveQueue;
use super::srq::Srq;
use crate::arena::diagnostics::{QpDiagnostics, Way};
use crate::arena::qp_context::{ContextId, QpContext, Resources};
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::memory::Memory;
use crate::memory::access::KeyScope;
use crate::process::Device;
use crate::process::context::Context;
use crate::runtime::events::EventSource;

#[derive(Debug)]
pub struct QpCore {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub qpn: Qpn,
    pub qp_type: QpType,
    pub capacities: Capacities,
    pub signals_all: bool,
    pub(crate) blocks_own_multicast: bool,
    pub(crate) device: Arc<Device>,
    pub(crate) memory: Arc<Memory>,
    /// The whole QP, for timers and CQs to call.
    pub(crate) this: Weak<dyn QpCallbacks>,
    pub(crate) pd: u32,
    /// The block of the arena that holds the QP context.
    pub(crate) context_block: Arc<HeapBlock>,
    pub(crate) send_cq: Membership,
    pub(crate) sends_retired: ArenaArc<Retired>,
    /// An XRC send QP has no receive side.
    pub(crate) receive_side: Option<ReceiveSide>,
}

#[derive(Debug)]
pub(crate) struct ReceiveSide {
    pub cq: Membership,
    pub source: ReceiveSource,
}

/// Where a QP takes its receive WQEs from.
#[derive(Debug)]
pub(crate) enum ReceiveSource {
    Own(ReceiveQueue),
    Srq(Arc<Srq>),
}

impl ReceiveSource {
    pub fn queue(&self) -> &ReceiveQueue {
        match self {
            Self::Own(queue) => queue,
            Self::Srq(srq) => &srq.queue,
        }
    }
}

impl QpCore {
    /// Refuses an operation, with a list of `sges` entries, that the device's profile lacks.
    #[inline(always)]
    pub fn admit(&self, operation: &Operation, sges: usize) -> Result<()> {
        self.device.profile().check_operation(operation, sges)
    }

    /// The state that responders use, in the arena.
    #[inline]
    pub(crate) fn qp_context(&self) -> &QpContext {
        self.context_block.get()
    }

    pub(crate) fn context_id(&self) -> ContextId {
        ContextId::of_qp(self.qpn)
    }

    /// The PD and the QP number that the keys of a request are checked against.
    #[inline]
    pub(crate) fn scope(&self) -> KeyScope {
        KeyScope {
            pd: self.pd,
            qpn: self.qpn,
        }
    }

    pub(crate) fn raise(&self, kind: EventKind) {
        self.context.events.raise(kind, &self.source);
    }

    #[inline(always)]
    pub(crate) fn is_signaled(&self, request: &SendRequest) -> bool {
        self.signals_all || request.flags.contains(SendFlags::SIGNALED)
    }

    /// How many send WQEs have been posted and not yet freed by the polling of a CQE.
    #[inline(always)]
    pub(crate) fn sends_outstanding(&self) -> u32 {
        let posted = self.qp_context().sent.posted.get();
        posted.wrapping_sub(self.sends_retired.load(Acquire))
    }

    /// Counts a request as ended. Returns its CQE, if it gets one, and how many WQEs polling that frees.
    #[inline(always)]
    pub(crate) fn end_request(
        &self,
        request: &SendRequest,
        status: Status,
        len: u32,
    ) -> Option<(Completion, u32)> {
        let sent = &self.qp_context().sent;
        sent.ended.increment();
        if status == Status::Success && !self.is_signaled(request) {
            return None;
        }
        let completion = Completion {
            id: request.id,
            status,
            opcode: request.operation.opcode(),
            len,
            qpn: self.qpn,
            ..Completion::default()
        };
        Some((completion, sent.report()))
    }

    /// Flushes the receives of a QP in ERR: all of its own, or the one that it has taken from its SRQ.
    pub(crate) fn flush_receives(&self) -> Result<(), DeliveryError> {
        let Some(ReceiveSide { cq, source }) = &self.receive_side else {
            return Ok(());
        };
        let guard = QpGuard::enter(self.device.view(), self.context_id(), Purpose::Teardown)?;
        // A post that has not seen the ERR state finishes first, so that its receives are flushed too.
        drop(source.queue().poster());
        let next = || match source {
            ReceiveSource::Own(_) => guard.take_receive(),
            ReceiveSource::Srq(_) => Ok(guard.current_receive()),
        };
        while let Some(wqe) = next()? {
            let completion = Completion {
                id: wqe.id(),
                qpn: self.qpn,
                status: Status::Flushed,
                opcode: CompletionOpcode::Receive,
                ..Completion::default()
            };
            cq.complete(completion, 1);
            guard.consume();
        }
        Ok(())
    }

    /// What `softverbs ps` shows of the QP. A request that goes through at once does not write there.
    #[inline]
    pub(crate) fn diagnostics(&self) -> &QpDiagnostics {
        &self.qp_context().diagnostics
    }

    /// Fills the QP context, which an earlier QP may have used, and lets peers find it.
    pub(crate) fn occupy_context(&self) {
        let (context, diagnostics) = (self.qp_context(), self.diagnostics());
        diagnostics
            .send_capacity
            .store(self.capacities.sends, Relaxed);
        diagnostics.send_cq.store(self.send_cq.line(), Relaxed);
        diagnostics
            .retired
            .store(self.sends_retired.line(), Relaxed);
        for (before, now) in diagnostics.traffic_before.iter().zip(context.traffic()) {
            before.store(now, Relaxed);
        }
        diagnostics.retransmissions.store(0, Relaxed);
        diagnostics.error.text.clear();
        self.empty_send_queue();

        let mut resources = Resources {
            pd: self.pd,
            ..Resources::default()
        };
        if let Some(ReceiveSide { cq, source }) = &self.receive_side {
            (resources.receive_pd, resources.receives) = (source.queue().pd, source.queue().line());
            (resources.cq, resources.member) = (cq.line(), cq.member);
        }
        context.occupy(self.qpn, self.qp_type, resources);
    }

    /// Marks every send WQE as free. The QP is new, or its CQEs have been discarded.
    pub(crate) fn empty_send_queue(&self) {
        let (sent, diagnostics) = (&self.qp_context().sent, self.diagnostics());
        for count in [&sent.posted, &sent.ended, &sent.reported] {
            count.set(self.sends_retired.load(Acquire));
        }
        diagnostics.wait.clear();
        diagnostics.way.store(Way::None as u8, Relaxed);
    }
}
