//! An endpoint's membership among the processes that share its port.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_model::Result;
use softverbs_os::udp::{Addressee, PortMember};
use softverbs_os::{Fd, lock, log};
use softverbs_roce::IpUdpHeader;

use super::endpoint::Endpoint;
use crate::link::Links;
use crate::runtime::engine::{Alarm, Task, Watched};

#[derive(Debug)]
pub struct PortShare {
    this: Weak<Self>,
    links: Weak<Links>,
    endpoint: Weak<Endpoint>,
    local: SocketAddr,
    member: Mutex<(PortMember, Alarm)>,
    watch: OnceLock<Watched<Arc<Fd>>>,
}

impl PortShare {
    pub fn new(links: &Links, endpoint: Weak<Endpoint>, member: PortMember) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            links: links.this.clone(),
            endpoint,
            local: member.socket().local(),
            member: Mutex::new((member, Alarm::default())),
            watch: OnceLock::new(),
        })
    }

    /// Has the engine attend to the other members from now on.
    pub fn watch(&self, links: &Links) -> Result<()> {
        let events = Arc::clone(lock(&self.member).0.events());
        let watch = links.device.engine.watch(events, self.this.clone())?;
        self.watch.get_or_init(|| watch);
        links.device.engine.soon(self.this.clone());
        Ok(())
    }

    pub fn claim(&self, links: &Links, addressees: &[Addressee]) {
        if let Err(errno) = lock(&self.member).0.claim(addressees) {
            let text = format_args!("cannot claim packets on {}: {errno}", self.local);
            links.device.log().warn(log::kind("claim packets"), text);
        }
    }

    pub fn release(&self, addressees: &[Addressee]) {
        lock(&self.member).0.release(addressees);
    }

    /// Passes a datagram on, if it concerns the sharing of the port or is another process's.
    pub fn passes_on(&self, envelope: &IpUdpHeader, datagram: &[u8]) -> bool {
        lock(&self.member).0.intercept(envelope, datagram)
    }
}

impl Task for PortShare {
    fn run(&self) {
        let (Some(endpoint), Some(links)) = (self.endpoint.upgrade(), self.links.upgrade()) else {
            return;
        };
        let (forwarded, has_departure) = {
            let (member, alarm) = &mut *lock(&self.member);
            alarm.rang();
            let forwarded = member.process_events();
            if let Some(deadline) = member.deadline() {
                alarm.set(&links.device.engine, deadline, self.this.clone());
            }
            (forwarded, member.take_departure())
        };
        endpoint.take_forwarded(&links, &forwarded);
        if has_departure {
            links.report_departure();
        }
    }
}
