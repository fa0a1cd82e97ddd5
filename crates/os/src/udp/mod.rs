//! UDP sockets that move datagrams in batches, a port that many processes share, and Unix sockets that
//! take their place within a host.

pub mod local;
mod member;
mod member_table;
mod send_batch;
mod socket;
mod steering;
#[cfg(test)]
mod tests;

use std::fmt::Debug;
use std::os::fd::AsFd;

pub use member::PortMember;
pub use send_batch::SendBatch;
pub use socket::{DatagramBatch, ReceiveBuffer, Socket};
use softverbs_roce::IpUdpHeader;
pub use steering::Addressee;

/// A socket that sends batches of datagrams.
pub trait Transmit: Debug + Send + Sync {
    /// Sends `bytes` as datagrams of `segment_len`, and a last one of what remains.
    fn send(
        &self,
        envelope: &IpUdpHeader,
        bytes: &[u8],
        segment_len: usize,
    ) -> rustix::io::Result<()>;

    /// Whether one call can send several datagrams.
    fn can_segment(&self) -> bool {
        true
    }

    /// Notes that the kernel has refused such a call.
    fn stop_segmenting(&self) {}
}

/// A socket that receives batches of datagrams.
pub trait Receive: AsFd + Debug + Send + Sync {
    /// The next batch, if one is waiting.
    fn receive<'a>(&self, receive_buffer: &'a mut ReceiveBuffer) -> Option<DatagramBatch<'a>>;
}
