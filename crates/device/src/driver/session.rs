//! An open context, and the creation of the objects that need a layer's state.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use softverbs_model::Result;
use softverbs_os::lock;

use super::{Running, Stack};
use crate::cm::Manager;
use crate::memory::device_memory::DeviceMemory;
use crate::memory::domain::Pd;
use crate::process::context::Context;
use crate::qp::{Qp, QpOptions};
use crate::queues::cq::{Cq, CqOptions};
use crate::queues::srq::{Srq, SrqSize};
use crate::xrc::{Opening, Xrcd};

/// What `ibv_open_device` gives a program.
#[derive(Debug)]
pub struct Session {
    pub context: Arc<Context>,
    stack: Arc<Stack>,
    running: Mutex<Option<Arc<Running>>>,
}

impl Session {
    pub(super) fn new(running: Arc<Running>) -> Result<Self> {
        let stack = Arc::clone(&running.0);
        Ok(Self {
            context: Context::new(&stack.device)?,
            stack,
            running: Mutex::new(Some(running)),
        })
    }

    /// Closes the context. `destroy_objects` destroys the objects that are left, which then waits for no
    /// event to be acknowledged. The last context stops the device.
    pub fn close(&self, destroy_objects: impl FnOnce()) {
        let _running = lock(&self.running).take();
        self.context.close();
        destroy_objects();
    }

    pub fn alloc_pd(&self) -> Result<Arc<Pd>> {
        Pd::new(&self.stack.memory, &self.context)
    }

    pub fn alloc_device_memory(&self, len: usize) -> Result<DeviceMemory> {
        DeviceMemory::new(&self.stack.memory, &self.context, len)
    }

    pub fn create_cq(&self, options: CqOptions<'_>) -> Result<Arc<Cq>> {
        Cq::new(&self.stack.queues, &self.context, options)
    }

    pub fn create_srq(&self, pd: &Pd, size: SrqSize) -> Result<Arc<Srq>> {
        self.context.check_same(&pd.context)?;
        Srq::new(&self.stack.queues, pd, size)
    }

    pub fn create_xrc_srq(
        &self,
        pd: &Pd,
        size: SrqSize,
        xrcd: &Xrcd,
        cq: &Arc<Cq>,
    ) -> Result<Arc<Srq>> {
        self.context.check_same(&pd.context)?;
        let domain = (xrcd.id(), xrcd.life.claim()?);
        Srq::new_xrc(&self.stack.queues, pd, size, domain, cq)
    }

    pub fn create_qp(&self, pd: &Pd, options: QpOptions<'_>) -> Result<Arc<Qp>> {
        self.context.check_same(&pd.context)?;
        Qp::new(&self.stack.links, &self.stack.qps, pd, options)
    }

    /// Opens the XRC domain of `file`. Without a file it makes one that no other process can open.
    pub fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, opening: Opening) -> Result<Arc<Xrcd>> {
        Xrcd::open(&self.stack.domains, &self.context, file, opening)
    }

    /// Starts the one connection manager that a device can have.
    pub fn start_cm(&self) -> Arc<Manager> {
        Manager::start(&self.stack.links)
    }

    #[cfg(test)]
    pub(crate) fn links(&self) -> &Arc<crate::link::Links> {
        &self.stack.links
    }
}
