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

/// The sending sockets of one local address. All remote hosts share them, since their datagrams differ in
/// the destination anyway.
#[derive(Debug)]
pub(super) struct SendSockets {
    this: Weak<Self>,
    links: Weak<Links>,
    local: SocketAddr,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    open: BTreeMap<Addressee, Weak<SendSocket>>,
    /// The sockets that were asked for since the last sweep, and between the last two.
    recent: BTreeMap<Addressee, Arc<SendSocket>>,
    earlier: BTreeMap<Addressee, Arc<SendSocket>>,
    alarm: Alarm,
}

#[derive(Debug)]
pub(super) struct SendSocket {
    pub socket: Arc<Socket>,
    links: Weak<Links>,
    watch: OnceLock<Watched<Arc<Socket>>>,
}

impl SendSockets {
    pub fn new(links: &Links, local: SocketAddr) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            links: links.this.clone(),
            local,
            state: Mutex::default(),
        })
    }

    /// The socket for packets to `addressee`, unless the process can open no more.
    pub fn get(&self, links: &Links, addressee: Addressee) -> Option<Arc<SendSocket>> {
        let state = &mut *lock(&self.state);
        if let Some(send_socket) = state.recent.get(&addressee) {
            return Some(Arc::clone(send_socket));
        }
        let open = state.open.get(&addressee).and_then(Weak::upgrade);
        let send_socket = open.or_else(|| SendSocket::open(links, self.local))?;
        state.open.insert(addressee, Arc::downgrade(&send_socket));
        state.recent.insert(addressee, Arc::clone(&send_socket));
        self.sweep_later(links, state);
        Some(send_socket)
    }

    fn sweep_later(&self, links: &Links, state: &mut State) {
        let deadline = Instant::now() + SWEEP_PERIOD;
        state
            .alarm
            .set(&links.device.engine, deadline, self.this.clone());
    }
}

/// Closes the sockets that have not been asked for lately.
impl Task for SendSockets {
    fn run(&self) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        let state = &mut *lock(&self.state);
        state.alarm.rang();
        state.earlier = std::mem::take(&mut state.recent);
        state
            .open
            .retain(|_, send_socket| send_socket.strong_count() > 0);
        if !state.earlier.is_empty() {
            self.sweep_later(&links, state);
        }
    }
}

impl SendSocket {
    fn open(links: &Links, local: SocketAddr) -> Option<Arc<Self>> {
        let send_socket = Arc::new(Self {
            socket: Arc::new(Socket::for_sending(local).ok()?),
            links: links.this.clone(),
            watch: OnceLock::new(),
        });
        let (socket, task) = (
            Arc::clone(&send_socket.socket),
            Arc::downgrade(&send_socket),
        );
        let watch = links.device.engine.watch(socket, task).ok()?;
        send_socket.watch.get_or_init(|| watch);
        Some(send_socket)
    }
}

/// Reads the ICMP errors.
impl Task for SendSocket {
    fn run(&self) {
        let Some(links) = self.links.upgrade() else {
            return;
        };
        // This holds a whole management datagram, and the headers of any other packet.
        let mut buffer = [0; 512];
        while let Some((to, quoted)) = self.socket.bounced(&mut buffer) {
            links.report_icmp_error(self.socket.local().ip().into(), to.ip().into(), quoted);
        }
    }
}
