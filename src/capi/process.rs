//! What the library knows in this process. It is made at the first verbs call, and made again in a
//! forked child, which leaves its parent's untouched: any lock in that may be held for ever.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};

use super::cm::Library;
use super::objects::Registry;
use crate::device::Adapter;
use crate::model::settings::LOG;
use crate::model::trace::Event;
use crate::model::{Error, Result, Settings};
use crate::os::log::{self, Log};
use crate::os::{Generation, lock, trace};

pub struct Process {
    generation: Generation,
    pub parent: Option<&'static Process>,
    pub objects: Mutex<Registry>,
    pub cm: Mutex<Option<&'static Library>>,
    adapter: Mutex<Option<Arc<Adapter>>>,
    log: Log,
}

impl Process {
    pub fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(null_mut());
        loop {
            let known = CURRENT.load(Acquire);
            // SAFETY: it is null, or was leaked below.
            let parent = unsafe { known.as_ref() };
            if let Some(process) = parent.filter(|process| process.generation.is_current()) {
                return process;
            }
            let level = std::env::var(LOG).ok().and_then(|level| level.parse().ok());
            let new = Box::leak(Box::new(Self {
                generation: Generation::current(),
                parent,
                objects: Mutex::default(),
                cm: Mutex::default(),
                adapter: Mutex::default(),
                log: Log::new(level.unwrap_or_default()),
            }));
            // If another thread was first, these few bytes stay unused.
            let _ = CURRENT.compare_exchange(known, new, AcqRel, Acquire);
        }
    }

    /// Logs why the C function `function` fails.
    pub fn report(&self, function: &'static str, error: &Error) {
        if !matches!(error, Error::Expected(_))
            && !trace::emit(|| Event::Refused { function, error })
        {
            self.log.warn(
                log::kind((function, error.kind())),
                format_args!("{function}: {error}"),
            );
        }
    }
}

/// The device that the environment describes.
pub fn adapter() -> Result<Arc<Adapter>> {
    let mut adapter = lock(&Process::current().adapter);
    if adapter.is_none() {
        super::checker::start(&Process::current().log)?;
    }
    let made = match adapter.take() {
        Some(made) => made,
        None => Adapter::new(&Settings::from_variables(|name| std::env::var_os(name))?)?,
    };
    // Not a `Once`, which a fork could catch half done.
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, AcqRel) {
        // SAFETY: the handler is a function of this library, which is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    Ok(Arc::clone(adapter.insert(made)))
}

/// Counts the traffic of a program that does not close the device.
extern "C" fn at_exit() {
    // A signal handler may have called `exit` while its thread held the lock.
    let adapter = Process::current()
        .adapter
        .try_lock()
        .ok()
        .and_then(|adapter| adapter.clone());
    if let Some(device) = adapter.and_then(|adapter| adapter.device()) {
        device.meter.enter();
    }
}
