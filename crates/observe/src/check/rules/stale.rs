//! Registrations that outlive their pages.
//!
//! Giving the pages away is no finding, since caches do it on purpose. Using the region there is.

use std::fmt::Display;
use std::ops::Range;

use super::forks;
use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic};
use crate::check::program::{Call, Piece, Program, Registration, overlap};
use crate::check::rule::Rule;
use softverbs_model::text::counted;
use softverbs_model::trace::{Handle, UnmapCause};
use softverbs_model::{AttributeMask, CompletionOpcode, Key, QpType, Qpn};
use softverbs_os::stack::CallSite;

/// More holes than this in one region go unnoticed.
const MOST_HOLES: usize = 63;

const HELP: &str = "deregister before the memory is given back, and register the new mapping";

/// Addresses that no longer lead to the pages that were registered there.
pub struct Hole {
    addresses: Range<u64>,
    pub how: UnmapCause,
    pub site: CallSite,
    /// The pages live on in their file, and may be mapped here again.
    was_shared: bool,
}

impl Hole {
    pub(super) fn new(addresses: Range<u64>, how: UnmapCause, site: &CallSite) -> Self {
        Self {
            addresses,
            how,
            site: site.clone(),
            was_shared: false,
        }
    }
}

/// The rule and the cure.
fn charge(is_forked: bool) -> (Rule, &'static str) {
    match is_forked {
        true => (Rule::ForkHazard, forks::HELP),
        false => (Rule::StaleRegistration, HELP),
    }
}

impl Registration {
    pub fn hole_in(&self, addresses: &Range<u64>) -> Option<&Hole> {
        self.holes
            .iter()
            .find(|hole| overlap(&hole.addresses, addresses))
    }
}

pub fn departed(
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
        let Some(Registration { holes, .. }) = program.regions.get_mut(&region) else {
            continue;
        };
        let covers = |hole: &Hole| {
            hole.addresses.start <= addresses.start && addresses.end <= hole.addresses.end
        };
        if holes.len() < MOST_HOLES && !holes.iter().any(covers) {
            holes.push(Hole {
                was_shared,
                ..Hole::new(addresses.clone(), how, &call.site)
            });
        }
    }
}

/// Shared pages have been mapped at their old addresses again.
pub fn returned(program: &mut Program, addresses: &Range<u64>) {
    for region in Vec::from_iter(program.regions_in(addresses)) {
        if let Some(Registration { holes, .. }) = program.regions.get_mut(&region) {
            holes.retain(|hole| !(hole.was_shared && overlap(&hole.addresses, addresses)));
        }
    }
}

impl Program {
    fn hole_under(&self, piece: &Piece) -> Option<&Hole> {
        self.regions
            .get(&piece.region?)?
            .hole_in(piece.addresses.as_ref()?)
    }
}

/// A request of this process moves bytes to or from `pieces`.
pub(super) fn used(
    program: &Program,
    out: &mut Drafts,
    site: &CallSite,
    opcode: CompletionOpcode,
    queue: impl Display,
    pieces: &[Piece],
) {
    let Some((piece, hole)) = pieces
        .iter()
        .find_map(|piece| Some((piece, program.hole_under(piece)?)))
    else {
        return;
    };
    let (rule, help) = charge(hole.how == UnmapCause::Forked);
    out.raise((rule, site, &hole.site), || {
        let (way, effect) = match opcode {
            CompletionOpcode::Send | CompletionOpcode::Write => ("from", "carries their old bytes"),
            _ => ("into", "the buffer does not change"),
        };
        let verb = hole.how.verb();
        Draft::error(
            rule,
            format!("{opcode} {way} memory that was {verb} after it was registered"),
        )
        .blame(format!("{}, {queue}", piece.describe()), "posted", site)
        .at(
            "registered",
            piece.region.and_then(|region| program.created(region)),
        )
        .at(verb, &hole.site)
        .hardware(format!(
            "An adapter keeps the old pages: this {opcode} reports success and {effect}."
        ))
        .help(help)
    });
}

/// A request has reached a hole through an rkey of QP `qpn`'s process, which may be this one.
pub(super) fn reached(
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
        .filter(|request| request.target == Some((rkey, address)))
        .last();
    let connected = || {
        program
            .qps
            .get(&qpn)?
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
    let (rule, help) = charge(is_forked);
    let deed = if is_forked { "forked" } else { "gave back" };
    out.raise((rule, site), || {
        Draft::error(rule, format!("{what} reaches memory that the responder {deed} after registering it"))
            .blame(format!("{} at {address:#x}, rkey {rkey}, responder QP {qpn}", counted(len, "byte")), label, site)
            .hardware("An adapter keeps the old pages: the request reports success, on bytes that the responder cannot see.")
            .help(help)
            .ask(PeerQuery::new(qpn, Topic::Hole { key: rkey.0, address, len }), None)
    });
}
