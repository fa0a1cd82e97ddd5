//! Giving out keys for regions and windows, and taking them back so that nobody still uses them.

use std::collections::LinkedList;
use std::sync::Mutex;

use crate::device::Device;
use crate::device::arena::keys::KeySlot;
use crate::device::arena::pins::Use;
use crate::model::{Key, Region, Result};
use crate::os::heap::Extent;
use crate::os::sharing::{Lease, Tenant};
use crate::os::{lock, random};

/// The key slots that are not in use. They never return to the heap, since a late peer may read them.
/// With a list, deregistration needs no large allocation.
#[derive(Debug, Default)]
pub(in crate::device) struct KeyPool(Mutex<LinkedList<Extent>>);

/// An id in the key table, with its slot.
#[derive(Debug)]
pub(in crate::device) struct KeyEntry {
    /// The id, with a random tag.
    pub key: Key,
    extent: Extent,
}

impl KeyEntry {
    /// Ids are unpredictable, since on a network the key is all that guards a region.
    pub fn new(device: &Device) -> Result<Self> {
        let spare = lock(&device.keys.0).pop_back();
        let extent = spare.map_or_else(|| device.heap.allocate(size_of::<KeySlot>()), Ok)?;
        loop {
            let key = Key(random() as u32);
            // Programs use all zeros and all ones for "no key".
            if (1..0xff_ffff).contains(&key.id())
                && device.host().header().keys.insert(key.id(), extent.line())
            {
                return Ok(Self { key, extent });
            }
        }
    }

    pub fn slot(&self) -> &KeySlot {
        self.extent.get()
    }

    pub fn publish(&self, region: &Region, lease: Option<&Lease>) {
        self.slot().publish(region);
        lease.inspect(|lease| lease.announce(|sharing| self.slot().share(sharing)));
    }

    /// Makes the key invalid, and waits for the uses that had begun.
    pub fn withdraw(&self, device: &Device) {
        self.slot().withdraw();
        let pins = &device.host().header().pins;
        device.outlast("deregistration", pins.uses_of(self.key.id()));
    }

    pub fn release(self, device: &Device) {
        self.withdraw(device);
        device.host().header().keys.remove(self.key.id());
        lock(&device.keys.0).push_back(self.extent);
    }
}

impl Device {
    /// Waits for each of `uses` to end.
    fn outlast<'a>(&self, what: &'static str, uses: impl Iterator<Item = Use<'a>>) {
        for begun in uses {
            let holder = || begun.holder(&self.host());
            self.wait_for(what, || holder().map_or(Ok(()), |holder| Err(Some(holder))));
        }
    }
}

impl Tenant for Device {
    fn evict(&self, meanwhile: &mut dyn FnMut()) {
        let host = self.host();
        let _pins: Vec<_> = (host.every_pin())
            .map(|take| self.wait_for("fork", take))
            .collect();
        let _pause = host.pause_responders();
        self.outlast("fork", host.header().pins.responders(|id| id != 0));
        host.key_slots().for_each(KeySlot::unshare);
        self.outlast("fork", host.header().pins.leased_uses());
        meanwhile();
    }
}
