//! A checker for one device alone, which a Rust test has to itself.
//!
//! The tap is the process's, so each event is routed here by the object or the QP that it names.
//! A session and its thread last for ever, so one that a test is done with serves the next.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use crate::soft::objects::context::find_context;
use crate::soft::objects::queues::cq_status;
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
static ROUTES: LazyLock<Mutex<EventRoutes>> = LazyLock::new(Mutex::default);

thread_local! {
    /// Where this thread's last event went. One that names nothing belongs to the same call.
    static LAST_SLOT: Cell<Option<&'static CheckerSlot>> = const { Cell::new(None) };
}

#[derive(Default)]
struct EventRoutes {
    busy: Vec<&'static CheckerSlot>,
    idle: Vec<&'static CheckerSlot>,
    objects: HashMap<Handle, &'static CheckerSlot>,
    blocks: HashMap<QpnBlock, &'static CheckerSlot>,
}

#[derive(Default)]
struct CheckerSlot {
    session: OnceLock<CheckSession>,
    adapter: Mutex<Weak<Adapter>>,
    has_faults: AtomicBool,
}

/// The checker of one adapter, until this is dropped.
pub struct DeviceChecker(&'static CheckerSlot);

impl DeviceChecker {
    pub(crate) fn new(adapter: &Arc<Adapter>) -> Self {
        let mut routes = lock(&ROUTES);
        let slot = routes
            .idle
            .pop()
            .unwrap_or_else(|| Box::leak(Box::default()));
        *lock(&slot.adapter) = Arc::downgrade(adapter);
        routes.busy.push(slot);
        Self(slot)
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

impl Drop for DeviceChecker {
    fn drop(&mut self) {
        let is_other = |slot: &&CheckerSlot| !std::ptr::eq(*slot, self.0);
        let mut routes = lock(&ROUTES);
        routes.busy.retain(is_other);
        routes.objects.retain(|_, slot| is_other(slot));
        routes.blocks.retain(|_, slot| is_other(slot));
        drop(routes);
        CheckSession::enter(|| self.0.session().reset());
        self.0.has_faults.store(false, Relaxed);
        lock(&ROUTES).idle.push(self.0);
    }
}

impl CheckerSlot {
    fn session(&'static self) -> &'static CheckSession {
        self.session
            .get_or_init(|| CheckSession::new(&OPTIONS, self, None))
    }
}

impl DeviceInspector for CheckerSlot {
    fn cq_status(&self, cq: Handle) -> Option<CqStatus> {
        cq_status(cq)
    }

    fn is_local(&self, address: &AddressVector) -> bool {
        let adapter = lock(&self.adapter).upgrade();
        adapter.is_some_and(|adapter| adapter.check_local(address).is_ok())
    }
}

/// Gives `event` to the checker of its device, if that has one, and says what it said.
pub(crate) fn observe(event: &TraceEvent<'_>) -> Option<bool> {
    if let TraceEvent::FaultFired(_) = event {
        let busy = lock(&ROUTES).busy.clone();
        for slot in busy
            .into_iter()
            .filter(|slot| slot.has_faults.load(Relaxed))
        {
            slot.session().observe(event);
        }
        return None;
    }
    let slot = route(event);
    LAST_SLOT.set(slot);
    Some(slot?.session().observe(event))
}

fn route(event: &TraceEvent<'_>) -> Option<&'static CheckerSlot> {
    let by_block = |block| lock(&ROUTES).blocks.get(&block).copied();
    match *event {
        TraceEvent::Created {
            object,
            shape,
            uses,
            ..
        } => route_new_object(object, shape, uses),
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
        TraceEvent::CallFailed { .. } | TraceEvent::Woken(None) => LAST_SLOT.get(),
        _ => None,
    }
}

/// A context goes by its adapter, and any other object by what it uses.
fn route_new_object(
    object: Handle,
    shape: ObjectKind,
    uses: &[Handle],
) -> Option<&'static CheckerSlot> {
    let opened = matches!(shape, ObjectKind::Context).then(|| find_context(object.0 as _).ok());
    let routes = &mut *lock(&ROUTES);
    let slot = match opened.flatten() {
        Some(opened) => {
            let device = &opened.context.device;
            let has_this_adapter =
                |slot: &&CheckerSlot| lock(&slot.adapter).as_ptr() == Arc::as_ptr(&device.adapter);
            let slot = routes.busy.iter().copied().find(has_this_adapter)?;
            routes.blocks.insert(device.block(), slot);
            slot
        }
        None => *uses.iter().find_map(|used| routes.objects.get(used))?,
    };
    routes.objects.insert(object, slot);
    Some(slot)
}
