//! Completion queues, as their owner sees them.
//!
//! Responders publish receive completions in a shared ring. Completions that this process makes, of
//! sends and of flushes, are kept in a private queue, which is polled first. Whatever has arrived in
//! the ring moves behind the private ones before a new request starts or an error is added. So the
//! program sees one queue, in the order in which things happened.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Weak};
use std::time::Instant;

use slab::Slab;

use super::access::{LocalPass, Scope};
use super::events::EventSource;
use super::life::{Claim, Life};
use super::pacing;
use super::shared::Host;
use super::shared::completions::{Arm, Completions, Entry, Layout, Parcel, Ring};
use super::{Channel, Context, Device, Pd, Qp};
use crate::model::shake::{Shaken, Shaker};
use crate::model::trace::{Backlog, Event, Handle};
use crate::model::{Completion, Error, EventKind, Qpn, Refusal, Result, Status};
use crate::os::arena::Apart;
use crate::os::heap::{Extent, Placed};
use crate::os::latch::{Guard, Latch};
use crate::os::span::Span;
use crate::os::wait::Backoff;
use crate::os::{clock, log, trace};

/// The room for the messages that ride with a CQ's completions.
const PARCEL_BYTES: usize = 256 << 10;

/// How many of a work queue's slots have been given back by polling. It wraps around.
pub type Retired = Apart<AtomicU32>;

#[derive(Clone, Copy, Debug, Default)]
pub struct CqOptions<'a> {
    pub depth: u32,
    pub vector: u32,
    pub channel: Option<&'a Arc<Channel>>,
    pub parent: Option<&'a Pd>,
    pub has_timestamps: bool,
    /// When it is full, the oldest completions are lost, and nothing fails.
    pub ignores_overrun: bool,
}

#[derive(Debug)]
pub struct Cq {
    pub context: Arc<Context>,
    pub source: Arc<EventSource>,
    pub(super) life: Life,
    device: Arc<Device>,
    channel: Option<Arc<Channel>>,
    index: u32,
    has_timestamps: bool,
    shared: Arc<Extent>,
    state: Latch<State>,
}

struct State {
    kept: VecDeque<Kept>,
    /// The next position in the shared ring.
    head: u32,
    rings: Rings,
    members: Slab<Member>,
    has_reported_overrun: bool,
    shaker: Option<Shaker>,
    pass: LocalPass<true>,
}

#[derive(Debug)]
struct Kept {
    completion: Completion,
    member: u32,
    /// The slots of the work queue that polling it gives back.
    slots: u32,
    /// A parcel that has left the ring and is not yet in the receive buffer.
    parked: Option<Box<[AtomicU64]>>,
}

/// What becomes of the parcels of entries that leave the ring.
#[derive(Clone, Copy, Debug)]
enum Parcels {
    Scatter,
    /// For a teardown, before which programs often free the buffers that they will never look at.
    Park,
}

/// A work queue that completes here.
#[derive(Debug)]
pub(super) struct Member {
    /// An XRC SRQ has none.
    pub qp: Option<(Qpn, Weak<Qp>)>,
    /// The protection domain of its receive buffers.
    pub pd: u32,
    pub retired: Placed<Retired>,
    /// Whether it is an SRQ, whose slots come back from elsewhere too.
    pub is_shared: bool,
}

#[derive(Debug)]
struct Rings {
    depth: u32,
    entries: Extent,
    stamps: Option<Extent>,
    parcels: Extent,
    _locked: Option<Claim>,
}

impl Rings {
    fn new(device: &Device, depth: u32, has_timestamps: bool) -> Result<Self> {
        Error::check_range("cqe", depth, 1, device.limits().cq_depth)?;
        let entries = Layout::entries_for(depth) as usize;
        Ok(Self {
            // An adapter's entries take a cache line each.
            _locked: device.adapter.lock_memory(0, u64::from(depth) * 64)?,
            depth,
            entries: device.heap.allocate(entries * size_of::<Entry>())?,
            stamps: has_timestamps
                .then(|| device.heap.allocate(entries * 8))
                .transpose()?,
            parcels: device
                .heap
                .allocate(PARCEL_BYTES.min((depth as usize) << 15))?,
        })
    }

