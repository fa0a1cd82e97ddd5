//! The top of the device: it starts and stops all the layers, creates objects in them, and passes what
//! peers send to the objects that it concerns.

mod dispatch;
mod repair;
mod session;

use std::sync::{Arc, Mutex, Weak};

use softverbs_model::{Result, Settings};
use softverbs_os::lock;

use self::repair::Repairs;
use crate::adapter::Adapter;
use crate::fault::Injector;
use crate::link::udp::Wire;
use crate::link::{Links, shm};
use crate::memory::Memory;
use crate::process::Device;
use crate::qp::Qp;
use crate::queues::Queues;
use crate::runtime::table::ContextTable;
use crate::xrc::Domains;

pub use self::session::Session;

/// One adapter of this process, which can be opened. Making a driver starts nothing.
#[derive(Debug)]
pub struct Driver {
    pub adapter: Arc<Adapter>,
    pub faults: Arc<Injector>,
    running: Mutex<Weak<Running>>,
}

impl Driver {
    /// The drivers of the devices that `settings` describe, with the faults of `settings` armed.
    pub fn all(settings: &Settings) -> Result<Vec<Self>> {
        let driver = |adapter: Arc<Adapter>| Self {
            faults: Injector::new(Arc::clone(&adapter)),
            adapter,
            running: Mutex::default(),
        };
        let all = Vec::from_iter(Adapter::all(settings)?.into_iter().map(driver));
        for fault in &settings.faults.0 {
            // The settings were checked, so a fault that is refused here is meant for another program.
            let _ = Injector::arm_on(all.iter().map(|driver| &*driver.faults), fault);
        }
        Ok(all)
    }

    /// The driver of the first device that `settings` describe.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self::all(settings)?.swap_remove(0))
    }

    /// Opens a context. The first one starts the device.
    pub fn open(&self) -> Result<Session> {
        let mut current = lock(&self.running);
        let running = match current.upgrade() {
            Some(running) => running,
            None => Arc::new(Running(Stack::start(&self.faults)?)),
        };
        *current = Arc::downgrade(&running);
        Session::new(running)
    }

    /// The device, while a context is open.
    pub fn device(&self) -> Option<Arc<Device>> {
        let running = lock(&self.running).upgrade()?;
        Some(Arc::clone(&running.0.device))
    }
}

/// Keeps the device running. Each open context holds a reference.
#[derive(Debug)]
struct Running(Arc<Stack>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// The state of each layer of a device that has been started.
#[derive(Debug)]
struct Stack {
    this: Weak<Self>,
    device: Arc<Device>,
    memory: Arc<Memory>,
    queues: Arc<Queues>,
    links: Arc<Links>,
    qps: Arc<ContextTable<Qp>>,
    domains: Arc<Domains>,
    repairs: Mutex<Repairs>,
}

impl Stack {
    fn start(faults: &Arc<Injector>) -> Result<Arc<Self>> {
        let wire = Wire::new(&faults.adapter.settings)?;
        let (block, listener) = shm::claim_block()?;
        let device = Device::start(faults, block)?;
        let stack = Arc::new_cyclic(|this: &Weak<Self>| {
            let links = Links::new(device, wire, this.clone());
            let device = Arc::clone(&links.device);
            let qps = Arc::new(ContextTable::new("QPs", device.limits().max_qp));
            Self {
                this: this.clone(),
                memory: Memory::new(&device),
                queues: Arc::new(Queues::new(device.limits())),
                domains: Arc::new(Domains::new(&links, &qps)),
                repairs: Mutex::default(),
                device,
                links,
                qps,
            }
        });
        stack.links.open(listener)?;
        faults.note_start(&(Arc::clone(&stack) as _))?;
        Ok(stack)
    }

    fn stop(&self) {
        self.device.engine.stop();
        self.device.faults.note_stop(self);
        self.device.meter.stop();
        self.links.close();
    }
}
