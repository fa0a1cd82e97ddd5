//! How messages leave and arrive. Between the processes of a host they ride on the fabric's
//! sockets, and on the wire they go to QP 1.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use softverbs_model::{Gid, QpnBlock, Result};
use softverbs_os::{exit, log};
use softverbs_roce::cm::{CmOutput, IpCmHeader, Mad, ProbePolicy};

use super::events::Event;
use super::route::{self, Route};
use super::{Manager, State};
use crate::adapter::Adapter;
use crate::link::Links;
use crate::link::shm::{self, CmService, Message, PeerState};
use crate::link::udp::{self, Bounce, PeerDeathHandler};
use crate::runtime::engine::Task;

/// A communication id begins with its process's block number, so that an answer from another host
/// can be passed to the right process.
const BLOCK_SHIFT: u32 = 23;

/// How often a last message is sent, in place of the retries that cannot follow.
const FINAL_COPIES: usize = 2;

pub(super) fn id_range(block: QpnBlock) -> RangeInclusive<u32> {
    let first = u32::from(block.0) << BLOCK_SHIFT;
    first..=first + ((1 << BLOCK_SHIFT) - 1)
}

/// Where another connection manager is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CmPeer {
    /// This very process.
    Own,
    /// Another process of this host, by its key in [`State::processes`]. Its block would not do:
    /// that may have a new owner before we hear of the death.
    Process(usize),
    /// On the wire, which can also lead to this host.
    Host { local: Gid, remote: Gid },
}

impl CmPeer {
    pub(super) fn is_on_host(self) -> bool {
        !matches!(self, Self::Host { local, remote } if local != remote)
    }

    /// A process that we reach through shared memory hangs up when it dies. One that shares our UDP
    /// port is seen to leave that, so an idle program on one host is never woken.
    pub(super) fn probing(self) -> ProbePolicy {
        match self {
            Self::Own | Self::Process(_) => ProbePolicy::Never,
            Self::Host { .. } if self.is_on_host() => ProbePolicy::OnSuspicion,
            Self::Host { .. } => ProbePolicy::Always,
        }
    }

    /// Whether a request's addresses and path are really its sender's. Another host must not pass
    /// for a local program, and neither it nor another user may aim our QP at a third host.
    pub(super) fn may_claim(self, adapter: &Adapter, call: &IpCmHeader, route: &Route) -> bool {
        let claimed = [
            call.destination.ip(),
            call.source.ip(),
            route.destination.destination.ip(),
        ];
        let Self::Host { local, remote } = self else {
            return (claimed.iter()).all(|ip| ip.is_loopback() || adapter.is_local((*ip).into()));
        };
        if self.is_on_host() && local.ip().is_loopback() {
            return claimed.iter().all(|ip| route::is_ours(&adapter.port, *ip));
        }
        let gid = |ip: IpAddr| {
            if ip.is_loopback() && self.is_on_host() {
                local
            } else {
                ip.into()
            }
        };
        claimed.map(gid) == [local, remote, remote] && route.destination.destination == remote
    }
}

impl Manager {
    /// Whom to send a request to. If nobody on this host listens, we refuse it ourselves.
    pub(super) fn peer_for(
        &self,
        state: &mut State,
        call: &IpCmHeader,
        route: &Route,
    ) -> Result<CmPeer> {
        let on_wire = CmPeer::Host {
            local: route.source,
            remote: route.destination.destination,
        };
        if !self
            .links
            .device
            .adapter
            .is_local(route.destination.destination)
        {
            return Ok(on_wire);
        }
        let listener = state.ports.locate(call.space, call.destination)?;
        match listener.filter(|listener| self.links.needs_wire_to(listener.block)) {
            Some(listener) if listener.is_private => {
                let (local, remote) = (
                    udp::CmListener::LOOPBACK.into(),
                    udp::CmListener::LOOPBACK.into(),
                );
                return Ok(CmPeer::Host { local, remote });
            }
            Some(_) => return Ok(on_wire),
            None => {}
        }
        let other = listener.map(|listener| listener.block);
        let other = other.filter(|&block| block != self.links.device.block());
        other.map_or(Ok(()), |block| self.links.fabric.check_room(block))?;
        let process = other.map(|block| self.links.fabric.peer(block));
        Ok(match process {
            Some(process) if process.is_gone() => {
                self.explain_loss(&process);
                CmPeer::Own
            }
            Some(process) => state.meet(&process),
            None => CmPeer::Own,
        })
    }

