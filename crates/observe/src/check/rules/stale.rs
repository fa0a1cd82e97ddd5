//! MRs whose pages are no longer mapped at the registered addresses.
//!
//! Unmapping or freeing registered memory is not reported, because registration caches do it on
//! purpose. Using the MR at those addresses afterwards is.

use std::fmt::Display;
use std::ops::Range;

use super::{causes, forks};
use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic};
use crate::check::program::{Call, PostedSge, Program, QpId, Registration, overlap};
use crate::check::rule::Rule;
use softverbs_model::text::counted;
use softverbs_model::trace::{Handle, UnmapCause};
use softverbs_model::{AttributeMask, CompletionOpcode, Key, QpType, Qpn};
use softverbs_os::stack::CallSite;

/// The most stale ranges tracked for one MR. Any more are ignored.
const MAX_STALE_RANGES: usize = 63;

const HELP: &str = "deregister before the memory is given back, and register the new mapping";

/// Addresses of an MR that no longer map the pages that were registered.
pub struct StaleRange {
    addresses: Range<u64>,
    pub how: UnmapCause,
    pub site: CallSite,
    /// Whether the pages belong to a shared mapping, so that they can be mapped here again.
    was_shared: bool,
}

impl StaleRange {
    pub(super) fn new(addresses: Range<u64>, how: UnmapCause, site: &CallSite) -> Self {
        Self {
            addresses,
            how,
            site: site.clone(),
            was_shared: false,
        }
    }
}

fn rule_and_help(is_forked: bool) -> (Rule, &'static str) {
    match is_forked {
        true => (Rule::ForkHazard, forks::HELP),
        false => (Rule::StaleRegistration, HELP),
    }
}

impl Registration {
    pub fn stale_range_in(&self, addresses: &Range<u64>) -> Option<&StaleRange> {
        self.stale_ranges
            .iter()
            .find(|range| overlap(&range.addresses, addresses))
    }
}

/// Records a stale range in each older MR that overlaps `addresses`.
pub fn pages_departed(
    program: &mut Program,
    call: &Call,
    addresses: &Range<u64>,
    how: UnmapCause,
    was_shared: bool,
) {
    let is_older = |region: &Handle| {
        program
            .objects
            .get(region)
            .is_some_and(|object| object.epoch < call.epoch)
    };
    for region in Vec::from_iter(program.regions_in(addresses).filter(is_older)) {
        let Some(Registration { stale_ranges, .. }) = program.regions.get_mut(&region) else {
            continue;
        };
        let covers = |range: &StaleRange| {
            range.addresses.start <= addresses.start && addresses.end <= range.addresses.end
        };
        if stale_ranges.len() < MAX_STALE_RANGES && !stale_ranges.iter().any(covers) {
            stale_ranges.push(StaleRange {
                was_shared,
                ..StaleRange::new(addresses.clone(), how, &call.site)
            });
        }
    }
}

/// Forgets the stale ranges whose shared pages have been mapped at their old addresses again.
pub fn pages_returned(program: &mut Program, addresses: &Range<u64>) {
    for region in Vec::from_iter(program.regions_in(addresses)) {
        if let Some(Registration { stale_ranges, .. }) = program.regions.get_mut(&region) {
            stale_ranges
                .retain(|range| !(range.was_shared && overlap(&range.addresses, addresses)));
        }
    }
}

impl Program {
    fn stale_range_under(&self, entry: &PostedSge) -> Option<&StaleRange> {
        self.regions
            .get(&entry.region?)?
            .stale_range_in(entry.addresses.as_ref()?)
    }
}

/// Reports a local work request whose SGEs lie in a stale range.
pub(super) fn local_access(
    program: &Program,
    out: &mut Drafts,
    site: &CallSite,
    opcode: CompletionOpcode,
    queue: impl Display,
    sges: &[PostedSge],
) {
    let Some((entry, range)) = sges
        .iter()
        .find_map(|entry| Some((entry, program.stale_range_under(entry)?)))
    else {
        return;
    };
    let (rule, help) = rule_and_help(range.how == UnmapCause::Forked);
    out.raise((rule, site, &range.site), || {
        let (way, effect) = match opcode {
            CompletionOpcode::Send | CompletionOpcode::Write => ("from", "carries their old bytes"),
            _ => ("into", "the buffer does not change"),
        };
        let verb = range.how.verb();
        Draft::error(
            rule,
            format!("{opcode} {way} memory that was {verb} after it was registered"),
        )
        .blame(format!("{}, {queue}", entry.describe()), "posted", site)
        .at(
            "registered",
            entry.region.and_then(|region| program.created(region)),
        )
        .at(verb, &range.site)
        .hardware(format!(
            "An adapter keeps the old pages: this {opcode} reports success and {effect}."
        ))
        .help(help)
    });
}

/// Reports a one-sided request that has reached a stale range at the responder QP `qpn`. This
/// process may be the requester, the responder or both.
pub(super) fn remote_access(
    program: &Program,
    out: &mut Drafts,
    call: &Call,
    qpn: Qpn,
    (rkey, address, len): (Key, u64, u32),
    is_forked: bool,
) {
    let toward = program
        .qps
        .values()
        .filter(|qp| qp.connection.attributes.dest_qpn == qpn || qp.qp_type == QpType::XrcSend);
    let requests = toward.flat_map(|qp| &qp.connection.requests);
    let request = requests
        .filter(|request| {
            causes::remote_access(&request.wr.operation)
                .is_some_and(|(at, _)| (at.rkey, at.address) == (rkey, address))
        })
        .last();
    let connected = || {
        program
            .qps
            .get(&QpId::hinted(qpn))?
            .connection
            .set_at(AttributeMask::DEST_QPN)
    };
    let (what, label, site) = match request {
        Some(request) => (request.opcode.to_string(), "posted", &request.site),
        None => (
            "a peer's request".into(),
            "connected",
            connected().unwrap_or(&call.site),
        ),
    };
    let (rule, help) = rule_and_help(is_forked);
    let action = if is_forked { "forked" } else { "gave back" };
    out.raise((rule, site), || {
        Draft::error(rule, format!("{what} reaches memory that the responder {action} after registering it"))
            .blame(format!("{} at {address:#x}, rkey {rkey}, responder QP {qpn}", counted(len, "byte")), label, site)
            .hardware("An adapter keeps the old pages: the request reports success, on bytes that the responder cannot see.")
            .help(help)
            .ask(PeerQuery::new(qpn, Topic::StaleRange { key: rkey.0, address, len }), None)
    });
}
