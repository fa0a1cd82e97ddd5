//! Giving out keys for regions and windows, and taking them back so that nobody still uses them.

use std::collections::LinkedList;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_model::{Access, Backing, Key, Region, Result};
use softverbs_os::heap::HeapBlock;
use softverbs_os::sharing::{LeaseHolder, PageLease};
use softverbs_os::{lock, pagemap, random};

use super::Memory;
use crate::arena::extents::ExtentList;
use crate::arena::key_table::Row;
use crate::arena::keys::{KeySlot, Placement};
use crate::arena::pins::KeyUser;

/// How long a signal handler waits for a pin of this process, which its own thread may have.
const HANDLER_TIMEOUT: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(500);

/// The key slots that are not in use, each with its private row. They never return to the heap, since a
/// late peer may read them. They are kept in a list, so that deregistration needs no large allocation.
#[derive(Debug, Default)]
pub(crate) struct KeyPool(Mutex<LinkedList<(HeapBlock, u32)>>);

/// An id in the key table, with its slot.
#[derive(Debug)]
pub(crate) struct KeyEntry {
    /// The id, with a random tag.
    pub key: Key,
    extent: HeapBlock,
    row: u32,
}

impl KeyEntry {
    /// Ids are unpredictable, since on a network the key is all that guards a region.
    pub fn new(memory: &Memory) -> Result<Self> {
        let spare = lock(&memory.keys.0).pop_back();
        let (extent, row) = match spare {
            Some(spare) => spare,
            None => {
                let extent = memory.device.heap.allocate(size_of::<KeySlot>())?;
                let row = memory.device.key_table.add_row(extent.line());
                (extent, row)
            }
        };
        loop {
            let key = Key(random() as u32);
            // Programs use all zeros and all ones for "no key".
            if (1..0xff_ffff).contains(&key.id()) && memory.device.key_table.insert(key.id(), row) {
                memory
                    .device
                    .view()
                    .header()
                    .keys
                    .insert(key.id(), extent.line());
                return Ok(Self { key, extent, row });
            }
        }
    }

    pub fn slot(&self) -> &KeySlot {
        self.extent.get()
    }

    pub fn publish(&self, memory: &Memory, region: &Region, lease: Option<&PageLease>) {
        self.publish_with(memory, region, None);
        lease.inspect(|lease| lease.announce(|sharing| self.slot().share(sharing)));
    }

    /// `extents` are those of a window's region.
    pub fn publish_with(&self, memory: &Memory, region: &Region, extents: Option<Arc<ExtentList>>) {
        if let Some((row, shared)) = memory.slots(self.key.id()) {
            let line = extents.as_ref().map_or(0, |list| list.line());
            memory.device.key_table.set_extents(self.key.id(), extents);
            shared.publish_with(region, line);
            row.slot.publish_with(region, row.line());
        }
    }

    /// Makes the key invalid, and waits for the uses that had begun.
    pub fn withdraw(&self, memory: &Memory) {
        memory.withdraw_key(self.key.id());
    }

    /// Gives back the id of a key that has been withdrawn.
    pub fn release(self, memory: &Memory) {
        let id = self.key.id();
        memory.device.key_table.set_extents(id, None);
        memory.device.view().header().keys.remove(id);
        memory.device.key_table.remove(id);
        lock(&memory.keys.0).push_back((self.extent, self.row));
    }
}

