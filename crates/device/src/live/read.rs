//! Copying what an arena says into plain values.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use softverbs_model::{CompletionOpcode, Gid, Psn, QpState, QpType, Qpn, QpnBlock};
use softverbs_os::arena::LineIndex;
use softverbs_os::clock;
use softverbs_os::identity::{ProcessIdentity, ProcessTag};
use softverbs_os::memory::AddressSpace;

use super::Found;
use crate::arena::cm_ids::CmId;
use crate::arena::completions::{Arm, SharedCq};
use crate::arena::counters::Counters;
use crate::arena::diagnostics::{self, Obstacle, Way};
use crate::arena::qp_context::{Count, QpContext};
use crate::arena::{ProcessView, qp_guard, receives};
use crate::queues::cq::Retired;

/// One process's device at one moment.
#[derive(Clone, Debug)]
pub struct Device {
    pub holder: ProcessTag,
    pub name: String,
    pub fabric: String,
    /// A verbs call that has been blocked for long.
    pub blocked: Option<Remark>,
    pub counters: Counters,
    /// The QPs, in the order of their numbers.
    pub qps: Vec<Qp>,
    /// The CQs that some QP uses, by their index.
    pub cqs: BTreeMap<u32, Cq>,
    /// Who is in the middle of an atomic operation on its memory.
    pub atomic_holders: Vec<ProcessTag>,
    /// Its listeners and its unfinished connections.
    pub cm_ids: Vec<CmId>,
}

#[derive(Clone, Debug)]
pub struct Remark {
    pub text: String,
    pub age: Duration,
}

#[derive(Clone, Debug)]
pub struct Qp {
    pub qpn: Qpn,
    pub qp_type: QpType,
    pub state: QpState,
    pub way: Way,
    /// For a connected QP, from RTR on.
    pub peer: Option<Qpn>,
    pub peer_gid: Option<Gid>,
    pub expected_psn: Psn,
    pub send_cq: Option<u32>,
    pub send_capacity: u32,
    /// Counts posts, and wraps around.
    pub posted: u32,
    /// How many send WQEs are in use. Of those, `waiting` have not ended and `unsignaled` have ended
    /// without a CQE. Polling would free the rest.
    pub used: u32,
    pub waiting: u32,
    pub unsignaled: u32,
    pub wait: Option<Wait>,
    pub receives: Option<Receives>,
    /// Bytes and packets.
    pub sent: [u64; 2],
    pub received: [u64; 2],
    pub retransmissions: u64,
    pub error: Option<Remark>,
    /// Who holds its lock.
    pub holders: Vec<ProcessTag>,
}

/// The oldest request of a send queue, which has been refused.
#[derive(Clone, Debug)]
pub struct Wait {
    pub obstacle: Obstacle,
    pub absence: Option<String>,
    pub age: Duration,
    pub id: u64,
    pub opcode: CompletionOpcode,
    pub psn: Psn,
}

#[derive(Clone, Copy, Debug)]
pub struct Receives {
    /// How many receives are posted and not yet taken by a message.
    pub available: u32,
    pub capacity: u32,
    pub srq: Option<u32>,
    pub cq: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Cq {
    pub capacity: u32,
    pub completions: u32,
    pub is_armed: bool,
    pub has_overrun: bool,
    /// Tells its completion channel from others, if a thread sleeps on that.
    pub awaited_on: Option<u64>,
    /// Whether any completion, if only a solicited one, would raise an event.
    pub can_fire: bool,
    /// Counts its completion events.
    pub events: u32,
    /// Changes when a poll takes a completion.
    pub polled: u32,
}

impl Found {
    /// Reads the device's state. `me` is the reading process.
    pub fn read(&self, me: &ProcessIdentity) -> Device {
        let view = ProcessView::new(&self.arena, &AddressSpace::Own, None, me);
        let mut reader = ArenaReader {
            view,
            owner: self.holder(),
            cqs: BTreeMap::new(),
        };
        let header = view.header();
        let lines = header.qps.iter().map(|line| line.load(Acquire));
        let contexts = (0..).zip(lines.map_while(|line| self.arena.get::<QpContext>(line)));
        let qps = contexts.filter_map(|(index, context)| reader.qp(self.block(), index, context));
        Device {
            holder: self.holder(),
            name: self.name(),
            fabric: self.fabric(),
            blocked: remark(&header.about.blocked),
            counters: Counters::of(&self.arena),
            qps: qps.collect(),
            cqs: reader.cqs,
            cm_ids: header.about.cm.get(),
            atomic_holders: (header.atomics.iter())
                .filter_map(|lock| Some(lock.user()?.holder))
                .collect(),
        }
    }
}

fn age(time: u64) -> Duration {
    Duration::from_nanos(clock().saturating_sub(time))
}

fn remark<const WORDS: usize>(remark: &diagnostics::Remark<WORDS>) -> Option<Remark> {
    Some(Remark {
        text: remark.text.get()?,
        age: age(remark.time.load(Relaxed)),
    })
}

struct ArenaReader<'a> {
    view: ProcessView<'a>,
    owner: ProcessTag,
    cqs: BTreeMap<u32, Cq>,
}

