//! The faults that are armed on one adapter, and the choice of the occasions on which they fire.
//!
//! The rest of the device asks at each kind of occasion, after a test of one word. The lock here
//! comes after a send queue's and the connection manager's, and before those of events.

mod calls;
mod connections;
pub mod desk;
pub mod job;
pub mod link;
mod mishap;
mod receives;
mod requests;
mod rule;
mod subject;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

use softverbs_model::Result;
use softverbs_model::injection::{BadSpec, FaultEffect, Injection};
use softverbs_model::trace::TraceEvent;
use softverbs_os::{FaultsArmed, clock, lock, log, program, trace};

use self::desk::Desk;
use self::job::{Job, News};
use self::mishap::Outage;
use self::rule::Rule;
use self::subject::Qps;
use crate::adapter::Adapter;
use crate::adapter::slow_path::SlowPathReason;
use crate::arena::ProcessView;
use crate::runtime::engine::{Alarm, Engine};
use crate::runtime::events::AsyncEvents;

pub(crate) use requests::RequestFault;
pub use subject::Subject;

/// Names a fault that was armed in this process, on one adapter or several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FaultId(pub u32);

impl FaultId {
    /// One that has not been used. It is never 0.
    pub fn fresh() -> Self {
        static LAST: AtomicU32 = AtomicU32::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

bitflags::bitflags! {
    /// What the device must ask about.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Occasions: u8 {
        const CALLS = 1;
        const REQUESTS = 1 << 1;
        const PACKETS = 1 << 2;
        const CONNECTIONS = 1 << 3;
        const PORT_DOWN = 1 << 4;
    }
}

/// The running device, as far as faults act on it.
pub(crate) trait FaultTarget: Send + Sync {
    fn host(&self) -> ProcessView<'_>;

    fn engine(&self) -> &Engine;

    /// Moves every QP to ERR, because the device has failed.
    fn fail_qps(&self);

    /// Has the connection manager apply the faults that are due, and tell its ids if the device `has_failed`.
    fn apply_connection_faults(&self, has_failed: bool);
}

/// The faults of one adapter. They stay armed while its device is closed and opened again.
#[derive(Debug)]
pub struct Injector {
    this: Weak<Self>,
    pub adapter: Arc<Adapter>,
    state: Mutex<State>,
    awaited: AtomicU8,
    job: Job,
}

#[derive(Debug, Default)]
struct State {
    rules: Vec<Rule>,
    /// How often the faults that are no longer armed have fired.
    past: HashMap<FaultId, u64>,
    outage: Option<Outage>,
    /// Sends the calls of the data path our way.
    vigil: Option<FaultsArmed>,
    running: Running,
}

/// What is known while the device is open.
#[derive(Debug, Default)]
struct Running {
    device: Option<Weak<dyn FaultTarget>>,
    /// The event queues of the contexts that no fatal error has ended, and of those that one has.
    contexts: Vec<Weak<AsyncEvents>>,
    failed_contexts: Vec<Weak<AsyncEvents>>,
    qps: Qps,
    alarm: Alarm,
    _desk: Option<Arc<Desk>>,
}

impl Running {
    fn device(&self) -> Option<Arc<dyn FaultTarget>> {
        self.device.as_ref()?.upgrade()
    }
}

impl Injector {
    pub(crate) fn new(adapter: Arc<Adapter>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            adapter,
            state: Mutex::default(),
            awaited: AtomicU8::default(),
            job: Job::default(),
        })
    }

    #[inline]
    fn awaits(&self, occasions: Occasions) -> bool {
        self.awaited.load(Relaxed) & occasions.bits() != 0
    }
}

/// Arming and asking.
impl Injector {
    /// Arms a fault on each of `injectors` that it is meant for. Its counts and its clock start now.
    pub fn arm_on<'a>(
        injectors: impl IntoIterator<Item = &'a Self>,
        injection: &Injection,
    ) -> Result<FaultId, BadSpec> {
        let id = FaultId::fresh();
        trace::emit(|| TraceEvent::FaultArmed);
        let injectors: Vec<_> = injectors.into_iter().collect();
        let names: Vec<_> = injectors
            .iter()
            .map(|injector| injector.adapter.name())
            .collect();
        injection.check_device(&names)?;
        let is_meant = |injector: &&Self| injection.is_for_device(injector.adapter.name());
        for injector in injectors.into_iter().filter(is_meant) {
            injector.arm(id, injection)?;
        }
        Ok(id)
    }

    /// Refuses a fault that can never fire in this program, or with these settings.
    fn vet(&self, injection: &Injection) -> Result<(), BadSpec> {
        match (injection.selection.program.as_ref()).filter(|name| !program::is_named(name)) {
            Some(name) => {
                Err(injection.never_fires(format_args!("the program is not named {name:?}")))
            }
            None => injection.check(&self.adapter.settings),
        }
    }

    fn arm(&self, id: FaultId, injection: &Injection) -> Result<(), BadSpec> {
        self.vet(injection)?;
        self.change_faults(|state| {
            let mut rule = Rule::new(id, injection.clone(), self.adapter.settings.seed, clock());
            state.give_trap(&mut rule)?;
            state.rules.push(rule);
            self.job.tell(News::Armed, injection);
            Ok(())
        })?;
        self.attend_to_faults();
        Ok(())
    }

    /// Disarms the faults that `is_meant`. A port that one of them holds down comes up.
    pub fn disarm(&self, is_meant: impl Fn(FaultId) -> bool) {
        self.change_faults(|state| {
            if state.outage.is_some_and(|outage| is_meant(outage.cause)) {
                state.bring_port_up();
            }
            let meant = state.rules.extract_if(.., |rule| is_meant(rule.id));
            let mut gone: Vec<_> = meant.collect();
            self.remove_traps(state, &mut gone);
            (state.past).extend(gone.iter().map(|rule| (rule.id, rule.fired)));
        });
    }

    /// How often the faults that `is_meant` have fired, if any was ever armed here.
    pub fn times_fired(&self, is_meant: impl Fn(FaultId) -> bool) -> Option<u64> {
        self.attend_to_faults();
        let state = &mut *lock(&self.state);
        self.empty_traps(&state.running, &mut state.rules);
        let armed = state.rules.iter().map(|rule| (rule.id, rule.fired));
        let all = armed.chain(state.past.iter().map(|(id, fired)| (*id, *fired)));
        let meant = all.filter(|(id, _)| is_meant(*id));
        meant.map(|(_, fired)| fired).reduce(u64::saturating_add)
    }
}