impl Memory {
    /// Waits for each of `uses` to end.
    fn wait_for_users<'a>(&self, what: &'static str, uses: impl Iterator<Item = KeyUser<'a>>) {
        for begun in uses {
            let holder = || begun.holder(&self.device.view());
            self.device
                .wait_for(what, || holder().map_or(Ok(()), |holder| Err(Some(holder))));
        }
    }

    /// The private and the shared slot of a key. A cache looks at the generation of the shared one and
    /// then reads the private one, so what ends a key's use changes the private one first.
    fn slots(&self, id: u32) -> Option<(&Row, &KeySlot)> {
        let row = self.device.key_table.find(id)?;
        Some((row, self.device.arena.get(row.line())?))
    }

    /// Refuses new uses of a key.
    pub(super) fn invalidate_key(&self, id: u32) {
        if let Some((row, shared)) = self.slots(id) {
            row.slot.withdraw();
            shared.withdraw();
        }
    }

    pub(super) fn withdraw_key(&self, id: u32) {
        self.invalidate_key(id);
        self.wait_for_users(
            "deregistration",
            self.device.view().header().pins.uses_of(id),
        );
    }

    /// Says where the pages of a region and of its windows are. Returns the ids of those keys.
    fn place(
        &self,
        region: &pagemap::RegionInfo,
        placement: Placement,
        extents: Option<&Arc<ExtentList>>,
    ) -> Vec<u32> {
        let place = |id: &u32| {
            let Some((row, shared)) = self.slots(*id) else {
                return;
            };
            // The uses that have begun still read the old list.
            if placement != Placement::Moving {
                shared.set_extents(extents.map_or(0, |list| list.line()));
                self.device.key_table.set_extents(*id, extents.cloned());
            }
            row.slot.place(placement);
            shared.place(placement);
        };
        let place_all = |mut ids: Vec<u32>| {
            ids.push(region.key);
            ids.iter().for_each(place);
            ids
        };
        match region.has_windows {
            true => self.windows.with_bound_to(region.key, place_all),
            false => place_all(Vec::new()),
        }
    }

    /// Whether a use is this thread's own, which a signal handler has interrupted. Pins name no
    /// thread, so it is taken for that if it lasts.
    fn is_interrupted(&self, begun: &KeyUser<'_>) -> bool {
        let is_ours = || begun.holder(&self.device.view()) == Some(self.device.identity.tag());
        if !is_ours() || !pagemap::may_be_in_handler() {
            return false;
        }
        // The sleeps are counted, since a clock runs on while the process is stopped.
        (0..HANDLER_TIMEOUT.div_duration_f32(NAP) as u32).all(|_| {
            std::thread::sleep(NAP);
            is_ours()
        })
    }

    /// Enters a region of the program's pages in the page map. It has been published.
    pub(super) fn pin_pages(
        self: &Arc<Self>,
        key: Key,
        region: &Region,
        is_leased: bool,
    ) -> Option<pagemap::PinnedPages> {
        let Backing::Pages(address) = region.backing else {
            return None;
        };
        let about = pagemap::RegionInfo {
            key: key.id(),
            is_writable: region.access.contains(Access::LOCAL_WRITE),
            has_windows: region.access.contains(Access::MW_BIND),
            is_leased,
        };
        let bytes = address..address + region.len;
        pagemap::PinnedPages::new(self.clone(), about, bytes)
    }
}

impl pagemap::RegionOwner for Memory {
    fn hold(&self, region: &pagemap::RegionInfo) {
        for id in self.place(region, Placement::Moving, None) {
            let uses = self.device.view().header().pins.uses_of(id);
            let uses = uses.filter(|begun| !self.is_interrupted(begun));
            self.wait_for_users("a change to registered memory", uses);
        }
    }

    fn unshare(&self, region: &pagemap::RegionInfo) {
        self.slots(region.key).inspect(|(_, slot)| slot.unshare());
    }

    fn resume(&self, region: &pagemap::RegionInfo, extents: Option<&[pagemap::Extent]>) {
        match extents.map(|extents| Arc::new(ExtentList::new(&self.device.heap, extents))) {
            Some(list) => self.place(region, Placement::Extents, Some(&list)),
            None => self.place(region, Placement::AsRegistered, None),
        };
    }
}

impl LeaseHolder for Memory {
    fn quiesce(&self, meanwhile: &mut dyn FnMut()) {
        let view = self.device.view();
        let _pins: Vec<_> = (view.every_pin())
            .map(|take| self.device.wait_for("fork", take))
            .collect();
        let _pause = view.pause_responders();
        self.wait_for_users("fork", view.header().pins.responders(|id| id != 0));
        view.key_slots().for_each(KeySlot::unshare);
        self.wait_for_users("fork", view.header().pins.queue_uses());
        meanwhile();
    }
}
