//! Protection domains, and the two objects that are little more than a name: thread domains and address
//! handles.

use std::sync::Arc;

use softverbs_model::{AddressVector, Result};

use super::Memory;
use crate::process::context::Context;
use crate::runtime::life::Life;

/// A protection domain, or a parent domain that stands for one.
#[derive(Debug)]
pub struct Pd {
    pub context: Arc<Context>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) number: u32,
    pub(crate) life: Life,
}

impl Pd {
    pub(crate) fn new(memory: &Arc<Memory>, context: &Arc<Context>) -> Result<Arc<Self>> {
        let life = Life::new("PD", vec![memory.quotas.pds.claim(1)?]);
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            memory: Arc::clone(memory),
            number: memory.new_pd_number(),
            life,
        }))
    }

    pub fn parent(&self, threads: Option<&ThreadDomain>) -> Result<Arc<Self>> {
        let mut claims = vec![self.life.claim()?];
        claims.extend(threads.map(|threads| threads.0.claim()).transpose()?);
        let life = Life::new("parent domain", claims);
        Ok(Arc::new(Self {
            context: Arc::clone(&self.context),
            memory: Arc::clone(&self.memory),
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
        let memory = &pd.memory;
        memory.device.adapter.port.check_address(&address)?;
        let claims = vec![pd.life.claim()?, memory.quotas.address_handles.claim(1)?];
        Ok(Self {
            address,
            life: Life::new("address handle", claims),
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.life.end().map(drop)
    }
}
