//! XRC target QPs whose peer is on the wire.
//!
//! A target must outlive the process that connected it. So its address is published in its domain,
//! and each process that has it open claims its packets. The oldest claim gets them; when that one
//! ends, the next goes on from the PSN in the slot.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Domains;
use crate::device::Device;
use crate::device::shared::slot::Slot;
use crate::device::wire::{Attachment, Owner};
use crate::model::{Address, Gid, GlobalRoute, QpAttributes, QpType, Qpn};
use crate::os::arena::Arena;
use crate::os::{lock, random};

#[derive(zerocopy::FromBytes)]
#[repr(C)]
pub(super) struct WireRoute {
    /// Tells one connection from the next. It is 0 while there is none on the wire.
    number: AtomicU64,
    destination: [AtomicU64; 2],
    details: AtomicU64,
}

impl WireRoute {
    /// Says whether that changes anything. The caller holds the domain's lock.
    pub fn publish(&self, address: Option<&Address>) -> bool {
        let was_on_wire = self.number.swap(0, Release) != 0;
        let Some((address, route)) = address.and_then(|address| Some((address, address.global?)))
        else {
            return was_on_wire;
        };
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
            address.service_level,
            0,
        ];
        self.details
            .store(u32::from_ne_bytes(details).into(), Relaxed);
        self.number.store(random() | 1, Release);
        true
    }

    fn address(&self) -> Address {
        let [source_index, traffic_class, service_level, _] =
            (self.details.load(Relaxed) as u32).to_ne_bytes();
        let halves = self
            .destination
            .each_ref()
            .map(|word| word.load(Relaxed).to_ne_bytes());
        let destination = Gid(zerocopy::transmute!(halves));
        Address {
            global: Some(GlobalRoute {
                destination,
                source_index,
                traffic_class,
                ..GlobalRoute::default()
            }),
            service_level,
            ..Address::default()
        }
    }
}

impl Domains {
    pub(super) fn follow_route(
        &self,
        device: &Device,
        arena: &Arc<Arena>,
        slot: &Slot,
        route: &WireRoute,
    ) {
        let (qpn, mut attachments) = (slot.qpn(), lock(&self.attachments));
        let number = route.number.load(Acquire);
        if attachments.get(&qpn).map_or(0, |(known, _)| *known) == number {
            return;
        }
        attachments.remove(&qpn);
        let attributes = QpAttributes {
            address: route.address(),
            ..slot.attributes()
        };
        if number != 0
            && let Ok(Some(path)) = device.choose_link(&attributes.address, attributes.dest_qpn)
        {
            let owner = Owner::Domain(Arc::clone(arena));
            let attachment =
                Attachment::new(device, owner, qpn, QpType::XrcReceive, &attributes, path);
            attachments.insert(qpn, (number, attachment));
        }
    }

    /// Leaves the wire, unless this process has another handle to the QP.
    pub(super) fn forget_route(&self, qpn: Qpn) {
        let targets: Vec<_> = lock(&self.targets)
            .iter()
            .filter_map(|target| target.upgrade())
            .collect();
        if targets.iter().all(|target| target.qpn != qpn) {
            lock(&self.attachments).remove(&qpn);
        }
    }
}
