//! Tags that identify processes, and a way to ask whether the process with a tag is alive.
//!
//! A [robust lock](crate::robust_lock) holds the tag of the process that has it. Each process binds an
//! abstract socket named after its tag, which the kernel frees when the process dies or execs. So
//! anyone can ask whether a holder is alive, without help from any other process.

use super::socket::{Name, Probe};
use super::{Doing, Fd, random};
use softverbs_model::{QpnBlock, Result};

/// Identifies a process. The upper 9 bits are its block of QP numbers, and the rest are random, to tell
/// it from earlier owners of that block.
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

/// This process's tag, and the socket that shows others that it is alive.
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

    /// An unconnected datagram socket, from which the process can send to any name.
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
