//! The link to other hosts: RoCEv2 on UDP sockets.
//!
//! ```text
//! send queue -> roce::Requester -> Sender ----+
//!                                             | Endpoint (one for each address)
//! Responder <- roce::Responder <- arrival <---+
//! ```
//!
//! Locks are taken in this order: an endpoint's reader, a QP's send queue or the connection
//! manager, a [`Connection`], and last the tables here.

mod arrival;
mod capture;
mod connection;
mod datagram;
mod endpoint;
mod impaired;
mod inbound;
mod incident;
mod mapped;
mod patience;
mod restraint;
mod sender;
mod share;

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub use capture::Capture;
pub use connection::{Attachment, Owner};
pub use incident::Incident;
pub use mapped::Part;
pub use sender::{Path, Sender};

use self::connection::Connection;
use self::endpoint::Endpoint;
use self::patience::Patience;
use super::Device;
use crate::model::settings::Link;
use crate::model::{Absence, Address, Block, Gid, GlobalRoute, LinkLayer, Qpn, Result, Settings};
use crate::os::pages::{Mappings, Survey};
use crate::os::socket::Name;
use crate::os::udp::Addressee;
use crate::os::{Doing, Fd, lock, log};
use crate::roce::Envelope;

/// An address that could not be opened is not tried again for this long.
const REFUSAL_STAYS: Duration = Duration::from_secs(1);

/// Making one opens no port.
#[derive(Debug)]
pub struct Wire {
    pub capture: Option<Capture>,
    endpoints: Mutex<Endpoints>,
    connections: Mutex<BTreeMap<Qpn, Arc<Connection>>>,
    /// Where packets came lately, which threads that poll a CQ read too.
    busiest: Mutex<Option<Arc<Endpoint>>>,
    is_busy: AtomicBool,
    patience: Patience,
    mappings: Mappings,
}

#[derive(Debug, Default)]
struct Endpoints {
    open: HashMap<IpAddr, Arc<Endpoint>>,
    refused: HashMap<IpAddr, Instant>,
    /// The connection manager's listeners, each as often as it listens.
    services: Vec<Service>,
    /// Tells this host's other processes that we take nothing through shared memory.
    sign: Option<Fd>,
    /// Whether anyone needs the IP headers of what arrives, which cost each packet time.
    shows_headers: bool,
    is_closed: bool,
}

/// What a listener of the connection manager takes requests for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    pub id: u64,
    /// A wildcard listener has none.
    pub address: Option<IpAddr>,
}

impl Service {
    fn is_on(&self, ip: IpAddr) -> bool {
        self.address.is_none_or(|address| address == ip)
    }
}

/// A service whose requests come to this process, until this is dropped.
#[derive(Debug)]
pub struct Offered {
    device: Weak<Device>,
    service: Service,
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.device
            .upgrade()
            .inspect(|device| device.withdraw_service(self.service));
    }
}

impl Wire {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            capture: settings.pcap.as_deref().map(Capture::open).transpose()?,
            endpoints: Mutex::default(),
            connections: Mutex::default(),
            busiest: Mutex::default(),
            is_busy: AtomicBool::new(false),
            patience: Patience::default(),
            mappings: Mappings::default(),
        })
    }

    /// Lets a thread that has found a CQ empty read the socket, which saves waking the engine.
    /// Says whether anything came.
    #[inline]
    pub fn poll(&self, device: &Device) -> bool {
        self.is_polled() && self.busiest().is_some_and(|endpoint| endpoint.poll(device))
    }

    /// Whether [`Wire::poll`] reads a socket.
    #[inline]
    pub fn is_polled(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// A thread that arms a CQ is about to sleep, so the engine must read for it.
    #[inline]
    pub fn polling_ends(&self, device: &Device) {
        if self.is_polled() {
            self.busiest()
                .inspect(|endpoint| endpoint.end_lease(device));
        }
    }

    pub(super) fn survey(&self) -> Survey<'_> {
        Survey::new(&self.mappings)
    }

    fn busiest(&self) -> Option<Arc<Endpoint>> {
        lock(&self.busiest).clone()
    }

    /// Changes the endpoint that pollers read, if `change` says so.
    fn set_busiest(&self, change: impl FnOnce(&mut Option<Arc<Endpoint>>)) {
        let mut busiest = lock(&self.busiest);
        change(&mut busiest);
        self.is_busy.store(busiest.is_some(), Relaxed);
    }

    /// Gives the port up.
    pub fn close(&self, device: &Device) {
        let closed = Endpoints {
            is_closed: true,
            ..Endpoints::default()
        };
        let endpoints = std::mem::replace(&mut *lock(&self.endpoints), closed);
        for endpoint in endpoints.open.values() {
            endpoint.impaired.finish(device);
        }
        drop(std::mem::take(&mut *lock(&self.connections)));
        self.set_busiest(|busiest| *busiest = None);
    }
}

