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
mod capture;
mod connection;
mod datagram;
mod deaths;
mod endpoint;
mod impaired;
mod inbound;
mod incident;
mod link;
mod local;
mod outlets;
mod owed;
mod patience;
mod ports;
pub mod requester;
mod restraint;
mod sender;
mod share;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_model::{Qpn, Result, Settings};
use softverbs_os::pages::{MappingLookup, MappingProbe};
use softverbs_os::{Fd, lock};

use self::connection::Connection;
use self::endpoint::Endpoint;
use self::local::LocalSockets;
use self::owed::Owed;
use self::patience::Patience;
use self::ports::Endpoints;
use super::Links;

pub use capture::Capture;
pub use connection::{Attachment, Owner};
pub use deaths::{Bounce, DeathWatch};

pub use ports::{Offered, Service};
pub use sender::{Path, Sender};

/// Making one opens no port.
#[derive(Debug)]
pub struct Wire {
    pub capture: Option<Capture>,
    endpoints: Mutex<Endpoints>,
    local: Mutex<LocalSockets>,
    /// Tells this host's other processes that we take nothing through shared memory.
    sign: Mutex<Option<Fd>>,
    connections: Mutex<BTreeMap<Qpn, Arc<Connection>>>,
    /// Where packets came lately, which threads that poll a CQ read too.
    busiest: Mutex<Option<Arc<Endpoint>>>,

    death_watch: OnceLock<Weak<dyn DeathWatch>>,
    owed: Owed,
    patience: Patience,
    mappings: MappingLookup,
}

impl Wire {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            capture: settings.pcap.as_deref().map(Capture::open).transpose()?,
            endpoints: Mutex::default(),
            local: Mutex::default(),
            sign: Mutex::default(),
            connections: Mutex::default(),
            busiest: Mutex::default(),

            death_watch: OnceLock::new(),
            owed: Owed::default(),
            patience: Patience::default(),
            mappings: MappingLookup::default(),
        })
    }

    /// Reads the busiest socket for a thread that has found a CQ empty. Says whether anything came.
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

    pub(crate) fn survey(&self) -> MappingProbe<'_> {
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
        lock(&self.sign).take();
        let endpoints = lock(&self.endpoints).close();
        let local = lock(&self.local).close();
        for endpoint in endpoints.chain(local) {
            endpoint.impaired.finish(links);
        }
        drop(std::mem::take(&mut *lock(&self.connections)));
        self.set_busiest(links, |busiest| *busiest = None);
    }
}
