//! The rules, a file for each family, and the order in which they see each event.

mod advice;
pub mod buffers;
mod connecting;
pub mod events;
mod forks;
pub mod injected;
mod keys;
pub mod lifetimes;
pub mod queues;
pub mod stale;

use std::collections::HashMap;

use super::draft::{Draft, Drafts};
use super::program::{Call, Connection, Program, Qp, Receive, Request};
use super::testimony::{Question, Topic};
use crate::model::trace::{Attempt, Backlog, Event, Handle};
use crate::model::{
    Address, AttributeMask, Completion, CompletionOpcode, Destination, Error, Fault, Operation,
    QpState, QpType, Qpn, SendFlags, SendRequest, Sge, Status,
};
use crate::os::stack::Site;

/// More than any queue holds. Only a CQ that ignores overruns lets more go unpolled.
const MOST_REQUESTS: usize = 1 << 16;

/// Finds an object of an ancestor process: its title, and where it was made.
pub type Inherited<'a> = &'a dyn Fn(Handle) -> Option<(String, Site)>;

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
        } => posted(program, out, call, qpn, request, list, bytes),
        Event::ReceivePosted { queue, id, list } => {
            receive_posted(program, out, call, queue, id, list)
        }
        Event::Polled { cq, completion } if completion.opcode.is_receive() => {
            received(program, out, call, cq, &completion);
        }
        Event::Polled { completion, .. } => completed(program, out, call, &completion),
        Event::Failed { request, fault } => failed(program, out, &request, fault),
        Event::Starved(request) => queues::starved(program, out, call, &request),
        Event::Refusing { fault, .. } if program.faults.explain(fault) => {}
        Event::Refusing { qpn, fault } => refusing(program, out, qpn, fault),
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

/// A call that has failed.
struct Refusal<'a> {
    function: &'static str,
    error: &'a Error,
    /// The last object that it named.
    subject: Handle,
    site: &'a Site,
}

impl Refusal<'_> {
    fn is_post(&self) -> bool {
        self.function.starts_with("ibv_post_") || self.function == "ibv_wr_complete"
    }

    /// Completes a draft with the call, and what an adapter returns.
    fn blame(&self, draft: Draft, about: impl ToString) -> Draft {
        let errno = match self.error.errno() {
            libc::ENOMEM => "ENOMEM",
            libc::EBUSY => "EBUSY",
            libc::EFAULT => "EFAULT",
            _ => "EINVAL",
        };
        let draft = draft.blame(
            about,
            if self.is_post() { "posted" } else { "called" },
            self.site,
        );
        match draft.hardware.is_empty() {
            true => draft.hardware(format!(
                "On an adapter, {} fails with {errno} and says no more.",
                self.function
            )),
            false => draft,
        }
    }
}

fn posted(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    qpn: Qpn,
    request: &SendRequest,
    list: &[Sge],
    bytes: &[u8],
) {
    let mut pieces = program.pieces(list);
    let Some(qp) = program.qps.get_mut(&qpn) else {
        return;
    };
    qp.posted += 1;
    advice::posted(out, call, qpn, qp);
    let (number, opcode) = (qp.posted, request.operation.opcode());
    let is_signaled = qp.signals_all || request.flags.contains(SendFlags::SIGNALED);
    let is_flushed = qp.connection.state == Some(QpState::Error);
    program.spoke.note(call.now);
    if !is_flushed {
        stale::used(
            program,
            out,
            &call.site,
            opcode,
            format_args!("QP {qpn}"),
            &pieces,
        );
        if request.operation.scatters() {
            program.landing.claim(out, &call.site, opcode, &mut pieces);
        } else {
            buffers::watch(program, out, call, qpn, request, &pieces, bytes);
        }
    }
    for region in pieces.iter().filter_map(|piece| piece.region) {
        program
            .regions
            .entry(region)
            .and_modify(|region| region.last_use = Some((qpn, number)));
    }
    let target = match request.operation {
        Operation::Write { to: at, .. }
        | Operation::Read { from: at }
        | Operation::Atomic { at, .. }
        | Operation::AtomicWrite { to: at, .. } => Some((at.rkey, at.address)),
        _ => None,
    };
    let (id, site, replies) = (request.id, call.site.clone(), program.replies);
    if let Some(requests) = program
        .qps
        .get_mut(&qpn)
        .map(|qp| &mut qp.connection.requests)
    {
        requests.push_back(Request {
            number,
            id,
            opcode,
            site,
            pieces,
            target,
            is_signaled,
            has_failed: false,
            replies,
        });
        if requests.len() > MOST_REQUESTS {
            requests
                .pop_front()
                .inspect(|lost| program.landing.forget(&lost.pieces));
        }
    }
}

