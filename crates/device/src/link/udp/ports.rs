//! Which addresses the UDP port is open on, and which services it claims there.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use softverbs_model::Gid;
use softverbs_os::udp::Addressee;
use softverbs_os::{lock, log};

use super::endpoint::Endpoint;
use crate::link::Links;

/// An address that could not be opened is not tried again for this long.
const REFUSAL_STAYS: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Endpoints {
    open: HashMap<IpAddr, Arc<Endpoint>>,
    refused: HashMap<IpAddr, Instant>,
    /// The connection manager's listeners, each as often as it listens.
    services: Vec<CmListener>,
    /// Whether anyone needs the IP headers of what arrives, which cost each packet time.
    shows_headers: bool,
    is_closed: bool,
}

impl Endpoints {
    /// Returns the endpoints that are open, and lets no more be opened.
    pub fn close(&mut self) -> impl Iterator<Item = Arc<Endpoint>> + use<> {
        self.is_closed = true;
        std::mem::take(&mut self.open).into_values()
    }
}

/// What a listener of the connection manager takes requests for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmListener {
    pub id: u64,
    /// A wildcard listener has none.
    pub address: Option<IpAddr>,
}

impl CmListener {
    /// Where a listener on any loopback address takes the requests of callers that use the wire.
    pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    fn is_on(&self, ip: IpAddr) -> bool {
        self.address.is_none_or(|address| address == ip)
    }
}

/// A service whose requests come to this process, until this is dropped.
#[derive(Debug)]
pub struct ServiceClaim {
    links: Weak<Links>,
    service: CmListener,
}

impl Drop for ServiceClaim {
    fn drop(&mut self) {
        self.links
            .upgrade()
            .inspect(|links| links.withdraw_service(self.service));
    }
}

impl Links {
    /// Opens the port on `ip`, or says on stderr why that cannot be done.
    pub(super) fn endpoint(&self, ip: IpAddr) -> Option<Arc<Endpoint>> {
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
            services.chain([Addressee::block(self.device.block())]),
        ) {
            Ok(endpoint) => {
                if endpoints.shows_headers || self.wire.capture.is_some() {
                    endpoint.show_headers();
                }
                Some(Arc::clone(endpoints.open.entry(ip).or_insert(endpoint)))
            }
            Err(_) if is_quiet => None,
            Err(cause) => {
                endpoints.refused.insert(ip, Instant::now());
                let port = local.port();
                let text = format_args!(
                    "UDP port {port} of {ip} cannot be opened, so only peers on this host are reached: {cause}; \
                     give all hosts of the job another port with --udp-port, or use --link shm"
                );
                self.device.log().warn(log::kind("UDP port"), text);
                None
            }
        }
    }

    /// Opens the port on `address`, or else on each of the interface's, for peers that may come. On
    /// loopback those can only be local processes with `--link udp`, which say themselves if the port is
    /// taken.
    fn open_endpoints(&self, address: Option<IpAddr>) {
        let interface = &self.device.adapter.port.interface;
        let addresses = address
            .as_ref()
            .map_or(&interface.addresses[..], std::slice::from_ref);
        for &ip in addresses.iter().filter(|_| self.has_wire()) {
            let is_local = interface.is_loopback || ip.is_loopback();
            if ip.is_loopback() || interface.addresses.contains(&ip) {
                self.try_endpoint(ip, is_local && !self.is_wire_only());
            }
        }
    }

    /// Gets ready for a UD QP, whose datagrams come from anyone, each with a GRH.
    pub(crate) fn open_wire(&self) {
        let mut endpoints = lock(&self.wire.endpoints);
        if !std::mem::replace(&mut endpoints.shows_headers, true) {
            (endpoints.open.values()).for_each(|endpoint| endpoint.show_headers());
        }
        drop(endpoints);
        self.open_endpoints(None);
    }

    /// Has the requests for a connection manager's service come to this process.
    pub(crate) fn offer_service(&self, service: CmListener) -> ServiceClaim {
        let mut endpoints = lock(&self.wire.endpoints);
        endpoints.services.push(service);
        for (_, endpoint) in endpoints.open.iter().filter(|(ip, _)| service.is_on(**ip)) {
            endpoint.claim(self, &[Addressee::service(service.id)]);
        }
        drop(endpoints);
        self.open_endpoints(service.address);
        ServiceClaim {
            links: self.this.clone(),
            service,
        }
    }

    fn withdraw_service(&self, service: CmListener) {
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
    pub(crate) fn join_on_wire(&self, group: Gid) {
        if self.multicasts_on_wire() {
            self.endpoint(group.ip());
        }
    }

    pub(crate) fn leave_on_wire(&self, group: Gid) {
        let left = lock(&self.wire.endpoints).open.remove(&group.ip());
        left.inspect(|endpoint| endpoint.close(self));
    }
}
