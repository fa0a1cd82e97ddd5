//! Memory on the adapter, which a program reaches only by copying and through regions.

use std::sync::Arc;

use softverbs_model::profile::require;
use softverbs_model::{Access, Backing, Error, MemoryProblem, Result};
use softverbs_os::sharing::SharedAllocation;
use softverbs_os::span::{Span, SpanList};

use super::Memory;
use super::domain::Pd;
use super::region::Mr;
use crate::process::context::Context;
use crate::runtime::life::Life;

/// Copies go in words of this size, as on ConnectX.
const WORD: u64 = 4;

#[derive(Debug)]
pub struct DeviceMemory {
    pub context: Arc<Context>,
    allocation: SharedAllocation,
    len: u64,
    life: Life,
}

impl DeviceMemory {
    pub(crate) fn new(memory: &Arc<Memory>, context: &Arc<Context>, len: usize) -> Result<Self> {
        require!(memory.device.limits().max_dm_size > 0, "device memory")?;
        Error::check_range(
            "the length",
            i64::try_from(len).unwrap_or(i64::MAX),
            1,
            memory.device.limits().max_dm_size,
        )?;
        let life = Life::new(
            "device memory",
            vec![memory.quotas.device_memory.claim(len as u32)?],
        );
        memory.begin_sharing();
        Ok(Self {
            context: Arc::clone(context),

            allocation: SharedAllocation::new(memory.this.clone(), &memory.device.pages, len)?,
            len: len as u64,
            life,
        })
    }

    fn check(&self, offset: u64, len: usize) -> Result<()> {
        match offset.checked_add(len as u64) {
            Some(end) if end <= self.len => Ok(()),
            _ => Err(Error::BadMemory {
                address: offset,
                problem: MemoryProblem::Outside,
            }),
        }
    }

    /// Calls `copy` with `len` bytes at `offset`: to read, or if `W` to write.
    pub fn copy<const W: bool>(
        &self,
        offset: u64,
        len: usize,
        copy: impl FnOnce(SpanList<'_, W>),
    ) -> Result<()> {
        self.check(offset, len)?;
        if !(offset | len as u64).is_multiple_of(WORD) {
            return Err(Error::Invalid(
                "the offset and length of a copy must be multiples of 4",
            ));
        }
        copy(
            Span::of_words(self.allocation.words())
                .bytes()
                .split(offset as usize)
                .1
                .split(len)
                .0,
        );
        Ok(())
    }

    pub fn register(&self, pd: &Pd, offset: u64, len: usize, access: Access) -> Result<Mr> {
        self.context.check_same(&pd.context)?;
        if !access.contains(Access::ZERO_BASED) || access.contains(Access::ON_DEMAND) {
            return Err(Error::Invalid(
                "a region of device memory must be zero-based, and not on demand",
            ));
        }
        self.check(offset, len)
            .map_err(|_| Error::Invalid("the region reaches outside the device memory"))?;
        let address = self.allocation.words().as_ptr().expose_provenance() as u64 + offset;
        Mr::new(
            pd,
            access,
            (0, len as u64, Backing::Pages(address)),
            None,
            Some(self.life.claim()?),
        )
        .inspect(|region| region.share(&self.allocation.lease))
    }

    pub fn destroy(&self) -> Result<()> {
        self.life.end().map(drop)
    }
}