/// What the injector must know of the device.
impl Injector {
    pub(crate) fn note_start(&self, device: &Arc<dyn FaultTarget>) -> Result<()> {
        let desk = Desk::open(self.this.clone(), device)?;
        self.job.show(device.host().arena);
        self.change_faults(|state| {
            state.running = Running {
                device: Some(Arc::downgrade(device)),
                _desk: Some(desk),
                ..Running::default()
            };
            state.lay_all_traps();
        });
        Ok(())
    }

    pub(crate) fn note_stop(&self, device: &dyn FaultTarget) {
        self.job.take_leave(device.host().arena);
        self.change_faults(|state| {
            // Another thread may have opened it again already.
            if (state.running.device.as_ref())
                .is_some_and(|it| std::ptr::addr_eq(it.as_ptr(), device))
            {
                self.empty_traps(&state.running, &mut state.rules);
                state.running = Running::default();
            }
        });
    }

    pub(crate) fn note_context(&self, events: &Arc<AsyncEvents>) {
        self.change_faults(|State { running, .. }| {
            running.contexts.retain(|other| other.strong_count() > 0);
            running.contexts.push(Arc::downgrade(events));
        });
        self.attend_to_faults();
    }

    /// A QP has been created.
    pub(crate) fn note_qp(&self, subject: Subject) {
        let state = &mut *lock(&self.state);
        state.running.qps.create(subject);
        self.mark_slots(state, subject.qp);
    }

    /// A QP has been given its peer.
    pub(crate) fn note_peer(&self, subject: Subject, is_wired: bool) {
        let state = &mut *lock(&self.state);
        state.running.qps.connect(subject, is_wired);
        self.mark_slots(state, subject.qp);
        let mut faults = state.rules.iter().map(|rule| &rule.injection);
        if let Some(fault) = faults.find(|fault| !is_wired && fault.effect.needs_wire()) {
            let text = format_args!(
                "the fault {fault} acts on packets, and a QP has reached its peer through shared \
                 memory, which has none; use --link udp"
            );
            self.adapter.log.warn(log::kind("no packets"), text);
        }
    }
}

impl Injector {
    /// Runs `change`, and then tells the rest of the device what to ask about.
    fn change_faults<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *lock(&self.state);
        let result = change(state);
        let mut awaited: Occasions = state.rules.iter().map(Rule::awaits).collect();
        if state.outage.is_some() {
            awaited |= Occasions::PORT_DOWN | Occasions::REQUESTS | Occasions::PACKETS;
        }
        if !state.running.failed_contexts.is_empty() {
            awaited |= Occasions::CALLS;
        }
        self.awaited.store(awaited.bits(), Relaxed);
        (self.adapter.slow_path).set(SlowPathReason::FAULT, awaited.contains(Occasions::REQUESTS));
        state.vigil = awaited.contains(Occasions::CALLS).then(FaultsArmed::begin);
        self.mark_slots(state, None);
        result
    }

    /// Shows an occasion to each fault that `concerns` it. One that picks it is given to `strike`,
    /// and has fired if that says so.
    fn offer(
        &self,
        subject: &Subject,
        concerns: impl Fn(&Injection) -> bool,
        mut strike: impl FnMut(&mut Rule) -> bool,
    ) {
        let State { rules, running, .. } = &mut *lock(&self.state);
        let (now, whose) = (clock(), running.qps.complete(subject));
        for rule in rules.iter_mut().filter(|rule| concerns(&rule.injection)) {
            if rule.is_for(&whose, &self.adapter.port) && rule.picks(now) && strike(rule) {
                self.count_firings(rule, 1);
            }
        }
    }

    /// As [`Self::offer`], where only one fault can have its way. Gives that of the first.
    fn offer_to_first(
        &self,
        subject: &Subject,
        concerns: impl Fn(FaultEffect) -> bool,
    ) -> Option<FaultEffect> {
        let mut first = None;
        let concerns = |injection: &Injection| concerns(injection.effect);
        self.offer(subject, concerns, |rule| {
            let is_first = first.is_none();
            first.get_or_insert(rule.injection.effect);
            is_first
        });
        first
    }

    fn count_firings(&self, rule: &mut Rule, more: u64) {
        let fault = &rule.injection;
        let text = format_args!("the fault {fault} has fired");
        if rule.fired == 0 && more > 0 {
            self.job.tell(News::Fired, fault);
            trace::emit(|| TraceEvent::FaultFired(fault.effect));
            self.adapter.log.warn(log::kind(("fault", rule.id)), text);
        } else if more > 0
            && !matches!(
                fault.effect,
                FaultEffect::Latency(_) | FaultEffect::Bandwidth(_)
            )
        {
            self.adapter.log.debug(text);
        }
        rule.fired += more;
    }
}
