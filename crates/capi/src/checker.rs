//! Joins the checker to this process: to the tap, the objects, the hooks, and the exit.

use std::any::Any;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, OnceLock};

use super::context::ContextObject;
use super::cq::CqObject;
use super::entry::set_errno;
use super::objects::{CObject, VerbsObject, find};
use super::process::adapter;
use super::qp::{QpKind, QpObject};
use softverbs_abi::ibv_context;
use softverbs_device::{Mr, Pd, Srq};
use softverbs_model::trace::{CqStatus, Handle, ObjectKind, TraceEvent};
use softverbs_model::{AddressVector, Error, QpType, Result};
use softverbs_observe::check::options::Options;
use softverbs_observe::check::{CheckSession, DeviceInspector, EPOCH};
use softverbs_os::log::{self, Log};
use softverbs_os::pagemap::DepartedPages;
use softverbs_os::{ForkGeneration, inspect, trace};

static OPTIONS: OnceLock<Options> = OnceLock::new();
/// The session of this process, or of the last ancestor that had one.
static SESSION: AtomicPtr<(ForkGeneration, CheckSession)> = AtomicPtr::new(null_mut());

/// Turns the checker on, if the environment asks for it.
pub fn start(log: &Log) -> Result<()> {
    let read = || Options::from_variables(|name| std::env::var_os(name));
    if OPTIONS.get().is_some() {
        return Ok(());
    }
    let Some(options) = inspect::uncancelled(read).map_err(Error::Setting)? else {
        return Ok(());
    };
    OPTIONS.get_or_init(|| options);
    if !super::hooks::attach() {
        log.warn(
            log::kind("no hooks"),
            "stale-registration is off: libsoftverbs-hooks.so is not in LD_PRELOAD",
        );
    }
    guarded(|| _ = session());
    listen();
    Ok(())
}

/// Sends each event to the checker of its device, or else to the process's.
pub fn listen() {
    trace::listen(|event| {
        guarded(|| {
            if let Some(is_explained) = super::tested::observe(event) {
                return is_explained;
            }
            session().is_some_and(|session| session.observe(event))
        })
    });
}

fn latest() -> Option<&'static (ForkGeneration, CheckSession)> {
    // SAFETY: it is null, or was leaked in `session`.
    unsafe { SESSION.load(Acquire).as_ref() }
}

/// There is none in a forked child that has made no verbs call.
fn existing() -> Option<&'static CheckSession> {
    latest()
        .filter(|(generation, _)| generation.is_current())
        .map(|(_, session)| session)
}

fn session() -> Option<&'static CheckSession> {
    existing().or_else(|| {
        let known = SESSION.load(Acquire);
        let parent = latest().map(|(_, session)| session);
        if existing().is_none() {
            let new = Box::new((
                ForkGeneration::current(),
                CheckSession::new(OPTIONS.get()?, &ProcessInspector, parent),
            ));
            // If another thread was first, this one stays unused.
            let _ = SESSION.compare_exchange(known, Box::leak(new), AcqRel, Acquire);
        }
        existing()
    })
}

/// Enters the checker, which must leave no trace in `errno`.
fn guarded<T: Default>(body: impl FnOnce() -> T) -> T {
    let errno = std::io::Error::last_os_error().raw_os_error();
    let result = CheckSession::enter(body);
    set_errno(errno.unwrap_or(0));
    result
}

pub struct ProcessInspector;

impl DeviceInspector for ProcessInspector {
    fn cq_status(&self, cq: Handle) -> Option<CqStatus> {
        Some(find::<CqObject>(cq.0 as _).ok()?.cq.backlog())
    }

    fn is_local(&self, address: &AddressVector) -> bool {
        adapter().is_ok_and(|adapter| adapter.check_local(address).is_ok())
    }
}

/// Tells the checker of an object that the program is about to get.
pub fn created<T: VerbsObject>(object: &CObject<T>, context: *mut ibv_context) {
    if trace::is_on() {
        let (shape, mut uses) = describe(object);
        uses.push(Handle::of(context));
        let object = Handle::of(object.public());
        trace::emit(|| TraceEvent::Created {
            object,
            name: T::NAME,
            shape,
            uses: &uses,
        });
    }
}

/// Its shape, and the objects that it uses.
fn describe(object: &dyn Any) -> (ObjectKind, Vec<Handle>) {
    /// A copy of the structure that the program has not seen yet, or is not using.
    fn public<T: VerbsObject>(object: &CObject<T>) -> T::Public {
        // SAFETY: it is part of `object`, and plain C data.
        unsafe { object.public().read() }
    }
    if let Some(object) = object.downcast_ref::<CObject<QpObject>>() {
        let c = public(object);
        let srq = (!c.srq.is_null()).then(|| Handle::of(c.srq));
        let (qpn, qp_type, signals_all, receives) = match &object.kind {
            QpKind::Regular(qp) => (qp.qpn, qp.qp_type, qp.signals_all, qp.capacities.receives),
            QpKind::XrcTarget(target) => (target.qpn, QpType::XrcReceive, false, 0),
        };
        let uses = vec![
            Handle::of(c.pd),
            Handle::of(c.send_cq),
            Handle::of(c.recv_cq),
            Handle::of(c.srq),
        ];
        (
            ObjectKind::Qp {
                qpn,
                qp_type,
                signals_all,
                receives,
                srq,
            },
            uses,
        )
    } else if let Some(srq) = object.downcast_ref::<CObject<Arc<Srq>>>() {
        let cq = srq.cq().map(|cq| Handle(cq.source.tag()));
        let shape = ObjectKind::Srq {
            depth: srq.size().depth,
            xrc: srq.number().zip(cq),
        };
        (
            shape,
            cq.into_iter().chain([Handle::of(public(srq).pd)]).collect(),
        )
    } else if let Some(mr) = object.downcast_ref::<CObject<Mr>>() {
        (
            mr.region().map_or(ObjectKind::Other, ObjectKind::Region),
            vec![Handle::of(public(mr).pd)],
        )
    } else if let Some(cq) = object.downcast_ref::<CObject<CqObject>>() {
        (ObjectKind::Other, vec![Handle::of(public(cq).channel)])
    } else if let Some(ah) = object.downcast_ref::<CObject<softverbs_device::AddressHandle>>() {
        (ObjectKind::Other, vec![Handle::of(public(ah).pd)])
    } else if let Some(window) = object.downcast_ref::<CObject<softverbs_device::Window>>() {
        (ObjectKind::Other, vec![Handle::of(public(window).pd)])
    } else if object.is::<CObject<Arc<Pd>>>() {
        (ObjectKind::Pd, Vec::new())
    } else if object.is::<CObject<ContextObject>>() {
        (ObjectKind::Context, Vec::new())
    } else {
        (ObjectKind::Other, Vec::new())
    }
}

/// Grows with each object that the checker hears of.
pub fn epoch() -> u64 {
    EPOCH.load(Acquire)
}

pub fn departed(all: Vec<DepartedPages>, epoch: u64) {
    if let Some(session) = existing().filter(|_| !all.is_empty()) {
        guarded(|| session.pages_departed(&all, epoch));
    }
}

pub fn returned(pages: Range<u64>) {
    if let Some(session) = existing() {
        guarded(|| session.pages_returned(pages));
    }
}

/// Reports leaks and writes the summary. The shared object calls it as the process exits.
pub extern "C" fn finish_checking() {
    if let Some(session) = existing() {
        guarded(|| session.finish());
    }
}
