//! The address of a target QP whose peer sends packets, and which of its openers serves those.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softverbs_model::{AddressVector, Gid, GlobalRoute, Psn, QpAttributes, Qpn};
use softverbs_os::arena::Arena;
use softverbs_os::random;

use super::checkpoint::{Checkpoint, CheckpointGuard};
use super::reassembly::ReassemblyBuffer;
use super::{TargetContext, find};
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
    /// The process that serves the target, or 0.
    pub server: AtomicU32,
    pub heartbeats: AtomicU32,
    checkpoint: Checkpoint,
}

impl WireRoute {
    /// Sets or clears the route, and returns whether there is or was one. The caller holds the domain's
    /// lock.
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
pub struct TargetConnection {
    pub arena: Arc<Arena>,
    pub reassembly: Arc<ReassemblyBuffer>,
    pub qpn: Qpn,
    pub route: u64,
}

impl TargetConnection {
    /// Returns `None` once the connection has ended.
    pub fn target(&self) -> Option<&TargetContext> {
        find(&self.arena, self.qpn).filter(|target| target.route.number.load(Acquire) == self.route)
    }

    /// Whether this process serves the target. One that has been replaced must drop its packets, which may
    /// be of any age.
    pub fn is_server(&self, links: &Links) -> bool {
        self.target().is_some_and(|target| {
            target.route.server.load(Relaxed) == links.device.identity.tag().0
        })
    }

    /// Returns `None` while the last server still holds the lock.
    pub fn lock_checkpoint(&self, links: &Links) -> Option<CheckpointGuard<'_>> {
        let checkpoint = &self.target()?.route.checkpoint;
        checkpoint.take(
            &links.device.identity,
            &self.reassembly,
            self.qpn,
            self.route,
        )
    }

    pub fn expected(&self) -> Option<Psn> {
        let route = &self.target()?.route;
        let first = Psn::new(route.first_psn.load(Relaxed));
        Some(route.checkpoint.expected(self.route).unwrap_or(first))
    }
}
