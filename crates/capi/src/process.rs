//! What the library knows in this process. It is made at the first verbs call, and made again in a
//! forked child, which leaves its parent's untouched: any lock in that may be held for ever.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use super::cm::ChannelTable;
use super::listed::VerbsDevice;
use super::objects::ObjectTable;
use softverbs_abi::ibv_device;
use softverbs_device::Adapter;
use softverbs_model::settings::{FAULT, LOG};
use softverbs_model::trace::TraceEvent;
use softverbs_model::{Error, Result, Settings};
use softverbs_os::log::{self, Log};
use softverbs_os::{ForkGeneration, inspect, lock, trace};

/// The id of the last process that made its devices.
static LISTED_BY: AtomicU32 = AtomicU32::new(0);

pub struct Process {
    generation: ForkGeneration,
    parent: Option<&'static Process>,
    pub objects: Mutex<ObjectTable>,
    pub cm_channels: Mutex<ChannelTable>,
    devices: OnceLock<Vec<VerbsDevice>>,
    /// Held while the devices are made.
    starting: Mutex<()>,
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
                generation: ForkGeneration::current(),
                parent,
                objects: Mutex::default(),
                cm_channels: Mutex::default(),
                devices: OnceLock::new(),
                starting: Mutex::default(),
                log: Log::new(level.unwrap_or_default()),
            }));
            // If another thread was first, these few bytes stay unused.
            let _ = CURRENT.compare_exchange(known, new, AcqRel, Acquire);
        }
    }

    /// Why an object is not in this process's `table`: one that it was forked from `has` it, or
    /// nobody does. A table that was locked at the fork cannot be read, and may have it.
    pub fn why_missing<T>(
        &self,
        name: &'static str,
        table: fn(&Self) -> &Mutex<T>,
        has: impl Fn(&T) -> bool,
    ) -> Error {
        let mut ancestors = std::iter::successors(self.parent, |process| process.parent);
        match ancestors.any(|ancestor| table(ancestor).try_lock().map_or(true, |old| has(&old))) {
            true => Error::Inherited,
            false => Error::NotLive(name),
        }
    }

    /// Logs why the C function `function` fails. A Rust program gets that in its error instead.
    pub fn report(&self, function: &'static str, error: &Error) {
        let is_linked_in = softverbs_os::program::is_linked_in();
        if is_linked_in {
            super::linked::remember_failure(function, error);
        }
        if !matches!(error, Error::Expected(_))
            && !trace::emit(|| TraceEvent::CallFailed { function, error })
            && !is_linked_in
        {
            self.log.warn(
                log::kind((function, error.dedup_key())),
                format_args!("{function}: {error}"),
            );
        }
    }
}

/// The devices that the environment describes. There is at least one.
pub fn devices() -> Result<&'static [VerbsDevice]> {
    let process = Process::current();
    let _starting = lock(&process.starting);
    if let Some(devices) = process.devices.get() {
        return Ok(devices);
    }
    super::hooks::attach();
    super::checker::start(&process.log)?;
    let settings =
        inspect::uncancelled(|| Settings::from_variables(|name| std::env::var_os(name)))?;
    let verbs_device = Adapter::all(&settings)?.into_iter().enumerate();
    let verbs_device = verbs_device.map(|(place, adapter)| VerbsDevice::new(adapter, place));
    LISTED_BY.store(std::process::id(), Relaxed);
    // Not a `Once`, which a fork could catch half done.
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, AcqRel) {
        // SAFETY: the handler is a function of this library, which is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    Ok(process.devices.get_or_init(|| verbs_device.collect()))
}

/// The devices, as far as faults need them: they are not made early for nothing.
pub fn devices_with_faults() -> &'static [VerbsDevice] {
    match Process::current().devices.get() {
        Some(devices) => devices,
        None if std::env::var_os(FAULT).is_some() => devices().unwrap_or_default(),
        None => &[],
    }
}

/// The device in the place of `device`, which an ancestor listed. The pointer is not followed: it
/// may have been read from what is not a context.
pub fn successor(device: *mut ibv_device) -> Result<&'static VerbsDevice> {
    let place_in = |process: &Process| {
        let devices = process.devices.get()?;
        devices
            .iter()
            .position(|verbs_device| verbs_device.to_c() == device)
    };
    let mut line = std::iter::successors(Some(Process::current()), |process| process.parent);
    let place = line.find_map(place_in).ok_or(Error::Inherited)?;
    devices()?.get(place).ok_or(Error::Inherited)
}

/// The first device that the environment describes.
pub fn adapter() -> Result<Arc<Adapter>> {
    Ok(Arc::clone(&devices()?[0].adapter))
}

/// Counts the traffic of a program that does not close its devices.
extern "C" fn at_exit() {
    // A child may lack pages of its parent's heap, so one that has no devices reads none of it.
    if LISTED_BY.load(Relaxed) != std::process::id() {
        return;
    }
    for verbs_device in Process::current().devices.get().into_iter().flatten() {
        if let Some(device) = verbs_device.adapter.device() {
            device.meter.enter();
        }
    }
}
