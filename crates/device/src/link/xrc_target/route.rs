//! The address of a target QP whose peer sends packets, and which of its openers serves those.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softverbs_model::{AddressVector, Gid, GlobalRoute, Psn, QpAttributes, Qpn};
use softverbs_os::arena::Arena;
use softverbs_os::random;

use super::checkpoint::{Checkpoint, Turn};
use super::spool::Spool;
use super::{TargetSlot, find};
use crate::link::Links;

/// What carries the packets of a target QP.
#[derive(Clone, Copy, Debug)]
pub enum Carrier {
    Udp,
    LocalSocket,
}

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub struct WireRoute {
    /// Tells one connection from the next. It is 0 while there is none on the wire.
    pub number: AtomicU64,
    destination: [AtomicU64; 2],
    details: AtomicU32,
    flow_label: AtomicU32,
    pub first_psn: AtomicU32,
    /// A process, or 0.
    pub server: AtomicU32,
    pub beats: AtomicU32,
    checkpoint: Checkpoint,
}

impl WireRoute {
    /// Says whether that changes anything. The caller holds the domain's lock.
    pub fn publish(&self, route: Option<(&QpAttributes, Carrier)>) -> bool {
        let was_on_wire = self.number.swap(0, Release) != 0;
        let Some((attributes, carrier)) = route else {
            return was_on_wire;
        };
        let route = attributes.address.global.unwrap_or_default();
        for (word, bytes) in self
            .destination
            .iter()
            .zip(route.destination.0.as_chunks().0)
        {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let details = [
            route.source_index,
            route.traffic_class,
            attributes.address.service_level,
            carrier as u8,
        ];
        self.details.store(u32::from_ne_bytes(details), Relaxed);
        self.flow_label.store(route.flow_label, Relaxed);
        self.first_psn.store(attributes.rq_psn.get(), Relaxed);
        self.server.store(0, Relaxed);
        self.number.store(random() | 1, Release);
        true
    }

    pub fn is_published(&self) -> bool {
        self.number.load(Acquire) != 0
    }

    pub fn is_local(&self) -> bool {
        self.details.load(Relaxed).to_ne_bytes()[3] == Carrier::LocalSocket as u8
    }

    pub fn address(&self) -> AddressVector {
        let [source_index, traffic_class, service_level, _] =
            self.details.load(Relaxed).to_ne_bytes();
        let halves = self
            .destination
            .each_ref()
            .map(|word| word.load(Relaxed).to_ne_bytes());
        let destination = Gid(zerocopy::transmute!(halves));
        AddressVector {
            global: Some(GlobalRoute {
                destination,
                source_index,
                traffic_class,
                flow_label: self.flow_label.load(Relaxed),
                ..GlobalRoute::default()
            }),
            service_level,
            ..AddressVector::default()
        }
    }

    pub fn hand_over(&self, from: u32, to: u32) -> bool {
        (self.server.compare_exchange(from, to, Relaxed, Relaxed)).is_ok()
    }
}

/// One connection of a target QP, as one of its openers sees it.
#[derive(Clone, Debug)]
pub struct Seat {
    pub arena: Arc<Arena>,
    pub spool: Arc<Spool>,
    pub qpn: Qpn,
    pub route: u64,
}

impl Seat {
    /// Gives nothing once the connection has ended.
    pub fn target(&self) -> Option<&TargetSlot> {
        find(&self.arena, self.qpn).filter(|target| target.route.number.load(Acquire) == self.route)
    }

    /// What waited in the socket of a process that has been relieved may be of any age.
    pub fn is_server(&self, links: &Links) -> bool {
        self.target().is_some_and(|target| {
            target.route.server.load(Relaxed) == links.device.identity.tag().0
        })
    }

    /// Gives nothing while the last server is still in the middle of its turn.
    pub fn take_turn(&self, links: &Links) -> Option<Turn<'_>> {
        let checkpoint = &self.target()?.route.checkpoint;
        checkpoint.take(&links.device.identity, &self.spool, self.qpn, self.route)
    }

    pub fn expected(&self) -> Option<Psn> {
        let route = &self.target()?.route;
        let first = Psn::new(route.first_psn.load(Relaxed));
        Some(route.checkpoint.expected(self.route).unwrap_or(first))
    }
}