    #[inline(always)]
    fn ring(&self) -> Ring<'_> {
        Ring::new(self.entries.slice())
    }

    fn layout(&self) -> Layout {
        Layout {
            ring: self.entries.line(),
            entries: Layout::entries_for(self.depth),
            stamps: self.stamps.as_ref().map_or(0, Extent::line),
            parcels: self.parcels.line(),
            parcel_words: self.parcels.slice::<u64>().len() as u32,
            depth: self.depth,
        }
    }
}

impl Cq {
    pub fn new(context: &Arc<Context>, options: CqOptions<'_>) -> Result<Arc<Self>> {
        let device = &context.device;
        Error::check_range(
            "comp_vector",
            options.vector,
            0,
            device.limits().completion_vectors - 1,
        )?;
        let rings = Rings::new(device, options.depth, options.has_timestamps)?;
        let mut claims = Vec::from_iter(options.parent.map(|pd| pd.life.claim()).transpose()?);
        if let Some(channel) = options.channel {
            context.check_same(&channel.context)?;
            claims.push(channel.life.claim()?);
        }
        let extent = Arc::new(device.heap.allocate(size_of::<Completions>())?);
        let shared: &Completions = extent.get();
        shared.lay_out(rings.layout());
        shared
            .setup
            .ignores_overrun
            .store(options.ignores_overrun.into(), Relaxed);
        device.cqs.insert(|index| {
            let source = Arc::<EventSource>::default();
            shared.setup.index.store(index, Relaxed);
            if let Some(channel) = options.channel {
                shared.setup.bell.store(channel.bell.number(), Relaxed);
                channel.subscribe(index, Arc::clone(&extent), Arc::clone(&source));
            }
            let state = State {
                kept: VecDeque::new(),
                head: 0,
                rings,
                members: Slab::new(),
                has_reported_overrun: false,
                pass: LocalPass::new(device.host(), &device.arena),
                shaker: device.shaker(Shaken::Cq(index)),
            };
            Ok(Arc::new(Self {
                context: Arc::clone(context),
                source,
                life: Life::new("CQ", claims),
                device: Arc::clone(device),
                channel: options.channel.cloned(),
                index,
                has_timestamps: options.has_timestamps,
                shared: Arc::clone(&extent),
                state: Latch::new(state),
            }))
        })
    }

    #[inline]
    fn shared(&self) -> &Completions {
        self.shared.get()
    }

