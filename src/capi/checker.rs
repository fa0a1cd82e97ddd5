//! Joins the checker to this process: to the tap, the objects, the hooks in `hooks.c`, and the exit.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::context::Opened;
use super::cq::CompletionQueue;
use super::entry::set_errno;
use super::objects::{Object, Verbs, find};
use super::process::adapter;
use super::qp::{Kind, QueuePair};
use crate::abi::ibv_context;
use crate::check::options::Options;
use crate::check::{EPOCH, Probe, Session};
use crate::device::{Mr, Pd, Srq};
use crate::model::trace::{Backlog, Departure, Event, Handle, Shape};
use crate::model::{Address, Error, QpType, Result};
use crate::os::log::{self, Log};
use crate::os::{Generation, inspect, trace};

static OPTIONS: OnceLock<Options> = OnceLock::new();
/// The session of this process, or of the last ancestor that had one.
static SESSION: AtomicPtr<(Generation, Session)> = AtomicPtr::new(null_mut());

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
    // SAFETY: the hooks' library defines the function with this type, and is never unloaded.
    unsafe {
        let attach = libc::dlsym(libc::RTLD_DEFAULT, c"softverbs_hooks_attach".as_ptr());
        match std::mem::transmute::<*mut c_void, Option<extern "C" fn(&'static Hooks)>>(attach) {
            Some(attach) => attach(&HOOKS),
            None => log.warn(
                log::kind("no hooks"),
                "stale-registration is off: SOFTVERBS_CHECK=1 was not set when `softverbs run` or `softverbs env` ran",
            ),
        }
    }
    guarded(|| _ = session());
    listen();
    Ok(())
}

/// Sends each event to the checker of its device, or else to the process's.
pub fn listen() {
    trace::listen(|event| {
        guarded(|| {
            #[cfg(not(shared_object))]
            if let Some(is_explained) = super::tested::observe(event) {
                return is_explained;
            }
            session().is_some_and(|session| session.observe(event))
        })
    });
}

fn latest() -> Option<&'static (Generation, Session)> {
    // SAFETY: it is null, or was leaked in `session`.
    unsafe { SESSION.load(Acquire).as_ref() }
}

/// There is none in a forked child that has made no verbs call.
fn existing() -> Option<&'static Session> {
    latest()
        .filter(|(generation, _)| generation.is_current())
        .map(|(_, session)| session)
}

fn session() -> Option<&'static Session> {
    existing().or_else(|| {
        let known = SESSION.load(Acquire);
        let parent = latest().map(|(_, session)| session);
        if existing().is_none() {
            let new = Box::new((
                Generation::current(),
                Session::new(OPTIONS.get()?, &Objects, parent),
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
    let result = Session::enter(body);
    set_errno(errno.unwrap_or(0));
    result
}

pub struct Objects;

impl Probe for Objects {
    fn backlog(&self, cq: Handle) -> Option<Backlog> {
        Some(find::<CompletionQueue>(cq.0 as _).ok()?.cq.backlog())
    }

    fn is_local(&self, address: &Address) -> bool {
        adapter().is_ok_and(|adapter| adapter.check_local(address).is_ok())
    }

    fn set_stale(&self, region: Handle, addresses: Option<Range<u64>>) {
        if let Ok(region) = find::<Mr>(region.0 as _) {
            region.set_stale(addresses);
        }
    }
}

/// Tells the checker of an object that the program is about to get.
pub fn created<T: Verbs>(object: &Object<T>, context: *mut ibv_context) {
    if trace::is_on() {
        let (shape, mut uses) = describe(object);
        uses.push(Handle::of(context));
        let object = Handle::of(object.public());
        trace::emit(|| Event::Created {
            object,
            name: T::NAME,
            shape,
            uses: &uses,
        });
    }
}

/// Its shape, and the objects that it uses.
fn describe(object: &dyn Any) -> (Shape, Vec<Handle>) {
    /// A copy of the structure that the program has not seen yet, or is not using.
    fn public<T: Verbs>(object: &Object<T>) -> T::Public {
        // SAFETY: it is part of `object`, and plain C data.
        unsafe { object.public().read() }
    }
    if let Some(object) = object.downcast_ref::<Object<QueuePair>>() {
        let c = public(object);
        let srq = (!c.srq.is_null()).then(|| Handle::of(c.srq));
        let (qpn, qp_type, signals_all, receives) = match &object.kind {
            Kind::Pair(qp) => (qp.qpn, qp.qp_type, qp.signals_all, qp.capacities.receives),
            Kind::Target(target) => (target.qpn, QpType::XrcReceive, false, 0),
        };
        let uses = vec![
            Handle::of(c.pd),
            Handle::of(c.send_cq),
            Handle::of(c.recv_cq),
            Handle::of(c.srq),
        ];
        (
            Shape::Qp {
                qpn,
                qp_type,
                signals_all,
                receives,
                srq,
            },
            uses,
        )
    } else if let Some(srq) = object.downcast_ref::<Object<Arc<Srq>>>() {
        let cq = srq.cq().map(|cq| Handle(cq.source.tag()));
        let shape = Shape::Srq {
            depth: srq.size().depth,
            xrc: srq.number().zip(cq),
        };
        (
            shape,
            cq.into_iter().chain([Handle::of(public(srq).pd)]).collect(),
        )
    } else if let Some(mr) = object.downcast_ref::<Object<Mr>>() {
        (
            mr.region().map_or(Shape::Other, Shape::Region),
            vec![Handle::of(public(mr).pd)],
        )
    } else if let Some(cq) = object.downcast_ref::<Object<CompletionQueue>>() {
        (Shape::Other, vec![Handle::of(public(cq).channel)])
    } else if let Some(ah) = object.downcast_ref::<Object<crate::device::AddressHandle>>() {
        (Shape::Other, vec![Handle::of(public(ah).pd)])
    } else if let Some(window) = object.downcast_ref::<Object<crate::device::Window>>() {
        (Shape::Other, vec![Handle::of(public(window).pd)])
    } else if object.is::<Object<Arc<Pd>>>() {
        (Shape::Pd, Vec::new())
    } else if object.is::<Object<Opened>>() {
        (Shape::Context, Vec::new())
    } else {
        (Shape::Other, Vec::new())
    }
}

/// `struct checker` of `hooks.c`.
#[repr(C)]
struct Hooks {
    epoch: &'static AtomicU64,
    is_shared: extern "C" fn(u64, u64) -> bool,
    departed: extern "C" fn(u64, u64, Departure, u64, bool),
    mapped_shared: extern "C" fn(u64, u64),
}

static HOOKS: Hooks = Hooks {
    epoch: &EPOCH,
    is_shared,
    departed,
    mapped_shared,
};

extern "C" fn is_shared(start: u64, end: u64) -> bool {
    let is_registered = || existing().is_some_and(|session| session.is_registered(&(start..end)));
    guarded(|| is_registered() && inspect::is_shared(&(start..end)))
}

extern "C" fn departed(start: u64, end: u64, how: Departure, epoch: u64, was_shared: bool) {
    guarded(|| existing().map(|session| session.departed(start..end, how, epoch, was_shared)));
}

extern "C" fn mapped_shared(start: u64, end: u64) {
    guarded(|| existing().map(|session| session.mapped_shared(start..end)));
}

/// Runs after the program's exit handlers and destructors, which may destroy objects.
#[used]
#[cfg_attr(shared_object, unsafe(link_section = ".fini_array"))]
static FINISH: extern "C" fn() = {
    extern "C" fn finish() {
        if let Some(session) = existing() {
            guarded(|| session.finish());
        }
    }
    finish
};