/// Puts in the IP header what the program has chosen for it.
fn mark(envelope: &mut Envelope, route: &GlobalRoute) {
    envelope.traffic_class = route.traffic_class;
    if envelope.destination.is_ipv6() {
        envelope.flow_label = route.flow_label & 0xf_ffff;
    }
    if envelope.destination.ip().is_multicast() {
        envelope.hop_limit = route.hop_limit.max(1);
    }
}

/// The choice of a link.
impl Device {
    /// Whether this device may use the wire at all. An InfiniBand port has no IP addresses.
    pub(super) fn has_wire(&self) -> bool {
        let adapter = &self.adapter;
        adapter.settings.link != Link::Shm && adapter.port.link_layer == LinkLayer::Ethernet
    }

    /// No other host reaches loopback, so there a second copy of each datagram is not worth its cost.
    pub(super) fn multicasts_on_wire(&self) -> bool {
        self.has_wire() && (self.is_wire_only() || !self.adapter.port.interface.is_loopback)
    }

    #[inline]
    pub(super) fn is_wire_only(&self) -> bool {
        self.adapter.settings.link == Link::Udp
    }

    fn wire_only_name(&self, block: Block) -> Name {
        self.fabric.name(format_args!("udp-only/{}", block.0))
    }

    pub(super) fn announce_link(&self) -> Result<()> {
        if self.is_wire_only() {
            let sign = self.wire_only_name(self.block()).claim();
            lock(&self.wire.endpoints).sign = Some(sign.doing("announce the choice of link")?);
        }
        Ok(())
    }

    /// Whether the wire is the way to a process of this host.
    pub fn needs_wire_to(&self, block: Block) -> bool {
        let is_wire_only = || {
            self.identity
                .probe()
                .is_claimed(&self.wire_only_name(block))
        };
        self.has_wire() && (self.is_wire_only() || block != self.block() && is_wire_only())
    }

    /// The path to a QP, or nothing if shared memory is the way to it.
    pub(super) fn choose_link(&self, address: &Address, qpn: Qpn) -> Result<Option<Path>, Absence> {
        match self.adapter.check_local(address) {
            Ok(()) if !self.needs_wire_to(qpn.block()) => Ok(None),
            Err(absence) if !self.has_wire() => Err(absence),
            _ => self.path_to(address).map(Some),
        }
    }
}

/// Opening endpoints.
impl Device {
    fn path_to(&self, address: &Address) -> Result<Path, Absence> {
        let route = address.global.unwrap_or_default();
        let source = self.adapter.port.gid(route.source_index.into());
        let mut path = self.path(source.unwrap_or_default(), route.destination)?;
        mark(&mut path.envelope, &route);
        Ok(path)
    }

    fn path(&self, source: Gid, destination: Gid) -> Result<Path, Absence> {
        let addresses = &self.adapter.port.interface.addresses;
        let (mut from, mut to) = (source.ip(), destination.ip());
        if to.is_multicast() && from.is_ipv4() != to.is_ipv4() || !addresses.contains(&from) {
            // GID 0 exists even if the interface has no such address. It can still reach itself.
            let suits = |ip: &&IpAddr| source == destination || ip.is_ipv4() == to.is_ipv4();
            from = *addresses
                .iter()
                .find(suits)
                .ok_or(Absence::NoWire(destination))?;
            to = if source == destination { from } else { to };
        }
        let endpoint = self.endpoint(from).ok_or(Absence::NoWire(destination))?;
        Ok(Path {
            envelope: Envelope::new(endpoint.local(), self.socket_address(to)),
            endpoint,
            qp: None,
        })
    }