    #[inline]
    fn host(&self) -> Host<'_> {
        self.device.host()
    }

    pub(super) fn channel(&self) -> Option<&Arc<Channel>> {
        self.channel.as_ref()
    }

    /// Hands at most `most` completions to `take`, and says how many.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, &Completion)) -> usize {
        pacing::poll(
            #[inline(always)]
            |turn| {
                let wire = &self.device.wire;
                if self.shared().has_any(self.host()) || wire.is_polled() && self.read_wire() {
                    return self.poll_some(most, turn, take);
                }
                turn.found_nothing(wire.is_polled());
                0
            },
        )
    }

    #[inline(never)]
    fn read_wire(&self) -> bool {
        self.device.wire.poll(&self.device) && self.shared().has_any(self.host())
    }

    #[inline(never)]
    fn poll_some(
        &self,
        most: usize,
        turn: pacing::Turn<'_>,
        mut take: impl FnMut(usize, &Completion),
    ) -> usize {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let (mut count, head, is_stream) = (0, state.head, turn.is_stream());
        let is_plain = state.shaker.is_none() && !trace::is_on();
        while count < most {
            if is_stream {
                state.rings.ring().prefetch(state.head);
            }
            if is_plain && let Some(completion) = self.next_plain(state) {
                take(count, &completion);
            } else if (!state.kept.is_empty() || state.rings.ring().has(state.head))
                && let Some(completion) = self.next(state)
            {
                take(count, &completion);
            } else {
                break;
            }
            count += 1;
        }
        let arrivals = state.head.wrapping_sub(head);
        let is_drained = is_stream && arrivals > 0 && !state.rings.ring().has(state.head);
        self.publish(guard);
        turn.found(arrivals, is_drained);
        count
    }

    /// As [`Cq::next`], for the two usual kinds: one of our own, or a short message for a QP.
    #[inline(always)]
    fn next_plain(&self, state: &mut State) -> Option<Completion> {
        if !state.kept.is_empty() {
            let kept = state.kept.pop_front_if(|kept| kept.parked.is_none())?;
            state.retire(&kept);
            return Some(kept.completion);
        }
        let short = self.shared().read_short(state.rings.ring(), state.head)?;
        let member = state.members.get(short.member as usize)?;
        let scope = Scope {
            pd: member.pd,
            qpn: member.qp.as_ref()?.0,
        };
        let buffer = state.pass.open(|| self.host(), scope, short.piece)?;
        buffer.span().bytes().copy_from(Span::of_words(short.data));
        member.retire(1);
        state.head = state.head.wrapping_add(1);
        Some(Completion {
            qpn: scope.qpn,
            ..short.completion
        })
    }

    /// Takes the oldest completion, for the program.
    #[inline(never)]
    fn next(&self, state: &mut State) -> Option<Completion> {
        let oldest = state.kept.pop_front();
        let mut kept = oldest.or_else(|| self.next_arrival(state, Parcels::Scatter))?;
        self.unpark(&state.members, &mut kept);
        state.retire(&kept);
        trace::emit(|| Event::Polled {
            cq: Handle(self.source.tag()),
            completion: kept.completion,
        });
        if let Some(shaker) = &mut state.shaker {
            shaker.scramble(&mut kept.completion);
        }
        Some(kept.completion)
    }

    /// Takes the next entry of the shared ring.
    #[inline(always)]
    fn next_arrival(&self, state: &mut State, parcels: Parcels) -> Option<Kept> {
        let arrival = self.shared().read(self.host(), state.head)?;
        state.head = state.head.wrapping_add(1);
        let (mut completion, mut parked) = (arrival.completion, None);
        match state.members.get(arrival.member as usize) {
            Some(member) => {
                match member.qp {
                    Some((qpn, _)) => completion.qpn = qpn,
                    None => completion.source = Qpn::default(),
                }
                match parcels {
                    Parcels::Scatter => self.scatter(arrival.parcel, member, &mut completion),
                    Parcels::Park => parked = Some(arrival.parcel.copy()),
                }
            }
            None => completion.status = Status::General,
        }
        self.shared().release(&arrival);
        Some(Kept {
            completion,
            member: arrival.member,
            slots: 1,
            parked,
        })
    }

    #[inline(always)]
    fn unpark(&self, members: &Slab<Member>, kept: &mut Kept) {
        if let Some(words) = kept.parked.take() {
            self.scatter_parked(&words, &members[kept.member as usize], &mut kept.completion);
        }
    }

    #[cold]
    fn scatter_parked(&self, words: &[AtomicU64], member: &Member, completion: &mut Completion) {
        self.scatter(Parcel(words), member, completion);
    }

    /// Puts a parcel's bytes in the receive buffer, or fails its completion.
    #[inline(always)]
    fn scatter(&self, parcel: Parcel<'_>, member: &Member, completion: &mut Completion) {
        let scope = Scope {
            pd: member.pd,
            qpn: completion.qpn,
        };
        for (piece, words) in parcel {
            loop {
                let copied = self.host().with_piece::<true, _>(scope, piece, |buffer| {
                    buffer.copy_from(Span::of_words(words));
                    Ok(())
                });
                match copied {
                    Ok(()) => break,
                    // Only our own threads can hold the pins that we need.
                    Err(Refusal::Busy) => std::thread::yield_now(),
                    Err(refusal) => {
                        completion.status = self.lost(refusal, scope.qpn);
                        return;
                    }
                }
            }
        }
    }

    #[cold]
    fn lost(&self, refusal: Refusal, qpn: Qpn) -> Status {
        if let Refusal::Fault(fault) = refusal {
            let text = format_args!(
                "QP {qpn}: a receive's region was deregistered before its completion was polled: {fault}"
            );
            self.device
                .log()
                .warn(log::kind("deregistered before the poll"), text);
        }
        Status::LocalProtection
    }

    /// Moves all that the shared ring has to the private queue.
    #[inline(never)]
    fn absorb(&self, state: &mut State, parcels: Parcels) {
        while let Some(kept) = self.next_arrival(state, parcels) {
            state.kept.push_back(kept);
        }
        self.trim(state);
    }

    #[inline]
    fn trim(&self, state: &mut State) {
        while state.kept.len() > state.rings.depth as usize && self.ignores_overrun() {
            state.kept.pop_front().inspect(|lost| state.retire(lost));
        }
    }

    fn ignores_overrun(&self) -> bool {
        self.shared().setup.ignores_overrun.load(Relaxed) != 0
    }

    /// Ends a change of `state`.
    #[inline]
    fn publish(&self, state: Guard<'_, State>) {
        self.shared()
            .set_consumed(state.head, state.kept.len() as u32);
    }

    /// Puts what has arrived ahead of the completion of a request that starts now.
    #[inline(always)]
    fn catch_up(&self) {
        if self.shared().has_arrivals(self.host()) {
            self.absorb_now();
        }
    }

    #[inline(never)]
    fn absorb_now(&self) {
        let mut state = self.state.lock();
        self.absorb(&mut state, Parcels::Scatter);
        self.publish(state);
    }

    #[inline]
    fn push(&self, mut kept: Kept) {
        let shared = self.shared();
        let is_error = kept.completion.status != Status::Success;
        if self.has_timestamps {
            kept.completion.timestamp = clock();
        }
        let mut state = self.state.lock();
        if is_error {
            self.absorb(&mut state, Parcels::Scatter);
        }
        let held = state.kept.len() as u32 + shared.arrivals(state.rings.ring(), state.head);
        let is_full = held >= state.rings.depth && !self.ignores_overrun();
        if shared.has_overrun() || is_full || state.kept.try_reserve(1).is_err() {
            self.publish(state);
            return shared.overrun(self.host());
        }
        state.kept.push_back(kept);
        self.trim(&mut state);
        self.publish(state);
        shared.notify(|| self.host(), is_error);
    }

    /// Asks for an event at the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) {
        self.device.wire.polling_ends(&self.device);
        if self.device.adapter.settings.shakes {
            self.let_completion_overtake();
        }
        self.shared().arm(if solicited_only {
            Arm::Solicited
        } else {
            Arm::Any
        });
    }

    /// Sometimes holds an arming back until a completion has come, which then raises no event.
    #[cold]
    fn let_completion_overtake(&self) {
        let delay = self.state.lock().shaker.as_mut().map(Shaker::arming_delay);
        let (deadline, mut backoff) = (
            Instant::now() + delay.unwrap_or_default(),
            Backoff::default(),
        );
        while !self.shared().has_any(self.host()) && Instant::now() < deadline {
            backoff.sleep();
        }
    }

    /// What waits to be polled, and what would raise an event.
    pub fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        let arrivals = self.shared().arrivals(state.rings.ring(), state.head);
        let kept = state
            .kept
            .iter()
            .filter(|kept| kept.completion.opcode.is_receive());
        Backlog {
            completions: arrivals + state.kept.len() as u32,
            receives: arrivals + kept.count() as u32,
            is_armed: self.shared().is_armed_for(Arm::Solicited),
            is_armed_for_all: self.shared().is_armed_for(Arm::Any),
        }
    }

    pub fn resize(&self, depth: u32) -> Result<()> {
        let shared = self.shared();
        let rings = Rings::new(&self.device, depth, self.has_timestamps)?;
        let _producing = self
            .device
            .take_as_owner("resizing a CQ", &shared.producer.lock);
        let mut state = self.state.lock();
        self.absorb(&mut state, Parcels::Scatter);
        // Polls that do not wait for the lock must learn of these before the ring is replaced.
        shared.set_consumed(state.head, state.kept.len() as u32);
        fence(Release);
        let fits = state.kept.len() <= depth as usize;
        if fits {
            shared.lay_out(rings.layout());
            (state.rings, state.head) = (rings, 0);
        }
        self.publish(state);
        fits.then_some(()).ok_or(Error::Invalid(
            "the CQ holds more completions than the new size",
        ))
    }

    pub fn destroy(&self) -> Result<()> {
        let _claims = self.life.end()?;
        self.channel
            .as_ref()
            .inspect(|channel| channel.unsubscribe(self.index));
        self.device.cqs.remove(self.index);
        self.context.retire(&self.source, "CQ");
        Ok(())
    }

    pub(super) fn ring_channel(&self) {
        self.channel
            .as_ref()
            .inspect(|channel| channel.ring(self.index));
    }

    /// Answers the doorbell: makes room, or fails every QP after an overrun.
    pub(super) fn attend(&self) {
        if self.ignores_overrun() {
            return self.catch_up();
        }
        let mut state = self.state.lock();
        if !self.shared().has_overrun() || std::mem::replace(&mut state.has_reported_overrun, true)
        {
            return;
        }
        let qps: Vec<_> = state
            .members
            .iter()
            .filter_map(|(_, member)| member.qp.as_ref()?.1.upgrade())
            .collect();
        let depth = state.rings.depth;
        drop(state);
        let text = format_args!(
            "a CQ overran: it holds {depth} completions, and more came before they were polled"
        );
        let cq = Handle(self.source.tag());
        if !trace::emit(|| Event::Overrun { cq, depth }) {
            self.device.log().warn(log::kind("overrun"), text);
        }
        self.context.events.raise(EventKind::CqError, &self.source);
        qps.iter()
            .for_each(|qp| qp.fail_fatally("its CQ has overrun"));
    }

    pub(super) fn join(self: &Arc<Self>, member: Member) -> Membership {
        Membership {
            cq: Arc::clone(self),
            member: self.state.lock().members.insert(member) as u32,
        }
    }
}

