//! Gathers datagrams into a run that one system call sends.

use rustix::io::Errno;

use super::{Batch, Transmit};
use softverbs_roce::IpUdpHeader;

/// The most that one UDP send takes over IPv4, and the most segments that every kernel takes.
const MAX_LEN: usize = 65_507;
pub(super) const MAX_SEGMENTS: usize = 64;

/// Datagrams for one destination, all of the same length but the last.
#[derive(Debug)]
pub struct Outbox {
    bytes: Box<[u8]>,
    len: usize,
    segment_len: usize,
    envelope: Option<IpUdpHeader>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            bytes: vec![0; MAX_LEN].into(),
            len: 0,
            segment_len: 0,
            envelope: None,
        }
    }
}

impl Outbox {
    /// Whether such a datagram can join the run. An empty outbox takes any.
    pub fn takes(&self, envelope: &IpUdpHeader, len: usize) -> bool {
        self.envelope.is_none_or(|current| {
            current == *envelope
                && len <= self.segment_len
                && self.len.is_multiple_of(self.segment_len)
                && self.len + len <= MAX_LEN.min(MAX_SEGMENTS * self.segment_len)
        })
    }

    /// Adds a datagram that the outbox [takes](Self::takes), unless `fill` fails to write it. Its
    /// ICRC is left for later.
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

    /// Seals and sends the run, showing `observe` what goes out, and is then empty.
    pub fn flush(
        &mut self,
        socket: &dyn Transmit,
        mut observe: impl FnMut(Batch),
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
            observe(Batch {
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
            // The route cannot segment, or the datagrams are too long for it: one by one tells.
            Err(Errno::IO | Errno::INVAL) => {
                bytes.chunks_mut(segment_len).try_for_each(send)?;
                socket.stop_segmenting();
                Ok(())
            }
            other => other,
        }
    }
}
