//! The cluster's network: a veth pair from each host to a bridge in the manager's namespace.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoBridge, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use rustix::buffer::spare_capacity;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

use softverbs_model::injection::HostId;

/// The name of each host's interface.
pub const INTERFACE: &str = "eth0";
/// Large enough for RoCE's largest path MTU.
const MTU: u32 = 9000;

/// Interface indexes. The kernel reports a veth's carrier up to a second late if both of its ends have
/// the same index, so the bridge's ports have others. The range leaves room for the tunnel devices that
/// some kernels put in every namespace.
const LOOPBACK: u32 = 1;
const HOST_INTERFACE: u32 = 100;
const BRIDGE: u32 = 200;

const CARRIER_TIMEOUT: Duration = Duration::from_secs(30);

/// The address of `host`, in the block that RFC 5737 keeps off the internet.
pub fn address(host: HostId) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, host.number())
}

fn mac(host: HostId) -> Vec<u8> {
    [&[2, 0][..], &address(host).octets()].concat()
}

/// The index of the bridge's port for `host`.
fn port(host: HostId) -> u32 {
    BRIDGE + u32::from(host.number())
}

/// The bridge that joins the hosts.
pub struct Bridge(Netlink);

impl Bridge {
    /// Creates it in this process's network namespace, which must be new.
    pub fn create() -> io::Result<Self> {
        set_ipv6("disable_ipv6", "1")?;
        let netlink = Netlink::open()?;
        let mut bridge = link(BRIDGE, "bridge");
        bridge.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Bridge),
            LinkInfo::Data(InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)])),
        ]));
        netlink.request(Request::NewLink(bridge))?;
        netlink.bring_up(BRIDGE)?;
        Ok(Self(netlink))
    }

    /// Gives its interface to `host`, one of `count`. This process must be in the host's `namespace`.
    pub fn add_host(&self, host: HostId, count: u8, namespace: BorrowedFd<'_>) -> io::Result<()> {
        // The link-local address is then usable at once, and nothing is broadcast.
        set_ipv6("accept_dad", "0")?;
        set_ipv6("router_solicitations", "0")?;
        let mut inside = link(HOST_INTERFACE, INTERFACE);
        inside.attributes.extend([
            LinkAttribute::NetNsFd(namespace.as_raw_fd()),
            LinkAttribute::Address(mac(host)),
        ]);
        let mut outside = link(port(host), &host.to_string());
        outside.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(inside))),
        ]));
        self.0.request(Request::NewLink(outside))?;
        self.0.bring_up(port(host))?;

        let netlink = Netlink::open()?;
        netlink.bring_up(LOOPBACK)?;
        netlink.bring_up(HOST_INTERFACE)?;
        netlink.request(Request::NewAddress(own_address(host)))?;
        netlink.request(Request::NewRoute(multicast_route()))?;
        for other in HostId::all(count).filter(|other| *other != host) {
            netlink.request(Request::NewNeighbour(neighbour(other)))?;
        }
        netlink.wait_for_carrier(INTERFACE)?;
        self.0.wait_for_carrier(&host.to_string())?;
        self.set_connected(host, true)
    }

    /// Adds the host's port to the bridge, or removes it. The host keeps its carrier either way.
    pub fn set_connected(&self, host: HostId, is_connected: bool) -> io::Result<()> {
        let mut change = LinkMessage::default();
        change.header.index = port(host);
        let controller = if is_connected { BRIDGE } else { 0 };
        change.attributes = vec![LinkAttribute::Controller(controller)];
        self.0.request(Request::SetLink(change))
    }
}

/// Sets a default for the interfaces that this network namespace will get, if the kernel has IPv6.
fn set_ipv6(name: &str, value: &str) -> io::Result<()> {
    match fs::write(format!("/proc/sys/net/ipv6/conf/default/{name}"), value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn link(index: u32, name: &str) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.attributes = vec![LinkAttribute::IfName(name.into()), LinkAttribute::Mtu(MTU)];
    link
}

fn own_address(host: HostId) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.prefix_len = 24;
    message.header.index = HOST_INTERFACE;
    message.attributes = vec![
        AddressAttribute::Local(address(host).into()),
        AddressAttribute::Broadcast(address(host) | Ipv4Addr::new(0, 0, 0, 255)),
    ];
    message
}

/// There is no default route, so multicast needs one of its own.
fn multicast_route() -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: AddressFamily::Inet,
        destination_prefix_length: 4,
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        scope: RouteScope::Link,
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    message.attributes = vec![
        RouteAttribute::Destination(RouteAddress::Inet(Ipv4Addr::new(224, 0, 0, 0))),
        RouteAttribute::Oif(HOST_INTERFACE),
    ];
    message
}

/// A permanent ARP entry. Learnt entries are limited to 1,024 for the whole machine
/// (`net.ipv4.neigh.default.gc_thresh3`), which 33 hosts would exceed.
fn neighbour(host: HostId) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.ifindex = HOST_INTERFACE;
    message.header.state = NeighbourState::Permanent;
    message.attributes = vec![
        NeighbourAttribute::Destination(NeighbourAddress::Inet(address(host))),
        NeighbourAttribute::LinkLayerAddress(mac(host)),
    ];
    message
}

/// An rtnetlink socket. It acts on the network namespace in which it was opened.
struct Netlink(OwnedFd);

impl Netlink {
    fn open() -> io::Result<Self> {
        let family = net::AddressFamily::NETLINK;
        let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None);
        Ok(Self(socket?))
    }

    fn request(&self, request: Request) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        net::send(&self.0, &bytes, SendFlags::empty())?;

        // An error quotes the request.
        let mut reply = Vec::with_capacity(bytes.len() + 1024);
        net::recv(&self.0, spare_capacity(&mut reply), RecvFlags::empty())?;
        let reply = NetlinkMessage::<Request>::deserialize(&reply).map_err(io::Error::other)?;
        match reply.payload {
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(()),
        }
    }

    fn bring_up(&self, index: u32) -> io::Result<()> {
        let mut change = LinkMessage::default();
        change.header.index = index;
        change.header.flags = LinkFlags::Up;
        change.header.change_mask = LinkFlags::Up;
        self.request(Request::SetLink(change))
    }

    /// The kernel notes a carrier in a work queue. Until then UCX passes over the interface, and the
    /// bridge does not forward.
    fn wait_for_carrier(&self, name: &str) -> io::Result<()> {
        let start = Instant::now();
        while !self.is_running(name)? {
            if start.elapsed() > CARRIER_TIMEOUT {
                return Err(io::Error::other(format!("{name} gets no carrier")));
            }
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// This asks by `ioctl`, because netlink's answer has attributes that change with every kernel.
    #[allow(unsafe_code)]
    fn is_running(&self, name: &str) -> io::Result<bool> {
        // SAFETY: zeros are a valid request, the name keeps its final zero, and on success the kernel
        // has filled in the member that is read.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            let room = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
            (room.zip(name.bytes())).for_each(|(to, from)| *to = from as libc::c_char);
            match libc::ioctl(self.0.as_raw_fd(), libc::SIOCGIFFLAGS as _, &mut request) {
                0 => Ok(i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_RUNNING != 0),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}
