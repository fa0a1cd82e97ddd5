//! The addresses of UD datagrams: destinations, and the origins of received ones.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::{Endpoint, QueuePair};
use crate::api::sys::{Owned, check_ptr};
use crate::api::transport::Ud;
use crate::api::work::KeepAlive;
use crate::api::{ProtectionDomain, Result};
use softverbs_abi::*;
use softverbs_model::grh::{self, Grh};

/// A queue pair that datagrams can be [sent to](crate::Request::send_to).
///
/// It holds an address handle, which is slow to create, so keep it. Every queue pair of the same
/// protection domain and port can use it.
#[derive(Clone)]
pub struct Destination {
    handle: Arc<Owned<ibv_ah, ProtectionDomain>>,
    number: u32,
    qkey: u32,
}

impl Destination {
    /// Returns the `ud` member of a WR for a QP of `pd`, and the address handle to keep alive.
    #[inline]
    pub(super) fn to_c(&self, pd: &ProtectionDomain) -> Result<(ibv_send_wr_ud, KeepAlive)> {
        pd.check_owns("the destination", self.handle.parents())?;
        let ud = ibv_send_wr_ud {
            ah: self.handle.as_ptr(),
            remote_qpn: self.number,
            remote_qkey: self.qkey,
        };
        Ok((ud, Arc::clone(&self.handle) as _))
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Destination")
            .field("number", &self.number)
            .finish_non_exhaustive()
    }
}

/// The sender of a datagram, from its completion and its global route header.
#[derive(Clone, Copy)]
pub struct Origin {
    header: [u8; grh::LEN],
    number: u32,
    lid: u16,
    service_level: u8,
    path_bits: u8,
    has_header: bool,
}

impl Origin {
    #[inline]
    pub(in crate::api) fn new(wc: &ibv_wc, header: [u8; grh::LEN]) -> Self {
        Self {
            header,
            number: wc.src_qp,
            lid: wc.slid,
            service_level: wc.sl,
            path_bits: wc.dlid_path_bits,
            has_header: wc.wc_flags & IBV_WC_GRH != 0,
        }
    }

    /// The number of the sender's queue pair.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The LID of the sender's port, which is meaningful only on InfiniBand.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The sender's GID, if the datagram had a GRH. On Ethernet it always has one.
    pub fn gid(&self) -> Option<Ipv6Addr> {
        let header = self.header()?;
        // Soft-RoCE leaves the IPv4 checksum unset in loopback, so `Grh::decode` refuses its
        // header.
        let unchecked = Ipv4Addr::new(header[32], header[33], header[34], header[35]);
        let decoded = Grh::decode(header).map(|grh| grh.source.0.into());
        decoded.or((header[20] >> 4 == 4).then(|| unchecked.to_ipv6_mapped()))
    }

    /// The global route header as the device gave it, if there was one. Over IPv4, its last 20
    /// bytes are the IP header, and the others are undefined.
    pub fn header(&self) -> Option<&[u8; 40]> {
        self.has_header.then_some(&self.header)
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Origin")
            .field("number", &self.number)
            .field("lid", &self.lid)
            .field("gid", &self.gid())
            .finish()
    }
}

impl QueuePair<Ud> {
    /// Creates the destination for the queue pair that `peer` describes.
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination> {
        let (pd, mut path) = (self.inner.pd(), peer.path_from::<Ud>(&self.inner)?);
        let qkey = peer.qkey().unwrap_or(self.inner.options.qkey);
        // SAFETY: the PD is live, and the handle has just been created on it.
        unsafe {
            let handle = (pd.device().verbs().ibv_create_ah)(pd.as_ptr(), &mut path);
            self.wrap_handle("ibv_create_ah", handle, peer.number(), qkey)
        }
    }

    /// Creates the destination for a reply. The sender must use this queue pair's Q_Key.
    pub fn reply_to(&self, origin: &Origin) -> Result<Destination> {
        #[repr(align(8))]
        struct Aligned([u8; grh::LEN]);
        let (pd, mut header) = (self.inner.pd(), Aligned(origin.header));
        let mut wc = ibv_wc {
            src_qp: origin.number,
            wc_flags: if origin.has_header { IBV_WC_GRH } else { 0 },
            slid: origin.lid,
            sl: origin.service_level,
            dlid_path_bits: origin.path_bits,
            ..Zero::ZERO
        };
        let (create, port) = (
            pd.device().verbs().ibv_create_ah_from_wc,
            self.inner.port.number,
        );
        // SAFETY: the PD is live, `header` is a whole and aligned GRH, and the handle has just been
        // created on that PD.
        unsafe {
            let handle = create(pd.as_ptr(), &mut wc, header.0.as_mut_ptr().cast(), port);
            self.wrap_handle(
                "ibv_create_ah_from_wc",
                handle,
                origin.number,
                self.inner.options.qkey,
            )
        }
    }

    /// # Safety
    /// `handle` must be what `function` has just returned for this QP's PD.
    unsafe fn wrap_handle(
        &self,
        function: &'static str,
        handle: *mut ibv_ah,
        number: u32,
        qkey: u32,
    ) -> Result<Destination> {
        let (handle, pd) = (check_ptr(function, handle)?, self.inner.pd());
        // SAFETY: the caller guarantees a new handle of `pd`, which `Owned` holds.
        let handle = unsafe { Owned::new(handle, pd.device().verbs().ibv_destroy_ah, pd.clone()) };
        Ok(Destination {
            handle: Arc::new(handle),
            number,
            qkey,
        })
    }
}
