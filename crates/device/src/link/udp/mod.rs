//! The link to other hosts: RoCEv2 on UDP sockets. Processes of one host that share no memory
//! exchange the same packets on Unix sockets ([`local`]).
//!
//! ```text
//! send queue -> roce::Requester -> Sender ----+ its Outlets (one for each peer process)
//!                                             | Endpoint (one for each address)
//! Responder <- roce::Responder <- arrival <---+
//! ```
//!
//! Locks are taken in this order: an endpoint's reader, a QP's send queue or the connection
//! manager, a [`Connection`], and last the tables here.

mod arrival;
mod busy_retry;
mod capture;
mod connection;
mod datagram;
mod deaths;
mod endpoint;
mod impaired;
mod inbound;
mod link;
mod local;
mod owed;
mod polling_backoff;
mod ports;
pub mod requester;
mod send_sockets;
mod sender;
mod share;
mod wire_counter;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_model::{Qpn, Result, Settings};
use softverbs_os::pages::{MappingLookup, MappingProbe};
use softverbs_os::{Fd, lock};

use self::busy_retry::BusyRetry;
use self::connection::Connection;
use self::endpoint::Endpoint;
use self::local::LocalSockets;
use self::owed::PendingAcks;
use self::ports::Endpoints;
use super::Links;

pub use capture::Capture;
pub use connection::{ConnectionGuard, ConnectionOwner};
pub use deaths::{Bounce, PeerDeathHandler};

pub use ports::{CmListener, ServiceClaim};
pub use sender::{PacketSender, Path};

/// A device's UDP sockets and its connections on them. Making one opens no port.
#[derive(Debug)]
pub struct Wire {
    pub capture: Option<Capture>,
    endpoints: Mutex<Endpoints>,
    local: Mutex<LocalSockets>,
    /// An abstract socket name, which tells this host's other processes that we take nothing through
    /// shared memory.
    marker: Mutex<Option<Fd>>,
    connections: Mutex<BTreeMap<Qpn, Arc<Connection>>>,
    /// The endpoint on which packets came last. Threads that poll a CQ read it too.
    busiest: Mutex<Option<Arc<Endpoint>>>,

    death_handler: OnceLock<Weak<dyn PeerDeathHandler>>,
    owed: PendingAcks,
    busy_retry: BusyRetry,
    mappings: MappingLookup,
}

impl Wire {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            capture: settings.pcap.as_deref().map(Capture::open).transpose()?,
            endpoints: Mutex::default(),
            local: Mutex::default(),
            marker: Mutex::default(),
            connections: Mutex::default(),
            busiest: Mutex::default(),

            death_handler: OnceLock::new(),
            owed: PendingAcks::default(),
            busy_retry: BusyRetry::default(),
            mappings: MappingLookup::default(),
        })
    }

    /// Reads the busiest socket for a thread that has found a CQ empty. Returns whether anything came.
    pub fn poll(&self, links: &Links) -> bool {
        self.busiest().is_some_and(|endpoint| endpoint.poll(links))
    }

    pub fn send_owed_acks(&self, links: &Links) {
        self.owed.send(links);
    }

    /// Gives the busiest socket back to the engine.
    pub fn end_polling(&self, links: &Links) {
        self.busiest().inspect(|endpoint| endpoint.end_lease(links));
    }

    pub(crate) fn probe(&self) -> MappingProbe<'_> {
        MappingProbe::new(&self.mappings)
    }

    fn busiest(&self) -> Option<Arc<Endpoint>> {
        lock(&self.busiest).clone()
    }

    /// Changes the endpoint that pollers read, if `change` says so.
    fn set_busiest(&self, links: &Links, change: impl FnOnce(&mut Option<Arc<Endpoint>>)) {
        let mut busiest = lock(&self.busiest);
        change(&mut busiest);
        links
            .device
            .link_hooks
            .is_wire_busy
            .store(busiest.is_some(), Relaxed);
    }

    /// Gives the port up.
    pub fn close(&self, links: &Links) {
        lock(&self.marker).take();
        let endpoints = lock(&self.endpoints).close();
        let local = lock(&self.local).close();
        for endpoint in endpoints.chain(local) {
            endpoint.impaired.finish(links);
        }
        drop(std::mem::take(&mut *lock(&self.connections)));
        self.set_busiest(links, |busiest| *busiest = None);
    }
}
