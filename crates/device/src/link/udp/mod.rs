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
mod restraint;
mod sender;
mod share;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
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
use crate::process::Device;

pub use capture::Capture;
pub use connection::{Attachment, Owner};
pub use deaths::{Bounce, DeathWatch};
pub use incident::Incident;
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
    is_busy: AtomicBool,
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
            is_busy: AtomicBool::new(false),
            death_watch: OnceLock::new(),
            owed: Owed::default(),
            patience: Patience::default(),
            mappings: MappingLookup::default(),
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

    /// Makes sure that the senders of the messages that a poll has just taken get to know. The
    /// caller must hold no queue's lock.
    #[inline]
    pub fn acknowledge_polled(&self, device: &Device) {
        if self.owed.is_any() {
            self.owed.send(device);
        }
    }

    /// A thread that arms a CQ is about to sleep, so the engine must read for it.
    #[inline]
    pub fn polling_ends(&self, device: &Device) {
        if self.is_polled() {
            self.busiest()
                .inspect(|endpoint| endpoint.end_lease(device));
        }
    }

    pub(crate) fn survey(&self) -> MappingProbe<'_> {
        MappingProbe::new(&self.mappings)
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
        lock(&self.sign).take();
        let endpoints = lock(&self.endpoints).close();
        let local = lock(&self.local).close();
        for endpoint in endpoints.chain(local) {
            endpoint.impaired.finish(device);
        }
        drop(std::mem::take(&mut *lock(&self.connections)));
        self.set_busiest(|busiest| *busiest = None);
    }
}
