//! The rules, a file for each family, and the order in which they see each event.

mod advice;
pub mod buffers;
mod connecting;
pub mod events;
mod failures;
mod forks;
pub mod injected;
mod keys;
pub mod lifetimes;
pub mod queues;
mod refusal;
pub mod stale;
mod work;

use std::collections::HashMap;

use self::refusal::Refusal;
use super::draft::Drafts;
use super::program::{Call, Connection, Program};
use softverbs_model::QpState;
use softverbs_model::trace::{CqStatus, Handle, TraceEvent};
use softverbs_os::stack::CallSite;

/// Finds an object of an ancestor process: its title, and where it was made.
pub type Inherited<'a> = &'a dyn Fn(Handle) -> Option<(String, CallSite)>;

/// Whether the event is a call that a finding may have to point at.
pub fn needs_site(event: &TraceEvent<'_>) -> bool {
    !matches!(
        event,
        TraceEvent::CallTarget(_)
            | TraceEvent::Polled { .. }
            | TraceEvent::Failed { .. }
            | TraceEvent::RnrRetry(_)
            | TraceEvent::ResponderFailing { .. }
            | TraceEvent::StaleAccess { .. }
            | TraceEvent::Overrun { .. }
            | TraceEvent::FaultArmed
            | TraceEvent::FaultFired(_)
            | TraceEvent::Woken(None)
    )
}

pub fn observe(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    event: &TraceEvent<'_>,
    inherited: Inherited<'_>,
) {
    if !program.sleepers.is_empty() && !matches!(event, TraceEvent::CallTarget(_)) {
        program.sleepers.remove(&call.thread);
    }
    match *event {
        TraceEvent::Created {
            object,
            name,
            shape,
            uses,
        } => program.create(object, name, shape, uses, call),
        TraceEvent::Destroying(object) => {
            lifetimes::destroying(program, out, call, object, inherited);
            events::destroying(program, call, object);
        }
        TraceEvent::Destroyed(object) => {
            buffers::deregistered(program, out, call, object);
            program.destroy(object, &call.site);
        }
        TraceEvent::CallTarget(object) => {
            // Threads come and go.
            if program.subjects.len() > 1024 {
                program.subjects.clear();
            }
            program.subjects.insert(call.thread, object);
        }
        TraceEvent::CallFailed { error, .. } if program.faults.explain_refusal(error) => {}
        TraceEvent::CallFailed { function, error } => {
            let subject = program.subjects.remove(&call.thread).unwrap_or_default();
            let refusal = Refusal {
                function,
                error,
                subject,
                site: &call.site,
            };
            lifetimes::refused(program, out, &refusal, inherited);
            connecting::refused(program, out, &refusal);
            keys::refused(out, &refusal);
            queues::refused(program, out, &refusal);
        }
        TraceEvent::Modified { qpn, change, to } => {
            match to {
                QpState::Reset => program.discard_work(qpn),
                QpState::Error => program.stop_work(qpn),
                _ => {}
            }
            if let Some(qp) = program.qps.get_mut(&qpn) {
                if to == QpState::Reset {
                    qp.connection = Connection::default();
                }
                qp.connection.change(change, to, &call.site);
            }
        }
        TraceEvent::SrqModified {
            srq,
            depth,
            limit,
            has_event,
        } => queues::srq_modified(program, out, call, srq, depth, limit, has_event),
        TraceEvent::Forked { regions } => forks::forked(program, call, regions),
        TraceEvent::PostedStale(queue) => forks::posted(program, out, call, queue),
        TraceEvent::Posted {
            qpn,
            request,
            list,
            bytes,
        } => work::posted(program, out, call, qpn, request, list, bytes),
        TraceEvent::ReceivePosted { queue, id, list } => {
            work::receive_posted(program, out, call, queue, id, list)
        }
        TraceEvent::Polled { cq, completion } if completion.opcode.is_receive() => {
            work::received(program, out, call, cq, &completion);
        }
        TraceEvent::Polled { completion, .. } => work::completed(program, out, call, &completion),
        TraceEvent::Failed {
            request,
            error: fault,
        } => failures::failed(program, out, &request, fault),
        TraceEvent::RnrRetry(request) => queues::starved(program, out, call, &request),
        TraceEvent::ResponderFailing { error: fault, .. } if program.faults.explain(fault) => {}
        TraceEvent::ResponderFailing { qpn, error: fault } => {
            failures::refusing(program, out, qpn, fault)
        }
        TraceEvent::StaleAccess {
            qpn,
            rkey,
            address,
            len,
            is_forked,
        } => stale::reached(program, out, call, qpn, (rkey, address, len), is_forked),
        TraceEvent::Overrun { cq, depth } => queues::overrun(program, out, cq, depth),
        TraceEvent::FaultArmed => program.faults.are_expected = true,
        TraceEvent::FaultFired(effect) => program.faults.fired(effect),
        TraceEvent::Sleeping(channel) => events::sleeping(program, call, channel),
        TraceEvent::Woken(None) => {}
        TraceEvent::Woken(Some(cq)) => {
            program.heard.note(call.now);
            buffers::replied(program, out, call);
            events::handed(program, call, cq, false);
        }
        TraceEvent::AsyncEvent { object, kind } => {
            events::handed(program, call, object, true);
            queues::async_event(program, call, object, kind);
        }
        TraceEvent::Acknowledged {
            object,
            events,
            are_async,
        } => {
            events::acknowledged(program, out, call, object, events, are_async);
        }
    }
}

/// Looks for what is wrong only if it lasts.
pub fn tick(program: &mut Program, out: &mut Drafts, backlogs: &HashMap<Handle, CqStatus>) {
    events::tick(program, out, backlogs);
    queues::tick(program, out);
}
