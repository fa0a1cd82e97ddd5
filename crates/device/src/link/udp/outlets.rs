//! The sockets that packets leave by: one for each process or listener that they are for.
//!
//! A receiving host's GRO merges datagrams that have the same addresses and ports, and the kernel then
//! gives the whole run to the process that the first is for. So packets for different processes must
//! differ in their source port, which RoCEv2 leaves to the sender. A port of our own also brings us the
//! ICMP errors for our packets.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use softverbs_os::lock;
use softverbs_os::udp::{Addressee, Socket};

use crate::link::Links;
use crate::runtime::engine::{Alarm, Task, Watched};

/// A socket that no connection has stays open for at least this long, for the next datagram.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Those of one address. Hosts share them, since their datagrams differ in the destination anyway.
#[derive(Debug)]
pub(super) struct Outlets {
    this: Weak<Self>,
    links: Weak<Links>,
    local: SocketAddr,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    open: BTreeMap<Addressee, Weak<Outlet>>,
    /// Those that were asked for since the last sweep, and between the last two.
    recent: BTreeMap<Addressee, Arc<Outlet>>,
    earlier: BTreeMap<Addressee, Arc<Outlet>>,
    alarm: Alarm,
}

#[derive(Debug)]
pub(super) struct Outlet {
    pub socket: Arc<Socket>,
    links: Weak<Links>,
    watch: OnceLock<Watched<Arc<Socket>>>,
}

impl Outlets {
    pub fn new(links: &Links, local: SocketAddr) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            links: links.this.clone(),
            local,
            state: Mutex::default(),
        })
    }

    /// The one for packets to `addressee`, unless the process can open no more sockets.
    pub fn get(&self, links: &Links, addressee: Addressee) -> Option<Arc<Outlet>> {
        let state = &mut *lock(&self.state);
        if let Some(outlet) = state.recent.get(&addressee) {
            return Some(Arc::clone(outlet));
        }
        let open = state.open.get(&addressee).and_then(Weak::upgrade);
        let outlet = open.or_else(|| Outlet::open(links, self.local))?;
        state.open.insert(addressee, Arc::downgrade(&outlet));
        state.recent.insert(addressee, Arc::clone(&outlet));
        self.sweep_later(links, state);
        Some(outlet)
    }

    fn sweep_later(&self, links: &Links, state: &mut State) {
        let deadline = Instant::now() + SWEEP_PERIOD;
        state
            .alarm
            .set(&links.device.engine, deadline, self.this.clone());
    }
}

/// Lets go of those that have not been asked for lately.
impl Task for Outlets {
    fn run(&self) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        let state = &mut *lock(&self.state);
        state.alarm.rang();
        state.earlier = std::mem::take(&mut state.recent);
        state.open.retain(|_, outlet| outlet.strong_count() > 0);
        if !state.earlier.is_empty() {
            self.sweep_later(&links, state);
        }
    }
}

impl Outlet {
    fn open(links: &Links, local: SocketAddr) -> Option<Arc<Self>> {
        let outlet = Arc::new(Self {
            socket: Arc::new(Socket::for_sending(local).ok()?),
            links: links.this.clone(),
            watch: OnceLock::new(),
        });
        let (socket, task) = (Arc::clone(&outlet.socket), Arc::downgrade(&outlet));
        let watch = links.device.engine.watch(socket, task).ok()?;
        outlet.watch.get_or_init(|| watch);
        Some(outlet)
    }
}

/// Reads the ICMP errors.
impl Task for Outlet {
    fn run(&self) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        // This holds a whole management datagram, and the headers of any other packet.
        let mut buffer = [0; 512];
        while let Some((to, quoted)) = self.socket.bounced(&mut buffer) {
            links.report_bounce(self.socket.local().ip().into(), to.ip().into(), quoted);
        }
    }
}
