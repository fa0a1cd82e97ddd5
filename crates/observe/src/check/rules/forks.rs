//! What a parent does after a fork, on an adapter that needs `ibv_fork_init`.

use super::stale::Hole;
use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Object, Program};
use crate::check::rule::Rule;
use softverbs_model::QpState;
use softverbs_model::trace::{Handle, ObjectKind, UnmapCause};

pub(super) const HELP: &str =
    "call ibv_fork_init before any other verbs call, or set RDMAV_FORK_SAFE=1";

pub(super) fn forked(program: &mut Program, call: &Call, regions: &[Handle]) {
    program.forked = Some(call.site.clone());
    for region in regions {
        if let Some(registration) = program.regions.get_mut(region)
            && let Some(addresses) = registration.addresses()
        {
            let hole = Hole::new(addresses, UnmapCause::Forked, &call.site);
            registration.holes.push(hole);
        }
    }
}

pub(super) fn posted(program: &mut Program, out: &mut Drafts, call: &Call, queue: Handle) {
    out.raise((Rule::ForkHazard, &call.site), || {
        let title = program.objects.get(&queue).map(Object::title);
        Draft::error(
            Rule::ForkHazard,
            "a request is posted after a fork, without ibv_fork_init",
        )
        .blame(title.unwrap_or_default(), "posted", &call.site)
        .at("forked", program.forked.as_ref())
        .at("created", program.created(queue))
        .hardware("This adapter still reads the queue's pages from before the fork, so it never sees the request, inline or not.")
        .help(HELP)
    });
    // The QP fails, so nothing more is to be said of this request.
    if let Some(ObjectKind::Qp { qpn, .. }) = program.objects.get(&queue).map(|object| object.shape)
    {
        program.stop_work(qpn);
        program
            .qps
            .entry(qpn)
            .and_modify(|qp| qp.connection.state = Some(QpState::Error));
    }
}
