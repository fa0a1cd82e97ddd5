//! The calls that give an id its addresses: binding, resolving, listening and joining groups.

use std::net::{IpAddr, SocketAddr};

use softverbs_model::{Error, QpType, Qpn, Result};
use softverbs_os::{lock, log, netdev};

use super::events::{Event, Target};
use super::id::{Id, IdStage};
use super::ports::CmPort;
use super::route::{self, Route};
use super::scope::BindScope;
use super::terms::QKEY;
use super::{IdKey, State};
use crate::adapter::Adapter;
use crate::link::udp::CmListener;

/// The backlog of a listener that asks for none, or for more.
const MAX_BACKLOG: u32 = 1024;

/// What a binding is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BindPurpose {
    /// The program may yet listen on it.
    Any,
    /// It is only the source address of a connection request.
    Source,
}

impl State {
    fn bind(
        &mut self,
        key: IdKey,
        adapter: &Adapter,
        mut address: SocketAddr,
        purpose: BindPurpose,
    ) -> Result<()> {
        let entry = self.entry(key)?;
        if !matches!(entry.stage, IdStage::Idle) {
            return Err(Error::Invalid("the id is already bound"));
        }
        let (ip, space, options) = (address.ip(), entry.space, entry.options);
        let port = &adapter.port;
        route::check_bindable(adapter, ip)?;
        let one_family = options
            .one_family
            .unwrap_or_else(|| ip.is_ipv4() || netdev::binds_ipv6_only());
        let scope = BindScope::new(ip, one_family);
        let slot = if address.port() == 0 && purpose == BindPurpose::Source {
            self.ports.bind_source(key, space, scope)?
        } else {
            let slot = CmPort::at(space, address);
            self.ports
                .bind(key, slot, scope, options.reuse_address, &port.gids)?
        };
        address.set_port(slot.port);

        let entry = self.entry(key)?;
        entry.stage = IdStage::Bound;
        entry.slot = Some(slot);
        entry.ends.source = Some(address);
        entry.ends.route = Route::new(port, ip, ip);
        Ok(())
    }
}