    fn socket_address(&self, ip: IpAddr) -> SocketAddr {
        let (port, interface) = (
            self.adapter.settings.udp_port.get(),
            &self.adapter.port.interface,
        );
        match ip {
            IpAddr::V4(_) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface.index).into(),
        }
    }

    /// Opens the port on `ip`, or says on stderr why that cannot be done.
    fn endpoint(&self, ip: IpAddr) -> Option<Arc<Endpoint>> {
        self.try_endpoint(ip, false)
    }

    fn try_endpoint(&self, ip: IpAddr, is_quiet: bool) -> Option<Arc<Endpoint>> {
        let endpoints = &mut *lock(&self.wire.endpoints);
        if let Some(endpoint) = endpoints.open.get(&ip) {
            return Some(Arc::clone(endpoint));
        }
        let refused = endpoints.refused.get(&ip);
        if endpoints.is_closed || refused.is_some_and(|when| when.elapsed() < REFUSAL_STAYS) {
            return None;
        }
        let local = self.socket_address(ip);
        let services = endpoints
            .services
            .iter()
            .filter(|service| service.is_on(ip))
            .map(|service| Addressee::service(service.id));
        match Endpoint::open(
            self,
            local,
            services.chain([Addressee::block(self.block())]),
        ) {
            Ok(endpoint) => {
                if endpoints.shows_headers || self.wire.capture.is_some() {
                    endpoint.socket.show_headers();
                }
                Some(Arc::clone(endpoints.open.entry(ip).or_insert(endpoint)))
            }
            Err(_) if is_quiet => None,
            Err(cause) => {
                endpoints.refused.insert(ip, Instant::now());
                let port = local.port();
                let text = format_args!(
                    "UDP port {port} of {ip} cannot be opened, so only shared memory works: {cause}; \
                     give all hosts of the job another port with --udp-port, or use --link shm"
                );
                self.log().warn(log::kind("UDP port"), text);
                None
            }
        }
    }

    /// Opens the port on each address, for peers that may come. On loopback those can only be local
    /// processes with `--link udp`, which say themselves if the port is taken.
    fn open_endpoints(&self) {
        let interface = &self.adapter.port.interface;
        if self.has_wire() {
            for ip in &interface.addresses {
                self.try_endpoint(*ip, interface.is_loopback && !self.is_wire_only());
            }
        }
    }

    /// Gets ready for a UD QP, whose datagrams come from anyone, each with a GRH.
    pub(super) fn open_wire(&self) {
        let mut endpoints = lock(&self.wire.endpoints);
        if !std::mem::replace(&mut endpoints.shows_headers, true) {
            (endpoints.open.values()).for_each(|endpoint| endpoint.socket.show_headers());
        }
        drop(endpoints);
        self.open_endpoints();
    }

    /// Has the requests for a connection manager's service come to this process.
    pub(super) fn offer_service(&self, service: Service) -> Offered {
        let mut endpoints = lock(&self.wire.endpoints);
        endpoints.services.push(service);
        for (_, endpoint) in endpoints.open.iter().filter(|(ip, _)| service.is_on(**ip)) {
            endpoint.claim(self, &[Addressee::service(service.id)]);
        }
        drop(endpoints);
        self.open_endpoints();
        Offered {
            device: self.this.clone(),
            service,
        }
    }

    fn withdraw_service(&self, service: Service) {
        let Endpoints { open, services, .. } = &mut *lock(&self.wire.endpoints);
        if let Some(at) = services.iter().position(|other| *other == service) {
            services.swap_remove(at);
        }
        for (ip, endpoint) in open.iter().filter(|(ip, _)| service.is_on(**ip)) {
            if !services
                .iter()
                .any(|other| other.id == service.id && other.is_on(*ip))
            {
                endpoint.release(&[Addressee::service(service.id)]);
            }
        }
    }

    /// Starts to receive what is sent to a multicast group.
    pub(super) fn join_on_wire(&self, group: Gid) {
        if self.multicasts_on_wire() {
            self.endpoint(group.ip());
        }
    }

    pub(super) fn leave_on_wire(&self, group: Gid) {
        let left = lock(&self.wire.endpoints).open.remove(&group.ip());
        left.inspect(|endpoint| endpoint.close(self));
    }
}