impl State {
    #[inline]
    fn retire(&self, kept: &Kept) {
        if let Some(member) = self.members.get(kept.member as usize) {
            member.retire(kept.slots);
        }
    }
}

impl Member {
    #[inline(always)]
    fn retire(&self, slots: u32) {
        if self.is_shared {
            self.retired.fetch_add(slots, Release);
        } else {
            let before = self.retired.load(Relaxed);
            self.retired.store(before.wrapping_add(slots), Release);
        }
    }
}

/// A work queue's place in a CQ.
#[derive(Debug)]
pub(super) struct Membership {
    pub cq: Arc<Cq>,
    pub member: u32,
}

impl Membership {
    pub fn line(&self) -> u32 {
        self.cq.shared.line()
    }

    #[inline(always)]
    pub fn catch_up(&self) {
        self.cq.catch_up();
    }

    /// Adds a completion that gives `slots` of the work queue back when it is polled.
    #[inline]
    pub fn complete(&self, completion: Completion, slots: u32) {
        self.cq.push(Kept {
            completion,
            member: self.member,
            slots,
            parked: None,
        });
    }

    /// Puts every message that has arrived for the queue in its buffer, so that no later poll writes.
    pub fn settle(&self) {
        let mut state = self.cq.state.lock();
        self.cq.absorb(&mut state, Parcels::Park);
        let State { kept, members, .. } = &mut *state;
        let ours = kept.iter_mut().filter(|kept| kept.member == self.member);
        ours.for_each(|kept| self.cq.unpark(members, kept));
        self.cq.publish(state);
    }

    /// Discards the queue's unpolled completions. Nobody may be adding any.
    pub fn discard(&self) {
        let mut state = self.cq.state.lock();
        self.cq.absorb(&mut state, Parcels::Park);
        let State { kept, members, .. } = &mut *state;
        kept.retain(|kept| {
            let is_ours = kept.member == self.member;
            if is_ours {
                members[kept.member as usize].retire(kept.slots);
            }
            !is_ours
        });
        self.cq.publish(state);
    }

    /// Ends it, after a [`Membership::discard`].
    pub fn leave(&self) {
        self.cq.state.lock().members.remove(self.member as usize);
    }
}
