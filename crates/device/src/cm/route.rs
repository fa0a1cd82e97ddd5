//! From IP addresses to the GIDs and the address vector that a QP needs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use softverbs_model::{AddressVector, Error, Gid, GlobalRoute, LinkLayer, Mtu, Port, Result};
use softverbs_os::netdev;
use softverbs_roce::cm::CmPath;

use crate::adapter::Adapter;

/// Linux's choices for RoCE: a hop limit, and a QP `timeout` of 2.1 s.
const HOP_LIMIT: u8 = 64;
const ACK_TIMEOUT: u8 = 19;

/// The first multicast LID.
const MULTICAST_LID: u16 = 0xc000;

/// The way from this port to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub source: Gid,
    pub source_lid: u16,
    pub destination: GlobalRoute,
    pub destination_lid: u16,
    pub mtu: Mtu,
    pub ack_timeout: u8,
}

impl Route {
    /// The route between two addresses, if the first is the port's. Loopback addresses stand for
    /// the port itself.
    pub(super) fn new(port: &Port, source: IpAddr, destination: IpAddr) -> Option<Self> {
        let borrows =
            source.is_loopback() && !destination.is_loopback() && !destination.is_multicast();
        let wanted = if borrows { destination } else { source };
        let address = port
            .gids
            .iter()
            .find(|gid| gid.ip() == wanted)
            .or_else(|| {
                let ipv4 = port.gids.iter().find(|gid| gid.ip().is_ipv4());
                ipv4.or(port.gids.first()).filter(|_| wanted.is_loopback())
            })?;
        let source_index = port.index_of(*address);
        let source = port.gid(source_index.into())?;
        let is_infiniband_group =
            destination.is_multicast() && port.link_layer == LinkLayer::InfiniBand;
        Some(Self {
            source,
            source_lid: port.lid(),
            destination: GlobalRoute {
                destination: if destination.is_loopback() {
                    source
                } else if is_ours(port, destination) {
                    port.gid(port.index_of(destination.into()).into())?
                } else {
                    destination.into()
                },
                source_index,
                hop_limit: HOP_LIMIT,
                ..GlobalRoute::default()
            },
            destination_lid: if is_infiniband_group {
                MULTICAST_LID
            } else {
                port.lid()
            },
            mtu: port.mtu,
            ack_timeout: ACK_TIMEOUT,
        })
    }

    /// Takes on what the peer chose for the path.
    pub(super) fn follow(&mut self, path: &CmPath, mtu: Mtu) {
        self.destination = GlobalRoute {
            destination: path.local_gid,
            flow_label: path.flow_label,
            traffic_class: path.traffic_class,
            ..self.destination
        };
        self.mtu = mtu;
        self.ack_timeout = path.ack_timeout;
    }

    /// The path in a request.
    pub(super) fn path(&self) -> CmPath {
        // RoCE has no LIDs, and puts the permissive one.
        let lid = |lid| if lid == 0 { u16::MAX } else { lid };
        CmPath {
            local_lid: lid(self.source_lid),
            remote_lid: lid(self.destination_lid),
            local_gid: self.source,
            remote_gid: self.destination.destination,
            flow_label: self.destination.flow_label,
            traffic_class: self.destination.traffic_class,
            hop_limit: self.destination.hop_limit,
            ack_timeout: self.ack_timeout,
            ..CmPath::default()
        }
    }

    pub(super) fn address(&self) -> AddressVector {
        AddressVector {
            global: Some(self.destination),
            lid: self.destination_lid,
            port: Port::NUMBER,
            ..AddressVector::default()
        }
    }
}

/// Gives an IPv4-mapped address its plain form, which is how GIDs are compared.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// A link-local address means nothing without its interface.
pub(super) fn scoped(port: &Port, mut address: SocketAddr) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(port.interface.index);
    }
    address
}

/// As a destination, the wildcard means this host.
pub(super) fn specific(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

pub(super) fn is_ours(port: &Port, ip: IpAddr) -> bool {
    ip.is_loopback() || port.gids.contains(&ip.into())
}

/// Refuses an address that cannot be bound, as Linux does.
pub(super) fn check_bindable(adapter: &Adapter, ip: IpAddr) -> Result<()> {
    if ip.is_unspecified() || is_ours(&adapter.port, ip) {
        Ok(())
    } else if adapter.is_local(ip.into()) {
        Err(Error::Refused {
            errno: libc::ENODEV,
            why: "the address belongs to another interface than the device's: see --netdev",
        })
    } else {
        Err(Error::Refused {
            errno: libc::EADDRNOTAVAIL,
            why: "the address is not one of this host's",
        })
    }
}

/// The address from which this host reaches `destination`.
pub(super) fn source_for(port: &Port, destination: IpAddr) -> Result<IpAddr> {
    if is_ours(port, destination) {
        return Ok(destination);
    }
    // The device's interface is the only one on which groups can be joined.
    let mut ours = port.gids.iter().map(|gid| gid.ip());
    match ours.find(|ip| destination.is_multicast() && ip.is_ipv4() == destination.is_ipv4()) {
        Some(source) => Ok(source),
        None => netdev::source_for(scoped(port, (destination, 0).into())),
    }
}

/// The wildcard of the same family.
pub(super) fn wildcard_like(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}
