//! The rules, with a file for each group. This module passes each event to them in order.

pub mod buffers;
mod connection;
pub mod events;
mod failed_call;
mod failures;
mod forks;
pub mod injected;
mod keys;
pub mod lifetimes;
mod performance;
pub mod queues;
pub mod stale;
mod work_requests;

use std::collections::HashMap;

use self::failed_call::FailedCall;
use super::draft::Drafts;
use super::program::{Call, Connection, Program};
use softverbs_model::QpState;
use softverbs_model::trace::{CqStatus, Handle, TraceEvent};
use softverbs_os::stack::CallSite;

/// Looks up an object of an ancestor process, and returns its title and the call that created it.
pub type Inherited<'a> = &'a dyn Fn(Handle) -> Option<(String, CallSite)>;

/// Whether a finding may need the event's call stack, which is costly to capture.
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
    if !program.blocked_threads.is_empty() && !matches!(event, TraceEvent::CallTarget(_)) {
        program.blocked_threads.remove(&call.thread);
    }
    match *event {
        TraceEvent::Created {
            object,
            name,
            shape: kind,
            uses,
        } => program.create(object, name, kind, uses, call),
        TraceEvent::Destroying(object) => {
            lifetimes::destroying(program, out, call, object, inherited);
            events::destroying(program, call, object);
        }
        TraceEvent::Destroyed(object) => {
            buffers::deregistered(program, out, call, object);
            program.destroy(object, &call.site);
        }
        TraceEvent::CallTarget(object) => {
            // Entries of threads that have exited are never removed, so bound the map.
            if program.call_targets.len() > 1024 {
                program.call_targets.clear();
            }
            program.call_targets.insert(call.thread, object);
        }
        TraceEvent::CallFailed { error, .. } if program.faults.explain_failed_call(error) => {}
        TraceEvent::CallFailed { function, error } => {
            let target = program
                .call_targets
                .remove(&call.thread)
                .unwrap_or_default();
            let failed = FailedCall {
                function,
                error,
                target,
                site: &call.site,
            };
            lifetimes::call_failed(program, out, &failed, inherited);
            connection::call_failed(program, out, &failed);
            keys::call_failed(out, &failed);
            queues::call_failed(program, out, &failed);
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
        } => work_requests::posted(program, out, call, qpn, request, list, bytes),
        TraceEvent::ReceivePosted { queue, id, list } => {
            work_requests::receive_posted(program, out, call, queue, id, list)
        }
        TraceEvent::Polled { cq, completion } if completion.opcode.is_receive() => {
            work_requests::received(program, out, call, cq, &completion);
        }
        TraceEvent::Polled { completion, .. } => {
            work_requests::completed(program, out, call, &completion)
        }
        TraceEvent::Failed { request, error } => failures::failed(program, out, &request, error),
        TraceEvent::RnrRetry(request) => queues::rnr_retry(program, out, call, &request),
        TraceEvent::ResponderFailing { error, .. } if program.faults.explain(error) => {}
        TraceEvent::ResponderFailing { qpn, error } => {
            failures::responder_failing(program, out, qpn, error)
        }
        TraceEvent::StaleAccess {
            qpn,
            rkey,
            address,
            len,
            is_forked,
        } => stale::remote_access(program, out, call, qpn, (rkey, address, len), is_forked),
        TraceEvent::Overrun { cq, depth } => queues::overrun(program, out, cq, depth),
        TraceEvent::FaultArmed => program.faults.are_expected = true,
        TraceEvent::FaultFired(effect) => program.faults.fired(effect),
        TraceEvent::Sleeping(channel) => events::sleeping(program, call, channel),
        TraceEvent::Woken(None) => {}
        TraceEvent::Woken(Some(cq)) => {
            program.receive_times.record(call.now);
            buffers::possible_reply(program, out, call);
            events::event_taken(program, call, cq, false);
        }
        TraceEvent::AsyncEvent { object, kind } => {
            events::event_taken(program, call, object, true);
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

/// Runs the rules about conditions that are mistakes only if they persist.
pub fn tick(program: &mut Program, out: &mut Drafts, cq_statuses: &HashMap<Handle, CqStatus>) {
    events::tick(program, out, cq_statuses);
    queues::tick(program, out);
}
