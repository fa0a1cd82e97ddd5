//! Makes a finding of a request that has failed, at its requester or at its responder.

use super::{connecting, keys, queues};
use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic};
use crate::check::program::{Program, Qp};
use softverbs_model::trace::PendingWqe;
use softverbs_model::{AttributeMask, CompletionError, QpType, Qpn};

/// What a family makes of a fault. `what` is the request, such as "send".
fn judge(qp: &Qp, what: &str, fault: CompletionError) -> Option<Draft> {
    let draft = connecting::fault(qp, what, fault).or_else(|| keys::fault(what, fault));
    draft.or_else(|| queues::fault(qp, what, fault))
}

pub(super) fn failed(
    program: &mut Program,
    out: &mut Drafts,
    attempt: &PendingWqe<'_>,
    fault: CompletionError,
) {
    let Some((at, qp)) = program
        .qps
        .get(&attempt.qpn)
        .and_then(|qp| Some((qp.position(attempt)?, qp)))
    else {
        return;
    };
    let request = &qp.connection.requests[at];
    let is_silent = matches!(
        fault,
        CompletionError::RetryExceeded(_) | CompletionError::RnrRetryExceeded
    );
    let is_lost = !qp.qp_type.is_reliable() && (is_silent || fault.is_remote());
    let identity = (&request.site, fault.dedup_key());
    if !program.faults.explain(fault)
        && !out.repeat(&identity)
        && let Some(mut draft) = judge(qp, &request.opcode.to_string(), fault)
    {
        let (peer, address) = qp.responder(attempt.request);
        if let CompletionError::LocalKey(fault) = fault {
            draft = keys::local(program, draft, attempt.qpn, request, fault);
        } else if let Some(topic) = Topic::of(&fault) {
            draft = draft.ask(PeerQuery::new(peer, topic), address);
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
                .blame(qp.describe(attempt), "posted", &request.site)
                .hardware(hardware)
        });
    }
    if let Some(qp) = program.qps.get_mut(&attempt.qpn).filter(|_| !is_lost) {
        qp.connection.requests[at].has_failed = true;
        program.stop_work(attempt.qpn);
    }
}

/// A requester on another host hears only a status, so the responder must name the cause.
pub(super) fn refusing(program: &mut Program, out: &mut Drafts, qpn: Qpn, fault: CompletionError) {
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
            let evidence = program.evidence_for(&PeerQuery::new(qpn, topic));
            draft = evidence.verdict.amend(draft);
            draft.facts.extend(evidence.facts);
            draft.stacks.extend(evidence.stacks);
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
