//! The choice between shared memory and the wire, and the path to a peer on the wire.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use softverbs_model::settings::LinkChoice;
use softverbs_model::{
    AddressVector, DropReason, Gid, GlobalRoute, LinkLayer, Qpn, QpnBlock, Result,
};
use softverbs_os::socket::SocketName;
use softverbs_os::{Doing, lock};
use softverbs_roce::IpUdpHeader;

use super::Path;
use crate::link::Links;

/// Puts in the IP header what the program has chosen for it.
pub(super) fn mark(envelope: &mut IpUdpHeader, route: &GlobalRoute) {
    envelope.traffic_class = route.traffic_class;
    if envelope.destination.is_ipv6() {
        envelope.flow_label = route.flow_label & 0xf_ffff;
    }
    if envelope.destination.ip().is_multicast() {
        envelope.hop_limit = route.hop_limit.max(1);
    }
}

impl Links {
    /// Whether this device may use the wire at all. An InfiniBand port has no IP addresses.
    pub(crate) fn has_wire(&self) -> bool {
        let adapter = &self.device.adapter;
        adapter.settings.link != LinkChoice::Shm && adapter.port.link_layer == LinkLayer::Ethernet
    }

    /// No other host reaches loopback, so there a second copy of each datagram is not worth its cost.
    pub(crate) fn multicasts_on_wire(&self) -> bool {
        self.has_wire() && (self.is_wire_only() || !self.device.adapter.port.interface.is_loopback)
    }

    #[inline]
    pub(crate) fn is_wire_only(&self) -> bool {
        self.device.adapter.settings.link == LinkChoice::Udp
    }

    fn wire_only_name(&self, block: QpnBlock) -> SocketName {
        self.fabric.name(format_args!("udp-only/{}", block.0))
    }

    pub(crate) fn announce_link(&self) -> Result<()> {
        if self.is_wire_only() {
            let marker = self.wire_only_name(self.device.block()).claim();
            *lock(&self.wire.marker) = Some(marker.doing("announce the choice of link")?);
        }
        Ok(())
    }

    /// Whether the wire is the way to a process of this host.
    pub fn needs_wire_to(&self, block: QpnBlock) -> bool {
        let is_wire_only = || {
            self.device
                .identity
                .probe()
                .is_claimed(&self.wire_only_name(block))
        };
        self.has_wire() && (self.is_wire_only() || block != self.device.block() && is_wire_only())
    }

    /// The path to a QP, or nothing if shared memory is the way to it.
    pub(crate) fn choose_link(
        &self,
        address: &AddressVector,
        qpn: Qpn,
    ) -> Result<Option<Path>, DropReason> {
        match self.device.adapter.check_local(address) {
            Ok(()) if !self.needs_wire_to(qpn.block()) => Ok(None),
            Err(absence) if !self.has_wire() => Err(absence),
            _ => self.path_to(address).map(Some),
        }
    }

    pub(super) fn path_to(&self, address: &AddressVector) -> Result<Path, DropReason> {
        let route = address.global.unwrap_or_default();
        let source = self.device.adapter.port.gid(route.source_index.into());
        let mut path = self.path(source.unwrap_or_default(), route.destination)?;
        mark(&mut path.envelope, &route);
        Ok(path)
    }

    pub(super) fn path(&self, source: Gid, destination: Gid) -> Result<Path, DropReason> {
        let addresses = &self.device.adapter.port.interface.addresses;
        let (mut from, mut to) = (source.ip(), destination.ip());
        let is_ours = from.is_loopback() || addresses.contains(&from);
        if to.is_multicast() && from.is_ipv4() != to.is_ipv4() || !is_ours {
            // GID 0 exists even if the interface has no such address. It can still reach itself.
            let suits = |ip: &&IpAddr| source == destination || ip.is_ipv4() == to.is_ipv4();
            from = *addresses
                .iter()
                .find(suits)
                .ok_or(DropReason::NoSocket(destination))?;
            to = if source == destination { from } else { to };
        }
        let endpoint = self
            .endpoint(from)
            .ok_or(DropReason::NoSocket(destination))?;
        let udp = endpoint.udp.as_ref().expect("it was opened on an address");
        Ok(Path {
            envelope: IpUdpHeader::new(udp.socket.local(), self.socket_address(to)),
            socket: Arc::clone(&udp.socket) as _,
            endpoint,
            send_socket: None,
            local: None,
            peer: to.into(),
            qp: None,
        })
    }

    pub(super) fn socket_address(&self, ip: IpAddr) -> SocketAddr {
        let (port, interface) = (
            self.device.adapter.settings.udp_port.get(),
            &self.device.adapter.port.interface,
        );
        match ip {
            IpAddr::V4(_) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface.index).into(),
        }
    }
}
