//! What an XRC domain's arena holds of each target QP.

pub mod checkpoint;
pub mod reassembly;
pub mod route;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use softverbs_model::{Qpn, QpnBlock};
use softverbs_os::arena::{Arena, LineIndex};
use softverbs_os::identity::ProcessTag;
use softverbs_os::memory::AddressSpace;

use self::route::WireRoute;
use super::Links;
use super::shm::Message;
use crate::arena::qp_context::QpContext;
use crate::arena::{Header, ProcessView};

pub const OPENERS: usize = 256;

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub struct TargetContext {
    pub context: QpContext,
    /// The process of each handle, or 0.
    pub openers: [AtomicU32; OPENERS],
    pub route: WireRoute,
}

/// The offset of a target QP in its domain's arena. No one process's heap can serve all openers, so each
/// index has a fixed place.
pub fn place(index: u32) -> usize {
    let size = size_of::<TargetContext>().next_power_of_two();
    size_of::<Header>().next_multiple_of(size) + index as usize * size
}

pub fn line(arena: &Arena, qpn: Qpn) -> LineIndex {
    arena.header::<Header>().qps[qpn.index() as usize].load(Acquire)
}

pub fn find(arena: &Arena, qpn: Qpn) -> Option<&TargetContext> {
    arena
        .get::<TargetContext>(line(arena, qpn))
        .filter(|target| target.context.qp_type().is_some() && target.context.qpn() == qpn)
}

impl TargetContext {
    pub fn openers(&self) -> impl Iterator<Item = ProcessTag> {
        self.openers
            .iter()
            .map(|cell| ProcessTag(cell.load(Acquire)))
            .filter(|holder| holder.0 != 0)
    }

    pub fn is_open(&self, links: &Links) -> bool {
        self.openers()
            .any(|holder| !links.device.identity.is_dead(holder))
    }
}

pub fn has_target(arena: &Arena, qpn: Qpn) -> bool {
    find(arena, qpn).is_some()
}

/// Whether a living process has the target QP open.
pub fn is_open(links: &Links, arena: &Arena, qpn: Qpn) -> bool {
    find(arena, qpn).is_some_and(|target| target.is_open(links))
}

/// Whether a target QP of the domain is connected to the process that has `block`, or is served by it.
pub fn connects(arena: &Arena, block: QpnBlock) -> bool {
    let lines = arena.header::<Header>().contexts();
    lines
        .filter_map(|line| arena.get::<TargetContext>(line))
        .any(|target| {
            let is_party = match target.route.is_published() {
                true => target.openers().any(|opener| opener.block() == block),
                false => target.context.dest_qpn().block() == block,
            };
            target.context.state().responds() && is_party
        })
}

/// Passes the events that a request has caused to each process that has the target QP open.
pub fn report_events(links: &Links, arena: &Arena, qpn: Qpn) {
    let Some(target) = find(arena, qpn).filter(|target| target.context.has_pending_events()) else {
        return;
    };
    tell_openers(links, target, target.context.take_pending_events().0);
}

pub fn tell_openers(links: &Links, target: &TargetContext, news: u32) {
    let qpn = target.context.qpn();
    let mut blocks: Vec<_> = target.openers().map(ProcessTag::block).collect();
    blocks.sort_unstable();
    blocks.dedup();
    for block in blocks {
        links.fabric.peer(block).send(Message::TargetEvents {
            qpn: qpn.get(),
            news,
        });
    }
}

/// A domain's arena, to lock its QPs in. It has no memory of its own.
pub fn view<'a>(links: &'a Links, arena: &'a Arena) -> ProcessView<'a> {
    ProcessView::new(arena, &AddressSpace::Own, None, &links.device.identity)
}

/// Why an XRC request cannot reach an SRQ whose process shares no memory with the one that serves it.
pub(crate) const SRQ_UNSHARED: &str = "has the XRC SRQ, and shares no memory with the process that \
    serves the request: one of them is not dumpable, or has changed its user";
