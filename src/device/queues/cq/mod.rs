//! Completion queues, as their owner sees them.
//!
//! Responders publish receive completions in a shared ring. Completions that this process makes, of
//! sends and of flushes, are kept in a private queue, which is polled first. Whatever has arrived in
//! the ring moves behind the private ones before a new request starts or an error is added. So the
//! program sees one queue, in the order in which things happened.

mod member;
mod poll;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Instant;

use slab::Slab;

pub use self::member::Retired;
pub(in crate::device) use self::member::{Member, Membership};
use crate::device::arena::ProcessView;
use crate::device::arena::completions::{Arm, Completions, Entry, Layout, Ring};
use crate::device::events::EventSource;
use crate::device::life::{Claim, Life};
use crate::device::memory::mr_cache::LocalMrCache;
use crate::device::{Channel, Context, Device, Pd};
use crate::model::shake::{Shaken, Shaker};
use crate::model::trace::{Backlog, Event, Handle};
use crate::model::{Completion, Error, EventKind, Result, Status};
use crate::os::heap::Extent;
use crate::os::latch::{Guard, Latch};
use crate::os::wait::Backoff;
use crate::os::{clock, log, trace};

/// The room for the messages that ride with a CQ's completions.
const PARCEL_BYTES: usize = 512 << 10;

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
    pub(in crate::device) life: Life,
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
    pass: LocalMrCache<true>,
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
    /// Those for which there is no memory are scattered after all.
    Park,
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
                pass: LocalMrCache::new(device.host(), &device.arena),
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
    fn host(&self) -> ProcessView<'_> {
        self.device.host()
    }

    pub(in crate::device) fn channel(&self) -> Option<&Arc<Channel>> {
        self.channel.as_ref()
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

    pub(in crate::device) fn ring_channel(&self) {
        self.channel
            .as_ref()
            .inspect(|channel| channel.ring(self.index));
    }

    /// Answers the doorbell: makes room, or fails every QP after an overrun.
    pub(in crate::device) fn attend(&self) {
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
}

impl State {
    #[inline]
    fn retire(&self, kept: &Kept) {
        if let Some(member) = self.members.get(kept.member as usize) {
            member.retire(kept.slots);
        }
    }
}
