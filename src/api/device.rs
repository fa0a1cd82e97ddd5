//! Choosing and opening a device.

use std::fmt;
use std::io::Write;
use std::sync::Arc;

use super::monitor::Monitor;
use super::sys::{Context, Verbs};
use super::{CompletionQueue, Error, Events, Port, ProtectionDomain, Result};
use softverbs_abi::IBV_ATOMIC_NONE;
use softverbs_capi::linked;

/// What stands behind a [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The system's `libibverbs` and `librdmacm`, and an adapter or a driver of the kernel.
    System,
    /// The software device that is linked into this program.
    BuiltIn,
    /// The software device of `softverbs run`, which has taken the place of the system's libraries.
    Preloaded,
}

/// An open RDMA device.
///
/// A clone is the same device. It stays open while anything that was made on it is alive, and has
/// one thread, which sleeps until there is an [event](Device::events) or a connection to see to.
#[derive(Clone)]
pub struct Device(Arc<DeviceInner>);

struct DeviceInner {
    monitor: Monitor,
    context: Arc<Context>,
}

/// The most that a [`Device`] can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub queue_pairs: u32,
    /// Requests in a send queue or a receive queue.
    pub queue_depth: u32,
    /// Buffers in one request.
    pub segments: u32,
    /// Entries of a completion queue.
    pub completion_queue_depth: u32,
    /// Receives in a shared receive queue, or 0 if the device has none.
    pub shared_queue_depth: u32,
    /// Buffers in one receive of a shared receive queue.
    pub shared_queue_segments: u32,
    /// Bytes in a pool or a region.
    pub region_len: u64,
    /// Memory windows.
    pub windows: u32,
    /// Reads and atomics that a queue pair has in progress, in each direction.
    pub read_depth: u8,
    /// Whether it has atomic operations.
    pub has_atomics: bool,
    /// The number of its ports. The first is 1.
    pub ports: u8,
}

impl Device {
    /// The names of the system's devices.
    pub fn list() -> Result<Vec<String>> {
        Context::names(Verbs::system()?)
    }

    /// Opens the system's device with this name, such as `mlx5_0`.
    pub fn open(name: &str) -> Result<Self> {
        Self::new(Context::open(Verbs::system()?, name)?)
    }

    /// Opens the first of the system's devices that has an active port, or else just the first.
    ///
    /// This never takes the built-in device. Under `softverbs run`, the system's devices are that
    /// command's, as they are for any program.
    pub fn system() -> Result<Self> {
        let mut fallback = None;
        for name in Self::list()? {
            match Self::open(&name) {
                Ok(device) if device.active_port().is_some() => return Ok(device),
                opened => _ = fallback.get_or_insert(opened),
            }
        }
        fallback.unwrap_or(Err(Error::NoDevice {
            reason: "the system has none".into(),
        }))
    }

    /// Opens the software device, which needs nothing installed.
    ///
    /// The `SOFTVERBS_*` variables describe it, as they do for `softverbs run`, and it reaches the
    /// programs that run under that command. If this program is one of them, it is that command's
    /// device. For one that a test has to itself, see [`TestDevice`](crate::testing::TestDevice).
    pub fn software() -> Result<Self> {
        if Verbs::is_preloaded() {
            return Self::system();
        }
        let name = linked::first_device().map_err(Error::starting)?;
        Self::new(Context::open(Verbs::BUILT_IN, name)?)
    }

    /// Opens the [system's device](Device::system), or the [software one](Device::software) if the
    /// system has none. It then says so on stderr, and [`Device::backend`] tells too.
    ///
    /// A device that exists and cannot be opened is an error. So is a `libibverbs` that is too old,
    /// since there may be adapters behind it.
    pub fn system_or_software() -> Result<Self> {
        match Self::system() {
            Err(absence @ Error::NoDevice { .. }) => {
                let device = Self::software()?;
                let line = format!("softverbs: using the software device; {absence}\n");
                let _ = std::io::stderr().write_all(line.as_bytes());
                Ok(device)
            }
            opened => opened,
        }
    }

    pub(super) fn new(context: Context) -> Result<Self> {
        let context = Arc::new(context);
        Ok(Self(Arc::new(DeviceInner {
            monitor: Monitor::start(Arc::clone(&context))?,
            context,
        })))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.context.name
    }

    /// What stands behind it. Anything but [`Backend::System`] is softverbs' software device.
    pub fn backend(&self) -> Backend {
        self.0.context.verbs.backend
    }

    /// The most that it can do.
    pub fn limits(&self) -> Limits {
        let (attributes, count) = (&self.0.context.attributes, |int: i32| int.max(0) as u32);
        let read_depth = attributes
            .max_qp_rd_atom
            .min(attributes.max_qp_init_rd_atom);
        Limits {
            queue_pairs: count(attributes.max_qp),
            queue_depth: count(attributes.max_qp_wr),
            segments: count(attributes.max_sge),
            completion_queue_depth: count(attributes.max_cqe),
            shared_queue_depth: count(attributes.max_srq_wr),
            shared_queue_segments: count(attributes.max_srq_sge),
            region_len: attributes.max_mr_size,
            windows: count(attributes.max_mw),
            // To the connection manager, 255 means "as many as can be".
            read_depth: read_depth.clamp(0, 254) as u8,
            has_atomics: attributes.atomic_cap != IBV_ATOMIC_NONE,
            ports: attributes.phys_port_cnt,
        }
    }

    /// The present state of a port. The first is 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        Error::check_positive("port", number, self.limits().ports)?;
        Port::query(self.context(), number)
    }

    pub(super) fn active_port(&self) -> Option<Port> {
        let mut ports = (1..=self.limits().ports).filter_map(|number| self.port(number).ok());
        ports.find(|port| port.is_active)
    }

    /// Makes a protection domain.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// Makes a completion queue. [`CompletionQueue::builder`] has the options.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        CompletionQueue::builder(self).build()
    }

    /// Begins to collect the device's asynchronous events. Nobody has to.
    #[must_use = "it collects only while it is kept"]
    pub fn events(&self) -> Events {
        Events {
            queue: self.0.monitor.subscribe(),
            device: self.clone(),
        }
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(super) fn verbs(&self) -> &'static Verbs {
        self.0.context.verbs
    }

    pub(super) fn monitor(&self) -> &Monitor {
        &self.0.monitor
    }

    /// Refuses `attribute` if it was made on another device.
    pub(super) fn check_owns(&self, attribute: &'static str, owner: &Self) -> Result<()> {
        match Arc::ptr_eq(&self.0, &owner.0) {
            true => Ok(()),
            false => Err(Error::invalid(attribute, "belongs to another device")),
        }
    }
}

/// The name and the back end, for a line in a log.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = match self.backend() {
            Backend::System => "the system's",
            Backend::BuiltIn => "software, built in",
            Backend::Preloaded => "software, preloaded",
        };
        write!(f, "{} ({backend})", self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("backend", &self.backend())
            .finish()
    }
}