impl Id {
    /// Claims a port, or a free one if the address has port 0.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let adapter = &self.manager.links.device.adapter;
        lock(&self.manager.state).bind(
            self.key,
            adapter,
            route::canonical(address),
            BindPurpose::Any,
        )
    }

    /// Finds the address from which `destination` is reached. `source` binds an unbound id.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<()> {
        let port = &self.manager.links.device.adapter.port;
        let mut destination = route::canonical(destination);
        destination.set_ip(route::specific(destination.ip()));
        let routed = route::source_for(port, destination.ip());

        let mut state = lock(&self.manager.state);
        let entry = state.entry(self.key)?;
        let given = match entry.stage {
            IdStage::Idle => source.map(route::canonical),
            IdStage::Bound => entry.ends.source,
            _ => return Err(Error::Invalid("the id is past resolving an address")),
        };
        if given.is_some_and(|given| given.is_ipv4() != destination.is_ipv4()) {
            return Err(Error::Invalid(
                "the source and the destination are of different families",
            ));
        }
        if matches!(entry.stage, IdStage::Idle) {
            let wildcard = SocketAddr::new(route::wildcard_like(destination.ip()), 0);
            state.bind(
                self.key,
                &self.manager.links.device.adapter,
                given.unwrap_or(wildcard),
                BindPurpose::Source,
            )?;
        }

        let (entry, routed) = (state.entry(self.key)?, routed?);
        let stays_here = route::is_ours(port, destination.ip()) || destination.ip().is_multicast();
        let mut source = entry.ends.source.expect("it is bound");
        if source.ip().is_unspecified() {
            source.set_ip(routed);
        } else if source.ip().is_loopback() && !stays_here {
            return Err(Error::Invalid("a loopback address reaches only this host"));
        }
        let Some(route) = Route::new(port, source.ip(), destination.ip()) else {
            let (ip, interface) = (destination.ip(), &port.interface.name);
            let text = format_args!(
                "{ip} is not reached through the device's interface, {interface}: see --netdev"
            );
            self.manager
                .links
                .device
                .log()
                .warn(log::kind("no route"), text);
            entry.report(self.key, Event::NoDevice);
            return Ok(());
        };
        entry.stage = IdStage::AddressResolved;
        entry.ends.source = Some(route::scoped(port, source));
        entry.ends.destination = Some(destination);
        entry.ends.route = Some(route);
        entry.report(self.key, Event::AddressResolved);
        Ok(())
    }

    /// Resolves the route. There is only one, so this takes no time.
    pub fn resolve_route(&self) -> Result<()> {
        self.with(|entry| {
            let (IdStage::AddressResolved, Some(route)) = (entry.stage, &mut entry.ends.route)
            else {
                return Err(Error::Invalid(
                    "a route is resolved once, after the address",
                ));
            };
            route.destination.traffic_class = entry.options.traffic_class;
            entry.stage = IdStage::RouteResolved;
            entry.report(self.key, Event::RouteResolved);
            Ok(())
        })
    }

    /// Takes requests, of which `backlog` may wait in the channel.
    pub fn listen(&self, backlog: i32) -> Result<()> {
        let port = &self.manager.links.device.adapter.port;
        let mut state = lock(&self.manager.state);
        let entry = state.entry(self.key)?;
        let (IdStage::Bound, Some(slot)) = (entry.stage, entry.slot) else {
            return Err(Error::Invalid(
                "only a bound id that has no destination can listen, and only once",
            ));
        };
        let bound = entry.ends.source.map(|source| source.ip().to_canonical());
        let is_private = bound.is_some_and(|ip| ip.is_loopback());
        let on_wire = self.manager.links.offer_service(CmListener {
            id: slot.space.service(slot.port).0,
            address: match is_private {
                true => Some(CmListener::LOOPBACK),
                false => bound.filter(|ip| !ip.is_unspecified()),
            },
        });
        state.ports.listen(self.key, slot, is_private, &port.gids)?;
        let backlog = u32::try_from(backlog)
            .ok()
            .filter(|asked| (1..MAX_BACKLOG).contains(asked));
        let entry = state.entry(self.key)?;
        entry.stage = IdStage::Listening(backlog.unwrap_or(MAX_BACKLOG));
        entry.on_wire = Some(on_wire);
        state.published.add(self.key);
        self.manager.publish(&mut state);
        Ok(())
    }

    /// Reports how to reach a multicast group. Attaching a QP to it is what brings its datagrams.
    pub fn join(&self, group: IpAddr) -> Result<()> {
        let port = &self.manager.links.device.adapter.port;
        self.with(|entry| {
            if entry.qp_type != QpType::Ud {
                return Err(Error::Invalid("only a datagram id can join a group"));
            }
            if !group.to_canonical().is_multicast() {
                return Err(Error::Invalid("the address is not a multicast one"));
            }
            let source = entry.route()?.source.ip();
            let (IdStage::Bound | IdStage::AddressResolved, Some(mut route)) =
                (entry.stage, Route::new(port, source, group.to_canonical()))
            else {
                return Err(Error::Invalid(
                    "a group is joined before a route is resolved",
                ));
            };
            route.destination.traffic_class = entry.options.traffic_class;
            let target = Target {
                address: route.address(),
                qpn: Qpn::MULTICAST,
                qkey: QKEY,
            };
            entry.report(self.key, Event::Joined(group, target));
            Ok(())
        })
    }

    /// Withdraws the event of a join, if it still waits.
    pub fn leave(&self, group: IpAddr) -> Result<()> {
        self.with(|entry| {
            entry.queue.purge(
                self.key.0,
                |queued| matches!(queued.event, Event::Joined(joined, _) if joined == group),
            );
            Ok(())
        })
    }
}
