//! A checker for one device alone, which a Rust test has to itself.
//!
//! The tap is the process's, so each event is routed here by the object or the QP that it names.
//! A session and its thread last for ever, so one that a test is done with serves the next.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use super::checker::{self, Objects};
use super::context;
use softverbs_device::Adapter;
use softverbs_model::trace::{CqStatus, Handle, ObjectKind, TraceEvent};
use softverbs_model::{AddressVector, QpnBlock};
use softverbs_observe::check::finding::Finding;
use softverbs_observe::check::options::Options;
use softverbs_observe::check::{CheckSession, DeviceInspector};
use softverbs_os::lock;

static OPTIONS: LazyLock<Options> = LazyLock::new(|| Options {
    keeps: true,
    ..Options::default()
});
static ROUTES: LazyLock<Mutex<Routes>> = LazyLock::new(Mutex::default);

thread_local! {
    /// Where this thread's last event went. One that names nothing belongs to the same call.
    static LATEST: Cell<Option<&'static Station>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Routes {
    busy: Vec<&'static Station>,
    idle: Vec<&'static Station>,
    objects: HashMap<Handle, &'static Station>,
    blocks: HashMap<QpnBlock, &'static Station>,
}

#[derive(Default)]
struct Station {
    session: OnceLock<CheckSession>,
    adapter: Mutex<Weak<Adapter>>,
    has_faults: AtomicBool,
}

/// The checker of one adapter, until this is dropped.
pub struct Bench(&'static Station);

impl Bench {
    pub(super) fn new(adapter: &Arc<Adapter>) -> Self {
        checker::listen();
        let mut routes = lock(&ROUTES);
        let station = routes
            .idle
            .pop()
            .unwrap_or_else(|| Box::leak(Box::default()));
        *lock(&station.adapter) = Arc::downgrade(adapter);
        routes.busy.push(station);
        Self(station)
    }

    /// Tells the checker that the test has asked for a fault.
    pub fn expect_faults(&self) {
        self.0.has_faults.store(true, Relaxed);
        CheckSession::enter(|| self.0.session().observe(&TraceEvent::FaultArmed));
    }

    /// The findings that have come since the last call.
    pub fn take_findings(&self) -> Vec<Finding> {
        CheckSession::enter(|| self.0.session().take_findings())
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        let is_other = |station: &&Station| !std::ptr::eq(*station, self.0);
        let mut routes = lock(&ROUTES);
        routes.busy.retain(is_other);
        routes.objects.retain(|_, station| is_other(station));
        routes.blocks.retain(|_, station| is_other(station));
        drop(routes);
        CheckSession::enter(|| self.0.session().reset());
        self.0.has_faults.store(false, Relaxed);
        lock(&ROUTES).idle.push(self.0);
    }
}

impl Station {
    fn session(&'static self) -> &'static CheckSession {
        self.session
            .get_or_init(|| CheckSession::new(&OPTIONS, self, None))
    }
}

impl DeviceInspector for Station {
    fn cq_status(&self, cq: Handle) -> Option<CqStatus> {
        Objects.cq_status(cq)
    }

    fn is_local(&self, address: &AddressVector) -> bool {
        let adapter = lock(&self.adapter).upgrade();
        adapter.is_some_and(|adapter| adapter.check_local(address).is_ok())
    }
}

/// Gives `event` to the checker of its device, if that has one, and says what it said.
pub(super) fn observe(event: &TraceEvent<'_>) -> Option<bool> {
    if let TraceEvent::FaultFired(_) = event {
        let busy = lock(&ROUTES).busy.clone();
        for station in busy
            .into_iter()
            .filter(|station| station.has_faults.load(Relaxed))
        {
            station.session().observe(event);
        }
        return None;
    }
    let station = route(event);
    LATEST.set(station);
    Some(station?.session().observe(event))
}

fn route(event: &TraceEvent<'_>) -> Option<&'static Station> {
    let by_block = |block| lock(&ROUTES).blocks.get(&block).copied();
    match *event {
        TraceEvent::Created {
            object,
            shape,
            uses,
            ..
        } => enrol(object, shape, uses),
        TraceEvent::Destroyed(object) => lock(&ROUTES).objects.remove(&object),
        TraceEvent::Destroying(object)
        | TraceEvent::CallTarget(object)
        | TraceEvent::PostedStale(object)
        | TraceEvent::Sleeping(object)
        | TraceEvent::Woken(Some(object))
        | TraceEvent::SrqModified { srq: object, .. }
        | TraceEvent::ReceivePosted { queue: object, .. }
        | TraceEvent::Polled { cq: object, .. }
        | TraceEvent::Overrun { cq: object, .. }
        | TraceEvent::AsyncEvent { object, .. }
        | TraceEvent::Acknowledged { object, .. } => lock(&ROUTES).objects.get(&object).copied(),
        TraceEvent::Modified { qpn, .. }
        | TraceEvent::Posted { qpn, .. }
        | TraceEvent::ResponderFailing { qpn, .. }
        | TraceEvent::StaleAccess { qpn, .. } => by_block(qpn.block()),
        TraceEvent::Failed { request, .. } | TraceEvent::RnrRetry(request) => {
            by_block(request.qpn.block())
        }
        TraceEvent::CallFailed { .. } | TraceEvent::Woken(None) => LATEST.get(),
        _ => None,
    }
}

/// A context goes by its adapter, and any other object by what it uses.
fn enrol(object: Handle, shape: ObjectKind, uses: &[Handle]) -> Option<&'static Station> {
    let opened = matches!(shape, ObjectKind::Context).then(|| context::find(object.0 as _).ok());
    let routes = &mut *lock(&ROUTES);
    let station = match opened.flatten() {
        Some(opened) => {
            let device = &opened.context.device;
            let is_its = |station: &&Station| {
                lock(&station.adapter).as_ptr() == Arc::as_ptr(&device.adapter)
            };
            let station = routes.busy.iter().copied().find(is_its)?;
            routes.blocks.insert(device.block(), station);
            station
        }
        None => *uses.iter().find_map(|used| routes.objects.get(used))?,
    };
    routes.objects.insert(object, station);
    Some(station)
}