fn receive_posted(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    queue: Handle,
    id: u64,
    list: &[Sge],
) {
    let mut pieces = program.pieces(list);
    if program
        .qp_of(queue)
        .is_none_or(|qp| qp.connection.state != Some(QpState::Error))
    {
        program
            .landing
            .claim(out, &call.site, CompletionOpcode::Receive, &mut pieces);
    }
    if let Some(receives) = program.receives.get_mut(&queue) {
        receives.last_post = Some(call.site.clone());
        receives.posted.push_back(Receive {
            id,
            site: call.site.clone(),
            pieces,
        });
        // The completions of a QP that is destroyed are never polled.
        if receives.posted.len() > receives.depth as usize {
            receives
                .posted
                .pop_front()
                .inspect(|lost| program.landing.forget(&lost.pieces));
        }
    }
}

/// The completion of a request ends the unsignaled ones before it too.
fn completed(program: &mut Program, out: &mut Drafts, call: &Call, completion: &Completion) {
    let Some(Qp { connection, .. }) = program.qps.get_mut(&completion.qpn) else {
        return;
    };
    let is_it = |request: &Request| {
        request.id == completion.id
            && match completion.status {
                Status::Success => request.is_signaled,
                Status::Flushed => true,
                _ => request.has_failed,
            }
    };
    let Some(last) = connection.requests.iter().position(is_it) else {
        return;
    };
    let number = connection.requests[last].number;
    let is_reply = matches!(
        completion.opcode,
        CompletionOpcode::Read | CompletionOpcode::CompareSwap | CompletionOpcode::FetchAdd
    );
    if completion.status != Status::Success {
        connection.watches.clear();
    } else {
        connection.has_worked = true;
        buffers::sent(program, out, call, completion.qpn, number);
        if is_reply {
            buffers::replied(program, out, call);
        }
    }
    if let Some(qp) = program.qps.get_mut(&completion.qpn) {
        qp.connection
            .requests
            .drain(..=last)
            .for_each(|request| program.landing.forget(&request.pieces));
    }
}

fn received(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    cq: Handle,
    completion: &Completion,
) {
    let qpn = completion.qpn;
    program.heard.note(call.now);
    buffers::replied(program, out, call);
    let mut own = None;
    if let Some(qp) = program.qps.get_mut(&qpn) {
        qp.connection.has_worked |= completion.status == Status::Success;
        own = Some(qp.srq.unwrap_or(qp.handle));
    }
    let xrc = program
        .xrc_srqs
        .iter()
        .filter(|(_, (_, its))| *its == cq)
        .map(|(srq, _)| *srq);
    let found = own.into_iter().chain(xrc).find_map(|queue| {
        let posted = &mut program.receives.get_mut(&queue)?.posted;
        Some((
            queue,
            posted.remove(
                posted
                    .iter()
                    .position(|receive| receive.id == completion.id)?,
            )?,
        ))
    });
    let Some((queue, receive)) = found else {
        return;
    };
    program.landing.forget(&receive.pieces);
    queues::consumed(program, queue);
    match completion.status {
        Status::Success if completion.opcode == CompletionOpcode::Receive => {
            let mut left = u64::from(completion.len);
            let filled = receive.pieces.iter().take_while(|piece| {
                let rest = left.saturating_sub(piece.sge.length.into());
                std::mem::replace(&mut left, rest) > 0
            });
            let filled = &receive.pieces[..filled.count()];
            stale::used(
                program,
                out,
                &receive.site,
                completion.opcode,
                format_args!("QP {qpn}"),
                filled,
            );
        }
        Status::Success | Status::Flushed => {}
        _ if completion.immediate == Completion::INJECTED => program.faults.have_struck = true,
        // Otherwise the sender is not checked, or is on another host.
        _ if program
            .qps
            .get(&qpn)
            .is_none_or(|qp| qp.connection.is_explained) => {}
        status => {
            let draft = queues::receive_failed(program, qpn, &receive, status);
            let draft = draft.or_else(|| keys::receive_failed(program, qpn, &receive, status));
            draft.into_iter().for_each(|draft| out.add(draft));
        }
    }
}

