//! An id: its state, its options, and its end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use softverbs_model::{Error, QpType, Qpn, Result};
use softverbs_os::{emergency_heap, lock};
use softverbs_roce::cm::{CommId, PortSpace};

use super::events::{Channel, Event, Queue};
use super::ports::CmPort;
use super::route::Route;
use super::terms::Negotiated;
use super::{IdKey, Manager, State};
use crate::link::udp::ServiceClaim;
use crate::runtime::events::EventSource;

pub const NO_DEVICE: Error =
    Error::Invalid("the id has no device yet: bind it to an address, or resolve one");

/// How far an id has got.
#[derive(Clone, Copy, Debug)]
pub(super) enum IdStage {
    Idle,
    Bound,
    AddressResolved,
    RouteResolved,
    /// The number is how many more requests the backlog has room for.
    Listening(u32),
    /// A connection is being made, or is up.
    Connection(CommId, Negotiated),
    /// The connection is being taken down.
    Disconnected(CommId),
    /// A datagram service is being looked up, by us or at us.
    Lookup(CommId),
    Ended,
}

impl IdStage {
    pub(super) fn connection(self) -> Option<CommId> {
        match self {
            Self::Connection(id, _) | Self::Disconnected(id) | Self::Lookup(id) => Some(id),
            _ => None,
        }
    }
}

/// Whether the program knows an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    /// It came with a request, which still waits in this listener's channel.
    Waiting(IdKey),
    /// The request was delivered. As in Linux, the id has no events until it is accepted.
    Offered,
    Owned,
}

/// A choice of `rdma_set_option`.
#[derive(Clone, Copy, Debug)]
pub enum IdOption {
    TrafficClass(u8),
    ReuseAddress(bool),
    OneFamily(bool),
    AckTimeout(u8),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) traffic_class: u8,
    pub(super) reuse_address: bool,
    pub(super) one_family: Option<bool>,
    pub(super) ack_timeout: Option<u8>,
}

/// An id's addresses, as far as they are known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ends {
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// Known once the id belongs to the device. Until there is a destination, it leads to the source.
    pub route: Option<Route>,
}

pub(super) struct IdState {
    pub(super) source: Arc<EventSource>,
    pub(super) queue: Arc<Queue>,
    pub(super) space: PortSpace,
    pub(super) qp_type: QpType,
    pub(super) stage: IdStage,
    pub(super) ownership: Ownership,
    pub(super) options: Options,
    pub(super) ends: Ends,
    /// The QP that it has offered to its peer.
    pub(super) qpn: Option<Qpn>,
    pub(super) slot: Option<CmPort>,
    /// For a listener: has the requests of other hosts steered to this process.
    pub(super) on_wire: Option<ServiceClaim>,
}

impl IdState {
    pub(super) fn new(queue: Arc<Queue>, space: PortSpace, qp_type: QpType) -> Self {
        Self {
            source: Arc::default(),
            queue,
            space,
            qp_type,
            stage: IdStage::Idle,
            ownership: Ownership::Owned,
            options: Options::default(),
            ends: Ends::default(),
            qpn: None,
            slot: None,
            on_wire: None,
        }
    }

    pub(super) fn ends(&self) -> Ends {
        Ends {
            route: self.route().ok(),
            ..self.ends
        }
    }

    fn set_option(&mut self, option: IdOption) -> Result<()> {
        let options = &mut self.options;
        match (option, self.stage) {
            (IdOption::TrafficClass(class), _) => options.traffic_class = class,
            (IdOption::ReuseAddress(reuse), IdStage::Idle) => options.reuse_address = reuse,
            (IdOption::OneFamily(only), IdStage::Idle | IdStage::Bound) => {
                options.one_family = Some(only);
            }
            (IdOption::AckTimeout(timeout), _) if self.qp_type.is_reliable() => {
                Error::check_range("the ACK timeout", timeout, 0, 31)?;
                options.ack_timeout = Some(timeout);
            }
            (IdOption::AckTimeout(_), _) => {
                return Err(Error::Invalid(
                    "only a reliable connection has an ACK timeout",
                ));
            }
            (IdOption::ReuseAddress(_), IdStage::Listening(_))
            | (IdOption::ReuseAddress(false) | IdOption::OneFamily(_), _) => {
                return Err(Error::Invalid(
                    "the option must be set before the id is bound",
                ));
            }
            (IdOption::ReuseAddress(true), _) => options.reuse_address = true,
        }
        Ok(())
    }

