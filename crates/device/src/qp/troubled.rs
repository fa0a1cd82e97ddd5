//! A send queue under injected faults.
//!
//! A request gets its fate when it joins the queue, and meets it when all before it have ended.

use std::time::Instant;

use softverbs_model::injection::{RequestKind, remote_error};
use softverbs_model::{CompletionError, Destination, DropReason, Operation, QpState, SendRequest};
use softverbs_os::span::Span;

use super::Qp;
use super::send_queue::SendQueue;
use super::unconnected::Routes;
use super::work::{Payload, Stored, Work};
use crate::fault::{Fate, Subject};

impl Qp {
    /// Counts a request as an occasion for faults.
    pub(super) fn fate_of(&self, work: &Work<'_>) -> Fate {
        let adapter = &self.device.adapter;
        let will_run = matches!(self.slot().state(), QpState::Rts | QpState::Sqd);
        if !adapter.troubles_requests() || !will_run {
            return Fate::default();
        }
        let (subject, is_shared) = match &work.request.destination {
            Destination::Datagram(to) => (
                Subject::toward(self.qpn, &to.address, to.qpn),
                !self.takes_wire(&Routes::default(), to),
            ),
            _ => (Subject::of(self.qpn), true),
        };
        let kind = RequestKind::of(work.request.operation.opcode());
        let len = is_shared.then(|| self.measure(work).unwrap_or(0).into());
        adapter.judge_request(&subject, self.qp_type, kind, len)
    }

    /// Takes the place of an attempt at the oldest request, if a fault stands in its way. Says
    /// whether the request has ended.
    pub(super) fn meet_fate(&self, sends: &mut SendQueue, head: &Stored) -> Option<bool> {
        let arrival = head.fate.arrival.filter(|time| Instant::now() < *time);
        if let Some(time) = arrival {
            self.wake_at(sends, time);
            return Some(false);
        }
        let is_local = RequestKind::of(head.request.operation.opcode()).is_local();
        let refusal = match (head.own_failure(), head.fate.failure) {
            (Some(fault), _) => return Some(head.with(|work| self.fail(sends, work, fault))),
            _ if self.device.adapter.is_cut_off() && !is_local => DropReason::PortDown.into(),
            (None, None) => return None,
            (None, Some(status)) => head
                .with_sent(|work| self.attempt_transfer(sends, work, 1))
                .err()
                .unwrap_or(CompletionError::Injected(status).into()),
        };
        Some(head.with(|work| {
            let len = self.measure(work).unwrap_or(0);
            self.refused(sends, work, len, refusal)
        }))
    }

    /// Fails it with its adapter. The engine flushes its queues.
    pub(crate) fn fail_with_device(&self) {
        if self.slot().fail() {
            self.facts().error.set("its device has failed");
            self.device.engine.soon(self.this.clone());
        }
    }
}

impl Stored {
    /// The injected failure that it meets without leaving the requester.
    pub fn own_failure(&self) -> Option<CompletionError> {
        let fault = self.fate.failure.map(CompletionError::Injected);
        fault.filter(|fault| !fault.is_remote())
    }

    /// As [`Stored::with`], for what the peer gets. To be refused by the peer, a request goes as a
    /// write that the peer must refuse.
    pub fn with_sent<T>(&self, use_work: impl FnOnce(&Work<'_>) -> T) -> T {
        let Some(status) = self.fate.failure else {
            return self.with(use_work);
        };
        let request = SendRequest {
            operation: Operation::Write {
                to: remote_error::address_for(status),
                immediate: None,
            },
            ..self.request
        };
        let byte = Span::from(&[0][..]);
        use_work(&Work {
            request: &request,
            payload: Payload::Inline(byte.bytes()),
            outstanding: 0,
        })
    }
}