/// What a family makes of a fault. `what` is the request, such as "send".
fn judge(qp: &Qp, what: &str, fault: Fault) -> Option<Draft> {
    let draft = connecting::fault(qp, what, fault).or_else(|| keys::fault(what, fault));
    draft.or_else(|| queues::fault(qp, what, fault))
}

/// The QP or XRC SRQ that a request is for, and its address.
fn responder(qp: &Qp, request: &SendRequest) -> (Qpn, Option<Address>) {
    let attributes = &qp.connection.attributes;
    match request.destination {
        Destination::Connected => (attributes.dest_qpn, Some(attributes.address)),
        Destination::Srq(number) => (number, Some(attributes.address)),
        Destination::Datagram(datagram) => (datagram.qpn, Some(datagram.address)),
    }
}

/// Such as "send on QP 0x008000 to QP 0x008001, wr_id 0x7".
fn describe(qp: &Qp, attempt: &Attempt<'_>) -> String {
    let (request, (peer, _)) = (attempt.request, responder(qp, attempt.request));
    format!(
        "{} QP {} to QP {peer}, wr_id {:#x}",
        qp.qp_type, attempt.qpn, request.id
    )
}

fn failed(program: &mut Program, out: &mut Drafts, attempt: &Attempt<'_>, fault: Fault) {
    let Some((at, qp)) = program
        .qps
        .get(&attempt.qpn)
        .and_then(|qp| Some((qp.position(attempt)?, qp)))
    else {
        return;
    };
    let request = &qp.connection.requests[at];
    let is_silent = matches!(fault, Fault::RetryExceeded(_) | Fault::RnrRetryExceeded);
    let is_lost = !qp.qp_type.is_reliable() && (is_silent || fault.is_remote());
    let identity = (&request.site, fault.kind());
    if !program.faults.explain(fault)
        && !out.repeat(&identity)
        && let Some(mut draft) = judge(qp, &request.opcode.to_string(), fault)
    {
        let (peer, address) = responder(qp, attempt.request);
        if let Fault::LocalKey(fault) = fault {
            draft = keys::local(program, draft, attempt.qpn, request, fault);
        } else if let Some(topic) = Topic::of(&fault) {
            draft = draft.ask(Question::new(peer, topic), address);
        }
        let sender = match is_lost {
            true => "An adapter tells the sender that it succeeded".into(),
            false => format!("An adapter completes it with {}", fault.status()),
        };
        let hardware = match (fault.receive_status(), is_lost) {
            (Some(status), _) => format!("{sender}, and fails the receive with {status}."),
            (None, true) => format!("{sender}, and nothing arrives."),
            (None, false) => format!("{sender}, and flushes the QP's later requests."),
        };
        out.raise(identity, || {
            draft
                .blame(describe(qp, attempt), "posted", &request.site)
                .hardware(hardware)
        });
    }
    if let Some(qp) = program.qps.get_mut(&attempt.qpn).filter(|_| !is_lost) {
        qp.connection.requests[at].has_failed = true;
        program.stop_work(attempt.qpn);
    }
}

/// A requester on another host hears only a status, so the responder must name the cause.
fn refusing(program: &mut Program, out: &mut Drafts, qpn: Qpn, fault: Fault) {
    let Some(qp) = program.live_qp(qpn).filter(|qp| qp.qp_type != QpType::Ud) else {
        return;
    };
    let (peer, connection) = (qp.connection.attributes.dest_qpn, &qp.connection);
    if program
        .live_qp(peer)
        .is_some_and(|peer| peer.connection.attributes.dest_qpn == qpn)
    {
        return;
    }
    let site = connection.set_at(AttributeMask::DEST_QPN);
    if let Some((site, draft)) = site.zip(judge(qp, "a peer's request", fault)) {
        let is_reliable = qp.qp_type.is_reliable();
        let mut draft = draft.blame(
            format!("{} QP {qpn} from QP {peer}", qp.qp_type),
            "connected",
            site,
        );
        // Later, the receive that it is about may have been polled.
        if let Some(topic) = Topic::of(&fault) {
            let testimony = program.testify(&Question::new(qpn, topic));
            draft = testimony.verdict.amend(draft);
            draft.facts.extend(testimony.facts);
            draft.stacks.extend(testimony.stacks);
        }
        out.add(match is_reliable {
            true => draft.hardware(format!(
                "An adapter answers with {}, and both QPs go to ERR.",
                fault.status()
            )),
            false => draft.hardware("An adapter drops it, and the peer is not told."),
        });
    }
}
