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
use softverbs_model::trace::{Backlog, Event, Handle};
use softverbs_os::stack::CallSite;

/// Finds an object of an ancestor process: its title, and where it was made.
pub type Inherited<'a> = &'a dyn Fn(Handle) -> Option<(String, CallSite)>;

/// Whether the event is a call that a finding may have to point at.
pub fn needs_site(event: &Event<'_>) -> bool {
    !matches!(
        event,
        Event::Named(_)
            | Event::Polled { .. }
            | Event::Failed { .. }
            | Event::Starved(_)
            | Event::Refusing { .. }
            | Event::Stale { .. }
            | Event::Overrun { .. }
            | Event::FaultArmed
            | Event::FaultFired(_)
            | Event::Woken(None)
    )
}

pub fn observe(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    event: &Event<'_>,
    inherited: Inherited<'_>,
) {
    if !program.sleepers.is_empty() && !matches!(event, Event::Named(_)) {
        program.sleepers.remove(&call.thread);
    }
    match *event {
        Event::Created {
            object,
            name,
            shape,
            uses,
        } => program.create(object, name, shape, uses, call),
        Event::Destroying(object) => {
            lifetimes::destroying(program, out, call, object, inherited);
            events::destroying(program, call, object);
        }
        Event::Destroyed(object) => {
            buffers::deregistered(program, out, call, object);
            program.destroy(object, &call.site);
        }
        Event::Named(object) => {
            // Threads come and go.
            if program.subjects.len() > 1024 {
                program.subjects.clear();
            }
            program.subjects.insert(call.thread, object);
        }
        Event::Refused { error, .. } if program.faults.explain_refusal(error) => {}
        Event::Refused { function, error } => {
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
        Event::Modified { qpn, change, to } => {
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
        Event::SrqModified {
            srq,
            depth,
            limit,
            has_event,
        } => queues::srq_modified(program, out, call, srq, depth, limit, has_event),
        Event::Forked { regions } => forks::forked(program, call, regions),
        Event::PostedStale(queue) => forks::posted(program, out, call, queue),
        Event::Posted {
            qpn,
            request,
            list,
            bytes,
        } => work::posted(program, out, call, qpn, request, list, bytes),
        Event::ReceivePosted { queue, id, list } => {
            work::receive_posted(program, out, call, queue, id, list)
        }
        Event::Polled { cq, completion } if completion.opcode.is_receive() => {
            work::received(program, out, call, cq, &completion);
        }
        Event::Polled { completion, .. } => work::completed(program, out, call, &completion),
        Event::Failed { request, fault } => failures::failed(program, out, &request, fault),
        Event::Starved(request) => queues::starved(program, out, call, &request),
        Event::Refusing { fault, .. } if program.faults.explain(fault) => {}
        Event::Refusing { qpn, fault } => failures::refusing(program, out, qpn, fault),
        Event::Stale {
            qpn,
            rkey,
            address,
            len,
            is_forked,
        } => stale::reached(program, out, call, qpn, (rkey, address, len), is_forked),
        Event::Overrun { cq, depth } => queues::overrun(program, out, cq, depth),
        Event::FaultArmed => program.faults.are_expected = true,
        Event::FaultFired(effect) => program.faults.fired(effect),
        Event::Sleeping(channel) => events::sleeping(program, call, channel),
        Event::Woken(None) => {}
        Event::Woken(Some(cq)) => {
            program.heard.note(call.now);
            buffers::replied(program, out, call);
            events::handed(program, call, cq, false);
        }
        Event::Raised { object, kind } => {
            events::handed(program, call, object, true);
            queues::async_event(program, call, object, kind);
        }
        Event::Acknowledged {
            object,
            events,
            are_async,
        } => {
            events::acknowledged(program, out, call, object, events, are_async);
        }
    }
}

/// Looks for what is wrong only if it lasts.
pub fn tick(program: &mut Program, out: &mut Drafts, backlogs: &HashMap<Handle, Backlog>) {
    events::tick(program, out, backlogs);
    queues::tick(program, out);
}
