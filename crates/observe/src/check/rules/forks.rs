//! A parent's use of its queues and MRs after a fork, on an adapter that needs `ibv_fork_init`.

use super::stale::StaleRange;
use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Object, Program};
use crate::check::rule::Rule;
use softverbs_model::QpState;
use softverbs_model::trace::{Handle, UnmapCause};

pub(super) const HELP: &str =
    "call ibv_fork_init before any other verbs call, or set RDMAV_FORK_SAFE=1";

pub(super) fn forked(program: &mut Program, call: &Call, regions: &[Handle]) {
    program.forked = Some((call.site.clone(), call.epoch));
    for region in regions {
        if let Some(registration) = program.regions.get_mut(region)
            && let Some(addresses) = registration.addresses()
        {
            let range = StaleRange::new(addresses, UnmapCause::Forked, &call.site);
            registration.stale_ranges.push(range);
        }
    }
}

/// Reports a post to a queue that a fork has left stale: an older SRQ, or a QP that has an older CQ.
pub(super) fn posted(program: &mut Program, out: &mut Drafts, call: &Call, queue: Handle) {
    let Some((forked, epoch)) = &program.forked else {
        return;
    };
    let pinned = program
        .qp_of(queue)
        .map_or([queue; 2], |qp| [qp.send_cq, qp.receive_cq]);
    if !pinned
        .iter()
        .filter_map(|it| program.objects.get(it))
        .any(|it| it.epoch < *epoch)
    {
        return;
    }
    out.raise((Rule::ForkHazard, &call.site), || {
        let title = program.objects.get(&queue).map(Object::title);
        Draft::error(
            Rule::ForkHazard,
            "a request is posted after a fork, without ibv_fork_init",
        )
        .blame(title.unwrap_or_default(), "posted", &call.site)
        .at("forked", forked)
        .at("created", program.created(queue))
        .hardware("This adapter still reads the queue's pages from before the fork, so it never sees the request, inline or not.")
        .help(HELP)
    });
    // The QP now goes to ERR, so the request must not produce further findings.
    if let Some(qpn) = program.qp_id_of(queue) {
        program.stop_work(qpn);
        program
            .qps
            .entry(qpn)
            .and_modify(|qp| qp.connection.state = Some(QpState::Error));
    }
}
