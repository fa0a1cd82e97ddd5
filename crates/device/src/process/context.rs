//! An open device, and the objects that are little more than a name: domains and address handles.

use std::sync::{Arc, Mutex};

use softverbs_model::{AddressVector, Error, Result};
use softverbs_os::lock;

use super::Device;
use crate::adapter::Session;
use crate::runtime::events::{AsyncEvents, EventSource};
use crate::runtime::life::Life;

#[derive(Debug)]
pub struct Context {
    pub device: Arc<Device>,
    pub events: AsyncEvents,
    session: Mutex<Option<Arc<Session>>>,
}

impl Context {
    pub(crate) fn new(session: Arc<Session>) -> Result<Arc<Self>> {
        let device = Arc::clone(&session.0);
        Ok(Arc::new(Self {
            device,
            events: AsyncEvents::new()?,
            session: Mutex::new(Some(session)),
        }))
    }

    /// Closes it. `destroy_objects` destroys those that are left, which then waits for no
    /// acknowledgement. The last context stops the device.
    pub fn close(&self, destroy_objects: impl FnOnce()) {
        let _session = lock(&self.session).take();
        destroy_objects();
    }

    /// Ends the events of an object that is being destroyed.
    pub(crate) fn retire(&self, source: &Arc<EventSource>, what: &str) {
        self.events.withdraw(source);
        if lock(&self.session).is_some() {
            source.wait_for_acknowledgements(what, &self.device);
        }
    }

    /// Objects that work together must come from one context.
    pub fn check_same(&self, other: &Self) -> Result<()> {
        match std::ptr::eq(self, other) {
            true => Ok(()),
            false => Err(Error::Invalid("the objects belong to different contexts")),
        }
    }
}

/// A protection domain, or a parent domain that stands for one.
#[derive(Debug)]
pub struct Pd {
    pub context: Arc<Context>,
    pub(crate) number: u32,
    pub(crate) life: Life,
}

impl Pd {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let life = Life::new("PD", vec![context.device.quotas.pds.claim(1)?]);
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            number: context.device.new_pd_number(),
            life,
        }))
    }

    pub fn parent(&self, threads: Option<&ThreadDomain>) -> Result<Arc<Self>> {
        let mut claims = vec![self.life.claim()?];
        claims.extend(threads.map(|threads| threads.0.claim()).transpose()?);
        let life = Life::new("parent domain", claims);
        Ok(Arc::new(Self {
            context: Arc::clone(&self.context),
            number: self.number,
            life,
        }))
    }

    pub fn destroy(&self) -> Result<()> {
        self.life.end().map(drop)
    }
}

/// A program's promise to use some objects from one thread. Our locks stay, uncontended.
#[derive(Debug)]
pub struct ThreadDomain(Life);

impl ThreadDomain {
    pub fn new() -> Self {
        Self(Life::new("thread domain", Vec::new()))
    }

    pub fn destroy(&self) -> Result<()> {
        self.0.end().map(drop)
    }
}

#[derive(Debug)]
pub struct AddressHandle {
    pub address: AddressVector,
    life: Life,
}

impl AddressHandle {
    pub fn new(pd: &Pd, address: AddressVector) -> Result<Self> {
        let device = &pd.context.device;
        device.adapter.port.check_address(&address)?;
        let claims = vec![pd.life.claim()?, device.quotas.address_handles.claim(1)?];
        Ok(Self {
            address,
            life: Life::new("address handle", claims),
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.life.end().map(drop)
    }
}
