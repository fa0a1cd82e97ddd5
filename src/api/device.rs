//! Choosing and opening a device.

use std::fmt;
use std::io::Write;
use std::sync::Arc;

use super::monitor::Monitor;
use super::sys::{Context, Verbs};
use super::{CompletionQueue, Error, Events, Port, ProtectionDomain, Result};
use softverbs_abi::IBV_ATOMIC_NONE;
use softverbs_capi::linked;

/// The implementation that a [`Device`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The system's `libibverbs` and `librdmacm`, with an adapter or a kernel driver such as
    /// Soft-RoCE.
    System,
    /// The software device that is linked into this program.
    BuiltIn,
    /// The software device of `softverbs run`, which has taken the place of the system's libraries.
    Preloaded,
}

/// An open RDMA device.
///
/// A clone refers to the same device, which stays open while any object that was created on it is
/// alive. Each open device has one background thread, which handles [asynchronous
/// events](Device::events) and the connection manager's events.
#[derive(Clone)]
pub struct Device(Arc<DeviceInner>);

struct DeviceInner {
    monitor: Monitor,
    context: Arc<Context>,
}

/// The limits of a [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Limits {
    /// The most queue pairs.
    pub queue_pairs: u32,
    /// The most requests in a send queue or a receive queue.
    pub queue_depth: u32,
    /// The most buffers (SGEs) in one request.
    pub segments: u32,
    /// The most CQEs in a completion queue.
    pub completion_queue_depth: u32,
    /// The most receives in a shared receive queue, or 0 if the device has no such queues.
    pub shared_queue_depth: u32,
    /// The most buffers in one receive of a shared receive queue.
    pub shared_queue_segments: u32,
    /// The most bytes in a pool or a region.
    pub region_len: u64,
    /// The most memory windows.
    pub windows: u32,
    /// The most reads and atomics that a queue pair can have outstanding, in each direction.
    pub read_depth: u8,
    /// Whether the device has atomic operations.
    pub has_atomics: bool,
    /// The number of ports. They are numbered from 1.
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
    /// This never opens the built-in device. Under `softverbs run`, the system's devices are those
    /// of that command, as they are for any program.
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
    /// The `SOFTVERBS_*` variables configure it, as they do for `softverbs run`, and it can talk to
    /// programs that run under that command. If this program itself runs under it, this opens that
    /// command's device. For a device that one test has to itself, see
    /// [`TestDevice`](crate::testing::TestDevice).
    pub fn software() -> Result<Self> {
        if Verbs::is_preloaded() {
            return Self::system();
        }
        let name = linked::first_device().map_err(Error::starting)?;
        Self::new(Context::open(Verbs::BUILT_IN, name)?)
    }

    /// Opens the [system's device](Device::system), or the [software device](Device::software) if
    /// the system has none. In that case it prints a line on stderr. [`Device::backend`] tells
    /// which it opened.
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

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.context.name
    }

    /// The implementation that the device runs on. Anything but [`Backend::System`] is softverbs'
    /// software device.
    pub fn backend(&self) -> Backend {
        self.0.context.verbs.backend
    }

    /// The device's limits.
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
            // librdmacm takes 255 (`RDMA_MAX_RESP_RES`) to mean the device's maximum.
            read_depth: read_depth.clamp(0, 254) as u8,
            has_atomics: attributes.atomic_cap != IBV_ATOMIC_NONE,
            ports: attributes.phys_port_cnt,
        }
    }

    /// Queries a port. Ports are numbered from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        Error::check_positive("port", number, self.limits().ports)?;
        Port::query(self.context(), number)
    }

    pub(super) fn active_port(&self) -> Option<Port> {
        let mut ports = (1..=self.limits().ports).filter_map(|number| self.port(number).ok());
        ports.find(|port| port.is_active)
    }

    /// Allocates a protection domain.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// Creates a completion queue. [`CompletionQueue::builder`] has the options.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        CompletionQueue::builder(self).build()
    }

    /// Subscribes to the device's asynchronous events. They are acknowledged whether or not the
    /// program subscribes.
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

    /// Returns an error that names `attribute`, unless `owner` is this device.
    pub(super) fn check_owns(&self, attribute: &'static str, owner: &Self) -> Result<()> {
        match Arc::ptr_eq(&self.0, &owner.0) {
            true => Ok(()),
            false => Err(Error::invalid(attribute, "belongs to another device")),
        }
    }
}

/// Shows the name and the back end.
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
