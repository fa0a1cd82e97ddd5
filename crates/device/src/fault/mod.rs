//! The injected faults that are armed on one adapter, and the choice of the calls, requests and packets on
//! which they fire.
//!
//! The rest of the device asks at each point where a fault can fire, after testing one word. The lock here
//! is taken after a send queue's and the connection manager's, and before those of event queues.

mod calls;
mod connections;
pub mod control_socket;
pub mod job;
pub mod link;
mod port_and_device;
mod receives;
mod requests;
mod rule;
mod standalone;
mod subject;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

use softverbs_model::Result;
use softverbs_model::injection::{BadSpec, FaultEffect, Injection};
use softverbs_model::trace::Hint;
use softverbs_os::{FaultsArmed, clock, lock, log, program, trace};

use self::control_socket::ControlSocket;
use self::job::{Job, News};
use self::port_and_device::Outage;
use self::rule::ArmedFault;
use self::subject::Qps;
use crate::adapter::Adapter;
use crate::adapter::slow_path::SlowPathReason;
use crate::arena::ProcessView;
use crate::runtime::engine::{Alarm, Engine};
use crate::runtime::events::AsyncEvents;

pub(crate) use requests::RequestFault;
pub use standalone::StandaloneInjector;
pub use subject::Subject;

/// Names a fault that was armed in this process, on one adapter or several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FaultId(pub u32);

impl FaultId {
    /// An id that has not been used. It is never 0.
    pub fn fresh() -> Self {
        static LAST: AtomicU32 = AtomicU32::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

bitflags::bitflags! {
    /// The points at which an armed fault may fire.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct FaultPoints: u8 {
        const CALLS = 1;
        const REQUESTS = 1 << 1;
        const PACKETS = 1 << 2;
        const CONNECTIONS = 1 << 3;
        const PORT_DOWN = 1 << 4;
    }
}

/// The running device, as far as faults act on it.
pub(crate) trait FaultTarget: Send + Sync {
    fn view(&self) -> ProcessView<'_>;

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
    rules: Vec<ArmedFault>,
    /// How often the faults that are no longer armed have fired.
    past: HashMap<FaultId, u64>,
    outage: Option<Outage>,
    /// While this is held, posts and polls check for call faults.
    faults_armed: Option<FaultsArmed>,
    running: OpenDevice,
}

/// The state that exists only while the device is open.
#[derive(Debug, Default)]
struct OpenDevice {
    device: Option<Weak<dyn FaultTarget>>,
    /// The event queues of the contexts that no fatal error has ended, and of those that one has.
    contexts: Vec<Weak<AsyncEvents>>,
    failed_contexts: Vec<Weak<AsyncEvents>>,
    qps: Qps,
    alarm: Alarm,
    _control_socket: Option<Arc<ControlSocket>>,
}

impl OpenDevice {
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
    fn awaits(&self, occasions: FaultPoints) -> bool {
        self.awaited.load(Relaxed) & occasions.bits() != 0
    }
}

/// Arming faults, and asking how often they have fired.
impl Injector {
    /// Arms a fault on each of `injectors` that it is meant for. Its counts and its clock start now.
    pub fn arm_on<'a>(
        injectors: impl IntoIterator<Item = &'a Self>,
        injection: &Injection,
    ) -> Result<FaultId, BadSpec> {
        let id = FaultId::fresh();
        trace::emit(|| Hint::FaultArmed);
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
            let mut rule =
                ArmedFault::new(id, injection.clone(), self.adapter.settings.seed, clock());
            state.allocate_in_arena(&mut rule)?;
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
            self.remove_from_arena(state, &mut gone);
            (state.past).extend(gone.iter().map(|rule| (rule.id, rule.fired)));
        });
    }

    /// How often the faults that `is_meant` have fired, if any was ever armed here.
    pub fn times_fired(&self, is_meant: impl Fn(FaultId) -> bool) -> Option<u64> {
        self.attend_to_faults();
        let state = &mut *lock(&self.state);
        self.collect_receive_counts(&state.running, &mut state.rules);
        let armed = state.rules.iter().map(|rule| (rule.id, rule.fired));
        let all = armed.chain(state.past.iter().map(|(id, fired)| (*id, *fired)));
        let meant = all.filter(|(id, _)| is_meant(*id));
        meant.map(|(_, fired)| fired).reduce(u64::saturating_add)
    }
}

/// What the injector must know of the device.
impl Injector {
    pub(crate) fn note_start(&self, device: &Arc<dyn FaultTarget>) -> Result<()> {
        let control_socket = ControlSocket::open(self.this.clone(), device)?;
        self.job.show(device.view().arena);
        self.change_faults(|state| {
            state.running = OpenDevice {
                device: Some(Arc::downgrade(device)),
                _control_socket: Some(control_socket),
                ..OpenDevice::default()
            };
            state.arm_all_in_arena();
        });
        Ok(())
    }

    pub(crate) fn note_stop(&self, device: &dyn FaultTarget) {
        self.job.report_close(device.view().arena);
        self.change_faults(|state| {
            // Another thread may have opened it again already.
            if (state.running.device.as_ref())
                .is_some_and(|it| std::ptr::addr_eq(it.as_ptr(), device))
            {
                self.collect_receive_counts(&state.running, &mut state.rules);
                state.running = OpenDevice::default();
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
        self.mark_contexts(state, subject.qp);
    }

    /// A QP has been given its peer.
    pub(crate) fn note_peer(&self, subject: Subject, is_wired: bool) {
        let state = &mut *lock(&self.state);
        state.running.qps.connect(subject, is_wired);
        self.mark_contexts(state, subject.qp);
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
    /// Runs `change`, and then publishes the points at which the armed faults may fire.
    fn change_faults<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *lock(&self.state);
        let result = change(state);
        let mut awaited: FaultPoints = state.rules.iter().map(ArmedFault::awaits).collect();
        if state.outage.is_some() {
            awaited |= FaultPoints::PORT_DOWN | FaultPoints::REQUESTS | FaultPoints::PACKETS;
        }
        if !state.running.failed_contexts.is_empty() {
            awaited |= FaultPoints::CALLS;
        }
        self.awaited.store(awaited.bits(), Relaxed);
        (self.adapter.slow_path).set(
            SlowPathReason::FAULT,
            awaited.contains(FaultPoints::REQUESTS),
        );
        state.faults_armed = awaited
            .contains(FaultPoints::CALLS)
            .then(FaultsArmed::begin);
        self.mark_contexts(state, None);
        result
    }

    /// Counts a call, request or packet for each fault that `concerns` it. A fault whose schedule picks it
    /// is given to `apply`, and has fired if that returns `true`.
    fn offer(
        &self,
        subject: &Subject,
        concerns: impl Fn(&Injection) -> bool,
        mut apply: impl FnMut(&mut ArmedFault) -> bool,
    ) {
        let State { rules, running, .. } = &mut *lock(&self.state);
        let (now, whose) = (clock(), running.qps.complete(subject));
        for rule in rules.iter_mut().filter(|rule| concerns(&rule.injection)) {
            if rule.is_for(&whose, &self.adapter.port) && rule.picks(now) && apply(rule) {
                self.count_firings(rule, 1);
            }
        }
    }

    /// As [`Self::offer`], where only one fault can take effect. Returns the effect of the first.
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

    fn count_firings(&self, rule: &mut ArmedFault, more: u64) {
        let fault = &rule.injection;
        let text = format_args!("the fault {fault} has fired");
        if rule.fired == 0 && more > 0 {
            self.job.tell(News::Fired, fault);
            trace::emit(|| Hint::FaultFired(fault.effect));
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
