//! Ports, and the choice of the GID to send from.

use std::net::Ipv6Addr;

use super::sys::{Context, check_status};
use super::{Error, Result};
use softverbs_abi::*;

/// The kind of network that a [`Port`] is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand fabric, on which a LID is an address.
    InfiniBand,
    /// An Ethernet, on which a GID is an IP address.
    Ethernet,
}

/// A port, as it was when [`Device::port`](crate::Device::port) was called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Port {
    /// The port's number, from 1.
    pub number: u8,
    /// Whether the port can carry traffic.
    pub is_active: bool,
    /// The kind of network that the port is on.
    pub link_layer: LinkLayer,
    /// The port's LID, or 0 on Ethernet.
    pub lid: u16,
    /// The active MTU in bytes, which is also the length of the longest datagram.
    pub mtu: u32,
    /// The length of the longest message, in bytes.
    pub max_message: u32,
    gids: u32,
    /// Whether every address needs a GRH, even within the subnet.
    pub(super) needs_gid: bool,
}

/// Converts an `enum ibv_mtu` to bytes.
pub(super) fn mtu_bytes(code: u32) -> u32 {
    128 << code.clamp(1, 5)
}

/// Converts bytes to an `enum ibv_mtu`.
pub(super) fn mtu_code(bytes: u32) -> Result<u32> {
    let code = (1..=5).find(|code| mtu_bytes(*code) == bytes);
    code.ok_or(Error::invalid(
        "mtu",
        "must be 256, 512, 1024, 2048 or 4096",
    ))
}

impl Port {
    pub(super) fn query(context: &Context, number: u8) -> Result<Self> {
        let mut attr = ibv_port_attr::ZERO;
        // SAFETY: the context is live, and `attr` is writable.
        let queried =
            unsafe { (context.verbs.ibv_query_port)(context.as_ptr(), number, &mut attr) };
        check_status("ibv_query_port", queried)?;
        let is_ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        Ok(Self {
            number,
            is_active: attr.state == IBV_PORT_ACTIVE,
            link_layer: match is_ethernet {
                true => LinkLayer::Ethernet,
                false => LinkLayer::InfiniBand,
            },
            lid: attr.lid,
            mtu: mtu_bytes(attr.active_mtu),
            max_message: attr.max_msg_sz,
            gids: attr.gid_tbl_len.clamp(0, 256) as u32,
            needs_gid: is_ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// Returns the GID at `index`, with that index. Without an index it picks the GID that is most
    /// likely to reach another host: RoCEv2 before v1, IPv4 before IPv6, and link-local last.
    pub(super) fn gid(&self, context: &Context, index: Option<u8>) -> Result<(u8, Ipv6Addr)> {
        let entry = |index: u32| {
            let (mut entry, query) = (ibv_gid_entry::ZERO, context.verbs._ibv_query_gid_ex);
            let (port, size) = (self.number.into(), size_of_val(&entry));
            // SAFETY: the context is live, and `entry` has `size` writable bytes.
            let result = unsafe { query(context.as_ptr(), port, index, &mut entry, 0, size) };
            (result == 0).then(|| (index as u8, Ipv6Addr::from(entry.gid.raw), entry.gid_type))
        };
        let found = match index {
            Some(index) => {
                Error::check("gid_index", index, self.gids.saturating_sub(1))?;
                entry(index.into())
            }
            None if self.link_layer == LinkLayer::InfiniBand => entry(0),
            None => (0..self.gids)
                .filter_map(entry)
                .min_by_key(|(_, gid, kind)| {
                    let is_ipv6 = gid.to_ipv4_mapped().is_none();
                    (
                        *kind != IBV_GID_TYPE_ROCE_V2,
                        is_ipv6,
                        gid.is_unicast_link_local(),
                    )
                }),
        };
        let found = found.map(|(index, gid, _)| (index, gid));
        found.ok_or(Error::invalid("gid_index", "names no GID of the port"))
    }
}
