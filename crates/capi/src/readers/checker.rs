//! Joins the checker to this process: to the tap, the objects, the hooks, and the exit.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Acquire;

use crate::soft::device_checker;
use crate::support::guard::preserving_errno;
use crate::support::per_process::PerProcess;
use softverbs_model::{Error, Result};
use softverbs_observe::check::options::Options;
use softverbs_observe::check::{CheckSession, DeviceInspector, EPOCH};
use softverbs_os::pagemap::DepartedPages;
use softverbs_os::{inspect, trace};

/// The options of the process's checker, and how it asks about devices. They are set if it is on.
static SETUP: OnceLock<(Options, &'static dyn DeviceInspector)> = OnceLock::new();
static SESSION: PerProcess<CheckSession> = PerProcess::new();

/// Turns the checker on if the environment asks for it, and returns whether it does.
pub fn start(inspector: &'static dyn DeviceInspector) -> Result<bool> {
    let read = || Options::from_variables(|name| std::env::var_os(name));
    let Some(options) = inspect::uncancelled(read).map_err(Error::Setting)? else {
        return Ok(false);
    };
    SETUP.get_or_init(|| (options, inspector));
    enter_checker(|| _ = session());
    listen();
    Ok(true)
}

/// This process's session, if the checker is on. A forked child makes its own at its first verbs call.
fn session() -> Option<&'static CheckSession> {
    let (options, inspector) = SETUP.get()?;
    Some(SESSION.get_or_init(|parent| CheckSession::new(options, *inspector, parent)))
}

/// Runs `body` as a part of the checker, which must not change the program's `errno`.
fn enter_checker<T: Default>(body: impl FnOnce() -> T) -> T {
    preserving_errno(|| CheckSession::enter(body))
}

/// Sends each event to the checker of its device, or else to the process's.
pub fn listen() {
    trace::listen(|event| {
        enter_checker(|| {
            if let Some(is_explained) = device_checker::observe(event) {
                return is_explained;
            }
            session().is_some_and(|session| session.observe(event))
        })
    });
}

/// Grows with each object that the checker hears of.
pub fn epoch() -> u64 {
    EPOCH.load(Acquire)
}

pub fn departed(all: Vec<DepartedPages>, epoch: u64) {
    if let Some(session) = SESSION.get().filter(|_| !all.is_empty()) {
        enter_checker(|| session.pages_departed(&all, epoch));
    }
}

pub fn returned(pages: Range<u64>) {
    if let Some(session) = SESSION.get() {
        enter_checker(|| session.pages_returned(pages));
    }
}

/// Reports leaks and writes the summary. The shared object calls it as the process exits.
pub extern "C" fn finish_checking() {
    if let Some(session) = SESSION.get() {
        enter_checker(|| session.finish());
    }
}