    /// Logs why a peer is gone, if it did not die. The program will see a rejection or a disconnection.
    fn explain_loss(&self, process: &shm::Peer) {
        if let PeerState::Gone(Some(why)) = process.state_for(&self.links.device.identity) {
            let text = format_args!("the process at the other end of a CM connection {why}");
            self.links
                .device
                .log()
                .warn(log::kind(("CM peer", why)), text);
        }
    }

    /// Carries out what the protocol asks for, and sets the timer.
    pub(super) fn drain(&self, state: &mut State, now: Instant) {
        while let Some(output) = state.machine.next_output() {
            match output {
                CmOutput::Send(peer, mad) => self.send(state, now, peer, mad),
                CmOutput::Request(id, peer, mad) => self.admit(state, now, id, peer, &mad),
                CmOutput::Event(id, event) => self.report(state, id, event),
            }
        }
        if let Some(deadline) = state.machine.deadline() {
            state
                .alarm
                .set(&self.links.device.engine, deadline, self.this.clone());
        }
    }

    fn send(&self, state: &mut State, now: Instant, peer: CmPeer, mad: Mad) {
        if self.links.is_capturing() && !matches!(peer, CmPeer::Host { .. }) {
            state.captured.learn(&mad);
            self.links.capture_mad(state.captured.of(&mad), &mad);
        }
        match peer {
            _ if self.links.device.faults.drops_traffic() => {}
            CmPeer::Own => state.machine.receive(now, peer, mad),
            CmPeer::Process(key) => {
                if let Some(process) = state.processes.get(&key) {
                    process.send(Message::Service(mad.encode().into()));
                }
            }
            CmPeer::Host { local, remote } => {
                if state.guid_claim.is_none() {
                    state.guid_claim = Links::claim_guid(state.guid);
                }
                // Without the claim a probe would find us dead, so the message is lost until we have it.
                if state.guid_claim.is_some() {
                    self.links.send_mad(local, remote, &mad);
                }
            }
        }
    }
}

impl State {
    fn meet(&mut self, process: &Arc<shm::Peer>) -> CmPeer {
        let key = Arc::as_ptr(process).addr();
        self.processes.entry(key).or_insert_with(|| process.clone());
        CmPeer::Process(key)
    }
}

impl CmService for Manager {
    fn apply_faults(&self, has_failed: bool) {
        self.step(|state, _| {
            let ids = state.ids.iter().filter(|_| has_failed);
            for (key, entry) in ids.filter(|(_, entry)| entry.ends.route.is_some()) {
                entry.report(*key, Event::DeviceRemoved);
            }
        });
    }

    fn receive(&self, from: &Arc<shm::Peer>, bytes: &[u8]) {
        let Ok(mad) = Mad::parse(bytes) else { return };
        if self.links.device.faults.drops_traffic() {
            return;
        }
        self.step(|state, now| {
            let peer = state.meet(from);
            if self.links.is_capturing() {
                state.captured.learn(&mad);
            }
            state.machine.receive(now, peer, mad);
        });
    }

    fn receive_from_host(&self, local: Gid, remote: Gid, mad: Mad) {
        self.step(|state, now| {
            state
                .machine
                .receive(now, CmPeer::Host { local, remote }, mad)
        });
    }

    fn peer_gone(&self, process: &Arc<shm::Peer>) {
        let key = Arc::as_ptr(process).addr();
        self.step(|state, now| {
            if state.processes.remove(&key).is_some() {
                self.explain_loss(process);
                state.machine.peer_died(now, CmPeer::Process(key));
            }
        });
    }
}

impl PeerDeathHandler for Manager {
    fn bounced(&self, local: Gid, remote: Gid, bounce: Bounce<'_>) {
        let peer = CmPeer::Host { local, remote };
        self.step(|state, now| match bounce {
            Bounce::Message(mad) => state.machine.message_bounced(now, peer, mad),
            Bounce::Packet(qpn) => state.machine.packet_bounced(now, peer, qpn),
        });
    }

    fn departed(&self) {
        self.step(|state, now| state.machine.suspect(now));
    }
}

/// Processes of this host see ours end. Other hosts must be told, as the kernel would tell them.
impl exit::ExitHandler for Manager {
    fn try_run(&self) -> bool {
        let Ok(mut state) = self.state.try_lock() else {
            return false;
        };
        for (peer, mad) in state.machine.close_all(Instant::now()) {
            if let CmPeer::Host { local, remote } = peer {
                (0..FINAL_COPIES).for_each(|_| self.links.send_mad(local, remote, mad));
            }
        }
        true
    }
}

impl Task for Manager {
    fn run(&self) {
        self.step(|state, now| {
            state.alarm.rang();
            state.machine.expire(now);
        });
    }
}
