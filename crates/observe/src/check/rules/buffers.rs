//! Buffers that are changed, shared or deregistered while the adapter still owns them.
//!
//! A send's bytes are copied at the post, and compared at the first moment at which the program can
//! know that they have left: when it polls the completion, or anything that may be the peer's reply.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::check::draft::{Draft, Drafts};
use crate::check::peer_evidence::{PeerQuery, Topic};
use crate::check::program::{Call, Piece, Program};
use crate::check::rule::Rule;
use softverbs_model::trace::{Handle, SHORT_MESSAGE};
use softverbs_model::{
    AddressVector, CompletionOpcode, QpState, QpType, Qpn, SendRequest, Sge, grh,
};
use softverbs_os::inspect;
use softverbs_os::stack::CallSite;

/// A piece up to this long is always watched. Longer ones are watched while there is credit.
const SHORT: u64 = SHORT_MESSAGE;
/// The most of one piece that is watched.
const LONGEST: u64 = 1 << 20;
/// The bytes of long pieces that are watched at first, and the share of them that is afterwards.
const CREDIT: (u64, u64) = (16 << 20, 32);
/// The most watches that a QP has.
const WATCHES: usize = 64;

pub const POLL_FIRST: &str =
    "poll the request's completion, or destroy its QP, before ibv_dereg_mr";

/// The latest times at which something happened.
#[derive(Default)]
pub struct Moments(VecDeque<u64>);

impl Moments {
    const KEPT: usize = 4096;

    pub fn note(&mut self, now: u64) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(now);
    }

    /// Whether it happened during `span`, unless that is too long ago to tell.
    pub fn any(&self, span: Range<u64>) -> Option<bool> {
        let is_covered = self.0.len() < Self::KEPT || self.0[0] < span.start;
        let found = self.0.iter().any(|time| span.contains(time));
        (found || is_covered).then_some(found)
    }
}

/// The memory that posted receives and reads will fill.
#[derive(Default)]
pub struct Landing {
    /// Disjoint ranges by their starts: the end, the first post, and how many posts there are.
    ranges: BTreeMap<u64, (u64, CallSite, u32)>,
    /// Whether a piece has been left out, because it overlaps another in part.
    is_partial: bool,
    /// The bytes of long pieces that have been watched, less the credit that posts have earned.
    debt: u64,
}

impl Landing {
    fn touches(&self, addresses: &Range<u64>) -> bool {
        self.ranges
            .range(..addresses.end)
            .next_back()
            .is_some_and(|(_, (end, ..))| addresses.start < *end)
    }

    pub(super) fn claim(
        &mut self,
        out: &mut Drafts,
        site: &CallSite,
        opcode: CompletionOpcode,
        pieces: &mut [Piece],
    ) {
        // UD receives often share one place for the GRH.
        let has_scratch = pieces.len() > 1 && pieces[0].sge.length as usize <= grh::LEN;
        for (index, piece) in pieces.iter_mut().enumerate() {
            let Some(addresses) = piece.addresses.clone() else {
                continue;
            };
            let before = self.ranges.range_mut(..addresses.end).next_back();
            let Some((start, (end, other, posts))) =
                before.filter(|(_, (end, ..))| addresses.start < *end)
            else {
                self.ranges
                    .insert(addresses.start, (addresses.end, site.clone(), 1));
                piece.is_landing = true;
                continue;
            };
            piece.is_landing = addresses == (*start..*end);
            *posts += u32::from(piece.is_landing);
            self.is_partial |= !piece.is_landing;
            if index > 0 || !has_scratch {
                out.raise((Rule::OverlappingBuffers, site), || {
                    Draft::warning(Rule::OverlappingBuffers, format!("{opcode} into memory that an earlier request has yet to fill"))
                        .blame(piece.describe(), "posted", site)
                        .at("earlier posted", &*other)
                        .hardware("An adapter reports success for both, and the later bytes replace the earlier.")
                        .help("give each outstanding receive and read a buffer of its own, unless the bytes do not matter")
                });
            }
        }
    }

    /// Ends the claims of pieces that are being dropped.
    pub fn forget(&mut self, pieces: &[Piece]) {
        for addresses in pieces
            .iter()
            .filter(|piece| piece.is_landing)
            .flat_map(|piece| &piece.addresses)
        {
            if let Some((_, _, posts)) = self.ranges.get_mut(&addresses.start) {
                *posts -= 1;
                if *posts == 0 {
                    self.ranges.remove(&addresses.start);
                }
            }
        }
    }

    /// Ends the claims of pieces that are kept.
    pub fn release(&mut self, pieces: &mut [Piece]) {
        self.forget(pieces);
        pieces.iter_mut().for_each(|piece| piece.is_landing = false);
    }

    /// How much of a piece of `len` bytes to watch.
    fn afford(&mut self, len: u64) -> Option<usize> {
        let part = len.min(LONGEST);
        if len > SHORT {
            self.debt = self.debt.saturating_sub(len / CREDIT.1);
            self.debt = Some(self.debt + part).filter(|debt| *debt <= CREDIT.0)?;
        }
        Some(part as usize)
    }
}

/// The bytes of a send or write, as they were when it was posted.
pub struct Watch {
    number: u64,
    opcode: CompletionOpcode,
    site: CallSite,
    since: u64,
    sge: Sge,
    region: Option<Handle>,
    address: u64,
    bytes: Vec<u8>,
    /// The receiver, if it can learn of the message only by polling.
    witness: Option<(Qpn, Option<AddressVector>)>,
}

