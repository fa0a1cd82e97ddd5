//! Tags that identify processes, and a way to ask whether the process with a tag is alive.
//!
//! A [robust lock](crate::robust_lock) holds the tag of the process that has it. Each process binds an
//! abstract socket named after its tag, which the kernel frees when the process dies or execs. So
//! anyone can ask whether a holder is alive, without help from any other process.

use super::socket::{NameProbe, SocketName};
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

    fn name(self) -> SocketName {
        SocketName::new(format_args!("alive/{:08x}", self.0))
    }
}

/// This process's tag, and the socket that shows others that it is alive.
#[derive(Debug)]
pub struct ProcessIdentity {
    tag: ProcessTag,
    bound_socket: Fd,
    probe: NameProbe,
}

impl ProcessIdentity {
    pub fn new(block: QpnBlock) -> Result<Self> {
        let tag = ProcessTag(u32::from(block.0) << 23 | random() as u32 >> 9);
        let bound_socket = tag.name().claim().doing("open a socket")?;
        Ok(Self {
            tag,
            bound_socket,
            probe: NameProbe::new().doing("open a socket")?,
        })
    }

    #[inline]
    pub fn tag(&self) -> ProcessTag {
        self.tag
    }

    /// An unconnected datagram socket, from which the process can send to any name.
    pub fn sender(&self) -> &Fd {
        &self.bound_socket
    }

    /// Whether the process with this tag has died or called `exec`. A stopped process is not dead.
    pub fn is_dead(&self, tag: ProcessTag) -> bool {
        tag != self.tag && !self.probe.is_claimed(&tag.name())
    }

    pub fn probe(&self) -> &NameProbe {
        &self.probe
    }
}