impl ArenaReader<'_> {
    fn qp(&mut self, block: QpnBlock, index: u32, context: &QpContext) -> Option<Qp> {
        let (qp_type, diagnostics) = (context.qp_type()?, &context.diagnostics);
        let send_capacity = diagnostics.send_capacity.load(Relaxed);
        let retired = self.retired(diagnostics.retired.load(Relaxed));
        let counts = [
            &context.sent.reported,
            &context.sent.ended,
            &context.sent.posted,
        ];
        let [reported, ended, posted] = counts.map(Count::get);
        let used = posted.wrapping_sub(retired).min(send_capacity);
        let waiting = posted.wrapping_sub(ended).min(used);
        let mut ways = [
            Way::SharedMemory,
            Way::Loopback,
            Way::Wire,
            Way::LocalSocket,
        ]
        .into_iter();
        let way = ways.find(|way| *way as u8 == diagnostics.way.load(Relaxed));
        let halves = diagnostics
            .peer_gid
            .each_ref()
            .map(|half| half.load(Relaxed));
        let peer = Some(context.dest_qpn()).filter(|qpn| qpn.get() != 0);
        let traffic = context.traffic();
        let moved =
            |at: usize| traffic[at].wrapping_sub(diagnostics.traffic_before[at].load(Relaxed));
        Some(Qp {
            qpn: block.qpn(index),
            qp_type,
            state: context.state(),
            way: way.unwrap_or(Way::None),
            peer,
            peer_gid: peer
                .and(Some(Gid(zerocopy::transmute!(halves))).filter(|_| halves != [0; 2])),
            expected_psn: context.psn(),
            send_cq: self.cq(diagnostics.send_cq.load(Relaxed), retired),
            send_capacity,
            posted,
            used,
            waiting,
            unsignaled: ended.wrapping_sub(reported).min(used - waiting),
            wait: wait(&diagnostics.wait, ended).filter(|_| waiting > 0),
            receives: self.receives(context),
            sent: [0, 1].map(moved),
            received: [2, 3].map(moved),
            retransmissions: diagnostics.retransmissions.load(Relaxed),
            error: remark(&diagnostics.error),
            holders: Vec::from_iter(qp_guard::holder(&self.view, context, self.owner)),
        })
    }

    fn retired(&self, line: LineIndex) -> u32 {
        let retired = self.view.arena.get::<Retired>(line);
        retired.map_or(0, |retired| retired.load(Acquire))
    }

    fn receives(&mut self, context: &QpContext) -> Option<Receives> {
        let (queue, cq) = context.receive_lines();
        let queue: &receives::SharedReceives = self.view.arena.get(queue)?;
        let retired = self.retired(queue.retired.load(Relaxed));
        Some(Receives {
            available: queue.available(&self.view, context.lock()),
            capacity: queue.depth.load(Relaxed),
            srq: queue.srq.load(Relaxed).checked_sub(1),
            cq: self.cq(cq, retired),
        })
    }

    /// Notes a CQ, and how many WQEs of one of its work queues its polls have freed.
    fn cq(&mut self, line: LineIndex, retired: u32) -> Option<u32> {
        let shared: &SharedCq = self.view.arena.get(line)?;
        let index = shared.setup.index.load(Relaxed);
        let sleepers = &self.view.header().about.sleepers;
        let cq = self.cqs.entry(index).or_insert_with(|| {
            let (completions, capacity) = shared.fill();
            Cq {
                capacity,
                completions,
                is_armed: shared.is_armed_for(Arm::Any),
                has_overrun: shared.has_overrun(),
                awaited_on: Some(shared.setup.event_socket_id.load(Relaxed))
                    .filter(|channel| *channel != 0 && sleepers.has(*channel)),
                can_fire: shared.is_armed_for(Arm::Solicited),
                events: shared.fired(),
                polled: 0,
            }
        });
        cq.polled = cq.polled.wrapping_add(retired);
        Some(index)
    }
}

fn wait(wait: &diagnostics::Wait, oldest: u32) -> Option<Wait> {
    Some(Wait {
        obstacle: wait.of(oldest)?,
        absence: wait.absence.get(),
        age: age(wait.since.load(Relaxed)),
        id: wait.id.load(Relaxed),
        opcode: u32::from(wait.opcode.load(Relaxed)).try_into().ok()?,
        psn: Psn::new(wait.psn.load(Relaxed)),
    })
}
