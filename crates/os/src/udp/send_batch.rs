//! Collects datagrams into a batch that one system call sends, with UDP segmentation offload (GSO).

use rustix::io::Errno;

use super::{DatagramBatch, Transmit};
use softverbs_roce::IpUdpHeader;

/// The largest UDP payload over IPv4.
const MAX_LEN: usize = 65_507;
/// The number of segments in one send that every kernel accepts (`UDP_MAX_SEGMENTS`).
pub(super) const MAX_SEGMENTS: usize = 64;

/// Datagrams for one destination, all of the same length but the last.
#[derive(Debug)]
pub struct SendBatch {
    bytes: Box<[u8]>,
    len: usize,
    segment_len: usize,
    envelope: Option<IpUdpHeader>,
}

impl Default for SendBatch {
    fn default() -> Self {
        Self {
            bytes: vec![0; MAX_LEN].into(),
            len: 0,
            segment_len: 0,
            envelope: None,
        }
    }
}

impl SendBatch {
    /// Whether such a datagram can be added to the batch. An empty batch takes any.
    pub fn takes(&self, envelope: &IpUdpHeader, len: usize) -> bool {
        self.envelope.is_none_or(|current| {
            current == *envelope
                && len <= self.segment_len
                && self.len.is_multiple_of(self.segment_len)
                && self.len + len <= MAX_LEN.min(MAX_SEGMENTS * self.segment_len)
        })
    }

    /// Adds a datagram that the batch [takes](Self::takes), unless `fill` fails to write it. The ICRC
    /// is computed by [`Self::flush`].
    pub fn push<E>(
        &mut self,
        envelope: &IpUdpHeader,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        fill(&mut self.bytes[self.len..][..len])?;
        if self.envelope.replace(*envelope).is_none() {
            self.segment_len = len;
        }
        self.len += len;
        Ok(())
    }

    /// Computes the ICRCs, sends the datagrams, and empties the batch. `observe` sees what was sent.
    pub fn flush(
        &mut self,
        socket: &dyn Transmit,
        mut observe: impl FnMut(DatagramBatch),
    ) -> Result<(), Errno> {
        let Some(envelope) = self.envelope.take() else {
            return Ok(());
        };
        let segment_len = self.segment_len;
        let bytes = &mut self.bytes[..std::mem::take(&mut self.len)];
        let mut send = |bytes: &mut [u8]| {
            for (identification, datagram) in (0..).zip(bytes.chunks_mut(segment_len)) {
                let envelope = IpUdpHeader {
                    identification,
                    ..envelope
                };
                envelope.write_icrc(datagram);
            }
            socket.send(&envelope, bytes, segment_len)?;
            observe(DatagramBatch {
                envelope,
                bytes,
                segment_len,
                local_sender: None,
            });
            Ok(())
        };
        if bytes.len() == segment_len || !socket.can_segment() {
            return bytes.chunks_mut(segment_len).try_for_each(send);
        }
        match send(bytes) {
            // Either the route cannot segment, or the datagrams exceed its MTU. If they can be sent one
            // by one, it was the first.
            Err(Errno::IO | Errno::INVAL) => {
                bytes.chunks_mut(segment_len).try_for_each(send)?;
                socket.stop_segmenting();
                Ok(())
            }
            other => other,
        }
    }
}
