//! Locks that survive their holder.
//!
//! A lock in shared memory holds the number of the process that has it. Each process binds an
//! abstract socket named after its number, which the kernel frees when the process dies or execs.
//! So anyone can ask whether a holder lives, with no help from it or from the lock's owner.

use super::socket::{Name, Probe};
use super::{Doing, Fd, random};
use softverbs_model::{QpnBlock, Result};

/// Names a process: its block, and a random number that tells it from the block's earlier owners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessTag(pub u32);

impl ProcessTag {
    pub fn block(self) -> QpnBlock {
        QpnBlock((self.0 >> 23) as u16)
    }

    fn name(self) -> Name {
        Name::new(format_args!("alive/{:08x}", self.0))
    }
}

/// This process as a holder.
#[derive(Debug)]
pub struct ProcessIdentity {
    holder: ProcessTag,
    sign: Fd,
    probe: Probe,
}

impl ProcessIdentity {
    pub fn new(block: QpnBlock) -> Result<Self> {
        let holder = ProcessTag(u32::from(block.0) << 23 | random() as u32 >> 9);
        let sign = holder.name().claim().doing("open a socket")?;
        Ok(Self {
            holder,
            sign,
            probe: Probe::new().doing("open a socket")?,
        })
    }

    #[inline]
    pub fn tag(&self) -> ProcessTag {
        self.holder
    }

    /// A socket that can send a datagram to any name.
    pub fn sender(&self) -> &Fd {
        &self.sign
    }

    /// Whether `holder` can never run another instruction. A stopped process is not dead.
    pub fn is_dead(&self, holder: ProcessTag) -> bool {
        holder != self.holder && !self.probe.is_claimed(&holder.name())
    }

    pub fn probe(&self) -> &Probe {
        &self.probe
    }
}
