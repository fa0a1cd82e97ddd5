//! What a device is before it is opened: a name, a port and limits.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::detours::Detours;
use super::{Context, Device};
use crate::model::{Absence, Address, Gid, Interface, Limits, LinkLayer, Port, Result, Settings};
use crate::os::log::Log;
use crate::os::{lock, netdev};

/// For how long the host's addresses are trusted when one is not among them.
const ADDRESSES_STAY: Duration = Duration::from_millis(100);

/// Making one starts nothing.
#[derive(Debug)]
pub struct Adapter {
    pub settings: Settings,
    pub port: Port,
    pub limits: Limits,
    pub log: Log,
    pub(super) detours: Detours,
    session: Mutex<Weak<Session>>,
    interfaces: Mutex<Option<(Instant, Vec<Interface>)>>,
}

/// Keeps the device running. Each open context has a share in it.
#[derive(Debug)]
pub(super) struct Session(pub Arc<Device>);

impl Drop for Session {
    fn drop(&mut self) {
        self.0.shut_down();
    }
}

impl Adapter {
    /// A locally administered OUI, which no client takes for a vendor that it has special code for.
    pub const VENDOR: u32 = 0x02_5356;
    pub const PART: u32 = 1;
    pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

    pub fn new(settings: &Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            port: Port::new(
                settings.link_layer,
                netdev::choose(settings.netdev.as_deref())?,
            ),
            limits: Limits::DEFAULT,
            log: Log::new(settings.log),
            detours: Detours::new(settings),
            settings: settings.clone(),
            session: Mutex::default(),
            interfaces: Mutex::default(),
        }))
    }

    pub fn name(&self) -> &str {
        self.settings.device_name.as_str()
    }

    pub fn guid(&self) -> u64 {
        self.port.interface.guid()
    }

    pub fn open(self: &Arc<Self>) -> Result<Arc<Context>> {
        let mut current = lock(&self.session);
        let session = match current.upgrade() {
            Some(session) => session,
            None => Arc::new(Session(Device::start(Arc::clone(self))?)),
        };
        *current = Arc::downgrade(&session);
        Context::new(session)
    }

    /// The running device, while a context is open.
    pub fn device(&self) -> Option<Arc<Device>> {
        lock(&self.session)
            .upgrade()
            .map(|session| Arc::clone(&session.0))
    }

    /// Checks that `address` leads to this host.
    ///
    /// An InfiniBand port goes by the LID, unless that is 0 and there is a GID.
    #[inline]
    pub fn check_local(&self, address: &Address) -> Result<(), Absence> {
        let by_lid = self.port.link_layer == LinkLayer::InfiniBand
            && (address.lid != 0 || address.global.is_none());
        match address.global {
            _ if by_lid && address.lid != self.port.lid() => Err(Absence::UnknownLid(address.lid)),
            Some(route) if !self.is_local(route.destination) => {
                Err(Absence::UnknownGid(route.destination))
            }
            _ => Ok(()),
        }
    }

    /// Whether `gid` belongs to any interface of this host.
    #[inline]
    pub fn is_local(&self, gid: Gid) -> bool {
        self.port.gids.contains(&gid) || self.is_on_other_interface(gid)
    }

    fn is_on_other_interface(&self, gid: Gid) -> bool {
        let owns = |all: &[Interface]| all.iter().any(|interface| interface.owns(gid));
        let mut known = lock(&self.interfaces);
        match &*known {
            Some((_, all)) if owns(all) => true,
            Some((read, _)) if read.elapsed() < ADDRESSES_STAY => false,
            _ => owns(
                &known
                    .insert((Instant::now(), netdev::interfaces().unwrap_or_default()))
                    .1,
            ),
        }
    }
}