pub(super) fn watch(
    program: &mut Program,
    out: &mut Drafts,
    call: &Call,
    qpn: Qpn,
    request: &SendRequest,
    pieces: &[Piece],
    mut message: &[u8],
) {
    let opcode = request.operation.opcode();
    let Some(qp) = program.qps.get_mut(&qpn) else {
        return;
    };
    let is_send = opcode == CompletionOpcode::Send;
    if !is_send {
        // A write shows in the peer's memory, and so tells it that all before has come.
        qp.connection
            .watches
            .iter_mut()
            .for_each(|watch| watch.witness = None);
    }
    let witness = (is_send && qp.qp_type != QpType::XrcSend).then(|| qp.responder(request));
    let witness = witness.filter(|(peer, _)| *peer != Qpn::MULTICAST);
    let number = qp.posted;
    for piece in pieces {
        let given = message.split_off(..piece.sge.length as usize);
        let Some(addresses) = piece
            .addresses
            .clone()
            .filter(|addresses| !program.landing.touches(addresses))
        else {
            continue;
        };
        let len = program.landing.afford(addresses.end - addresses.start);
        let Some(bytes) = len.and_then(|len| {
            given
                .map(Vec::from)
                .or_else(|| inspect::read(call.thread, addresses.start, len))
        }) else {
            continue;
        };
        let Some(watches) = program
            .qps
            .get_mut(&qpn)
            .map(|qp| &mut qp.connection.watches)
        else {
            return;
        };
        // A buffer that is posted again shows at once whether it has changed.
        let earlier = watches
            .iter()
            .position(|watch| watch.address == addresses.start)
            .and_then(|at| watches.remove(at));
        if watches.len() == WATCHES {
            watches.pop_front();
        }
        let earlier = earlier.filter(|earlier| earlier.bytes != bytes);
        let (site, since, sge, region) = (call.site.clone(), call.now, piece.sge, piece.region);
        watches.push_back(Watch {
            number,
            opcode,
            site,
            since,
            sge,
            region,
            address: addresses.start,
            bytes,
            witness,
        });
        program.watching.insert(qpn);
        earlier.inspect(|earlier| compare(program, out, call, qpn, earlier));
    }
}

/// The program has polled the completion of request `number`.
pub(super) fn sent(program: &mut Program, out: &mut Drafts, call: &Call, qpn: Qpn, number: u64) {
    while let Some(qp) = program.qps.get_mut(&qpn)
        && let Some(watch) = qp
            .connection
            .watches
            .pop_front_if(|watch| watch.number <= number)
    {
        compare(program, out, call, qpn, &watch);
    }
}

/// The program has polled something that may be a reply to any of its messages.
pub(super) fn replied(program: &mut Program, out: &mut Drafts, call: &Call) {
    program.replies += 1;
    while let Some(qpn) = program.watching.pop_first() {
        sent(program, out, call, qpn, u64::MAX);
    }
}

fn compare(program: &Program, out: &mut Drafts, call: &Call, qpn: Qpn, watch: &Watch) {
    let Some(now) = inspect::read(call.thread, watch.address, watch.bytes.len())
        .filter(|now| *now != watch.bytes)
    else {
        return;
    };
    let addresses = watch.address..watch.address + watch.bytes.len() as u64;
    let registration = watch.region.and_then(|region| program.regions.get(&region));
    if program.landing.touches(&addresses)
        || registration.is_none_or(|region| !region.is_live || region.hole_in(&addresses).is_some())
    {
        return;
    }
    out.raise((Rule::ChangedInFlight, &watch.site), || {
        let first = now.iter().zip(&watch.bytes).position(|(now, then)| now != then).unwrap_or(0);
        let piece = Piece { sge: watch.sge, region: None, addresses: None, is_landing: false };
        let mut draft = Draft::warning(Rule::ChangedInFlight, format!("the buffer of this {} changed before its completion was polled", watch.opcode))
            .blame(format!("{}, QP {qpn}", piece.describe()), "posted", &watch.site)
            .fact(format!("the first change is at byte {first}, from {:#04x} to {:#04x}", watch.bytes[first], now[first]))
            .at("noticed", &call.site)
            .hardware("An adapter reads the buffer some time after the post. It reports success, and now and then sends the new bytes.")
            .help("leave the buffer alone until the completion is polled or the peer has replied, or use IBV_SEND_INLINE");
        if let Some((peer, address)) = watch.witness.filter(|_| !program.landing.is_partial) {
            draft = draft.ask(PeerQuery::new(peer, Topic::Heard { since: watch.since, until: call.now }), address);
        }
        draft
    });
}

/// A program that is shutting down does this with no harm, so it is an error only if the request fails.
pub(super) fn deregistered(program: &Program, out: &mut Drafts, call: &Call, region: Handle) {
    let pending = program.regions.get(&region).and_then(|registration| {
        let (qpn, number) = registration.last_use?;
        let connection = &program.live_qp(qpn)?.connection;
        let is_running = connection.state != Some(QpState::Error)
            && connection
                .requests
                .iter()
                .all(|request| !request.has_failed);
        let request = connection
            .requests
            .iter()
            .rfind(|request| request.number == number)?;
        let is_answered = request.replies != program.replies;
        (is_running && request.is_signaled && !is_answered).then_some((qpn, request))
    });
    if let Some((qpn, request)) = pending {
        out.add(Draft::warning(Rule::DeregisteredInFlight, format!("a region is deregistered before the completion of its {} is polled", request.opcode))
            .blame(format!("QP {qpn}, wr_id {:#x}", request.id), "deregistered", &call.site)
            .at("posted", &request.site)
            .at("registered", program.created(region))
            .hardware("If an adapter has not finished by then, it fails the request with IBV_WC_LOC_PROT_ERR.")
            .help(POLL_FIRST));
    }
}
