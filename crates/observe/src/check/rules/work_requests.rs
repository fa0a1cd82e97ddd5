//! Tracks each work request from its post to its completion, and passes it to the other rules.

use super::{buffers, keys, performance, queues, stale};
use crate::check::draft::Drafts;
use crate::check::program::{Call, Program, Qp, Receive, Request};
use softverbs_model::trace::Handle;
use softverbs_model::{
    Completion, CompletionOpcode, Operation, QpState, Qpn, SendFlags, SendRequest, Sge, Status,
};

/// The most requests remembered for one QP. The send queue's depth is no bound, because a CQ that
/// ignores overruns lets any number of completions go unpolled.
const MAX_REQUESTS: usize = 1 << 16;

pub(super) fn posted(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    qpn: Qpn,
    request: &SendRequest,
    list: &[Sge],
    bytes: &[u8],
) {
    let mut sges = program.resolve_sges(list);
    let Some(qp) = program.qps.get_mut(&qpn) else {
        return;
    };
    qp.posted += 1;
    performance::posted(out, call, qpn, qp);
    let (number, opcode) = (qp.posted, request.operation.opcode());
    let is_signaled = qp.signals_all || request.flags.contains(SendFlags::SIGNALED);
    let is_flushed = qp.connection.state == Some(QpState::Error);
    program.send_times.record(call.now);
    if !is_flushed {
        stale::local_access(
            program,
            out,
            &call.site,
            opcode,
            format_args!("QP {qpn}"),
            &sges,
        );
        if request.operation.scatters() {
            program
                .scatter_ranges
                .claim(out, &call.site, opcode, &mut sges);
        } else {
            buffers::take_snapshots(program, out, call, qpn, request, &sges, bytes);
        }
    }
    for region in sges.iter().filter_map(|entry| entry.region) {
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
            sges,
            target,
            is_signaled,
            has_failed: false,
            replies,
        });
        if requests.len() > MAX_REQUESTS {
            requests
                .pop_front()
                .inspect(|lost| program.scatter_ranges.forget(&lost.sges));
        }
    }
}

pub(super) fn receive_posted(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    queue: Handle,
    id: u64,
    list: &[Sge],
) {
    let mut sges = program.resolve_sges(list);
    if program
        .qp_of(queue)
        .is_none_or(|qp| qp.connection.state != Some(QpState::Error))
    {
        program
            .scatter_ranges
            .claim(out, &call.site, CompletionOpcode::Receive, &mut sges);
    }
    if let Some(receives) = program.receives.get_mut(&queue) {
        receives.last_post = Some(call.site.clone());
        receives.posted.push_back(Receive {
            id,
            site: call.site.clone(),
            sges,
        });
        // An SRQ's receives are never polled if the QP that took them is destroyed.
        if receives.posted.len() > receives.depth as usize {
            receives
                .posted
                .pop_front()
                .inspect(|lost| program.scatter_ranges.forget(&lost.sges));
        }
    }
}

/// Handles a send completion, which also completes the unsignaled requests before it.
pub(super) fn completed(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    completion: &Completion,
) {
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
        connection.snapshots.clear();
    } else {
        connection.has_worked = true;
        buffers::compare_up_to(program, out, call, completion.qpn, number);
        if is_reply {
            buffers::possible_reply(program, out, call);
        }
    }
    if let Some(qp) = program.qps.get_mut(&completion.qpn) {
        qp.connection
            .requests
            .drain(..=last)
            .for_each(|request| program.scatter_ranges.forget(&request.sges));
    }
}

pub(super) fn received(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    cq: Handle,
    completion: &Completion,
) {
    let qpn = completion.qpn;
    program.receive_times.record(call.now);
    buffers::possible_reply(program, out, call);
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
    program.scatter_ranges.forget(&receive.sges);
    queues::consumed(program, queue);
    match completion.status {
        Status::Success if completion.opcode == CompletionOpcode::Receive => {
            let mut left = u64::from(completion.len);
            let filled = receive.sges.iter().take_while(|entry| {
                let rest = left.saturating_sub(entry.sge.length.into());
                std::mem::replace(&mut left, rest) > 0
            });
            let filled = &receive.sges[..filled.count()];
            stale::local_access(
                program,
                out,
                &receive.site,
                completion.opcode,
                format_args!("QP {qpn}"),
                filled,
            );
        }
        Status::Success | Status::Flushed => {}
        _ if completion.immediate == Completion::INJECTED => program.faults.have_fired = true,
        // A checked sender on this host has reported the failure already.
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