    /// The route, with the options that change it.
    pub(super) fn route(&self) -> Result<Route> {
        let mut route = self.ends.route.ok_or(NO_DEVICE)?;
        route.ack_timeout = self.options.ack_timeout.unwrap_or(route.ack_timeout);
        Ok(route)
    }
}

/// One end of a connection, a listener, or a member of multicast groups.
///
/// Dropping it disconnects or rejects, and waits until its events have been acknowledged.
pub struct Id {
    pub(super) manager: Arc<Manager>,
    pub(super) key: IdKey,
    pub(super) source: Arc<EventSource>,
}

impl Id {
    /// A new id. Only the IB port space leaves a choice of QP type.
    pub fn new(channel: &Channel, space: PortSpace, qp_type: u32) -> Result<Self> {
        let qp_type = match space {
            PortSpace::Tcp => QpType::Rc,
            PortSpace::Udp | PortSpace::Ipoib => QpType::Ud,
            PortSpace::Ib => qp_type.try_into()?,
        };
        emergency_heap::check()?;
        let manager = channel.manager.clone();
        let entry = IdState::new(channel.queue.clone(), space, qp_type);
        let source = entry.source.clone();
        let key = lock(&manager.state).insert(entry);
        Ok(Self {
            manager,
            key,
            source,
        })
    }

    /// Chooses what [`Delivery::tag`](super::Delivery::tag) will be for this id's events.
    pub fn set_tag(&self, tag: usize) {
        self.source.set_tag(tag);
    }

    pub fn ends(&self) -> Result<Ends> {
        self.with(|entry| Ok(entry.ends()))
    }

    pub fn set_option(&self, option: IdOption) -> Result<()> {
        self.with(|entry| entry.set_option(option))
    }

    /// Queues an event of the program's own making.
    pub fn post(&self, kind: u32, status: i32, argument: u64) -> Result<()> {
        emergency_heap::check()?;
        self.with(|entry| {
            entry.report(
                self.key,
                Event::Posted {
                    kind,
                    status,
                    argument,
                },
            );
            Ok(())
        })
    }

    /// Moves the id, and its undelivered events, to another channel.
    pub fn migrate(&self, channel: &Channel) -> Result<()> {
        let mut state = lock(&self.manager.state);
        let entry = state.entry(self.key)?;
        let old = std::mem::replace(&mut entry.queue, channel.queue.clone());
        for queued in old.purge(self.key.0, |_| true) {
            if let Some(child) = queued.child.and_then(|child| state.ids.get_mut(&child)) {
                child.queue = channel.queue.clone();
            }
            channel.queue.push(self.key.0, queued);
        }
        Ok(())
    }

    /// Waits until every event that was delivered for this id has been acknowledged.
    pub fn await_acknowledgements(&self) {
        (self.manager.links.device).wait_for_acknowledgements(&self.source, "CM id");
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut IdState) -> Result<T>) -> Result<T> {
        work(lock(&self.manager.state).entry(self.key)?)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.manager.step(|state, now| state.close(self.key, now));
        self.await_acknowledgements();
    }
}

impl State {
    pub(super) fn entry(&mut self, key: IdKey) -> Result<&mut IdState> {
        self.ids.get_mut(&key).ok_or(Error::NotLive("id"))
    }

    /// Ends an id's connection, frees its port, and drops its undelivered events. A listener's
    /// waiting requests are rejected.
    pub(super) fn close(&mut self, key: IdKey, now: Instant) {
        let Some(entry) = self.ids.remove(&key) else {
            return;
        };
        if let Some(slot) = entry.slot {
            self.ports.release(key, slot);
        }
        if let Some(connection) = entry.stage.connection() {
            self.by_connection.remove(&connection);
            self.machine.close(now, connection);
        }
        let dropped = entry.queue.purge(key.0, |_| true);
        for child in dropped.into_iter().filter_map(|queued| queued.child) {
            self.close(child, now);
        }
    }
}
