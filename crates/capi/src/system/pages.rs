//! Enters the adapter's regions in the page map, so that the libc hooks tell the checker when their pages
//! are unmapped or freed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::readers::checker;
use crate::support::per_process::PerProcess;
use softverbs_model::{Access, Backing};
use softverbs_observe::events::{Event, EventData, Handle, ObjectKind};
use softverbs_os::pagemap::{Extent, PinnedPages, RegionInfo, RegionOwner};

/// The pages of each region, with its context.
static REGIONS: PerProcess<Mutex<HashMap<Handle, (Handle, PinnedPages)>>> = PerProcess::new();

/// The adapter keeps its own hold on the pages, so there is nothing to do when they move.
struct Adapter;

impl RegionOwner for Adapter {
    fn hold(&self, _: &RegionInfo) {}
    fn unshare(&self, _: &RegionInfo) {}
    fn resume(&self, _: &RegionInfo, _: Option<&[Extent]>) {}
}

pub fn read(event: &Event<'_>) {
    match event.data {
        EventData::Created {
            object,
            kind: ObjectKind::Region(region),
            uses: [.., context],
        } => {
            if let Backing::Pages(address) = region.backing {
                watch(object, *context, (address, region.len), region.access);
            }
        }
        EventData::Reregistered {
            mr,
            pages: Some(pages),
            access,
            ..
        } => {
            let old = REGIONS.lock().remove(&mr);
            old.inspect(|(context, _)| watch(mr, *context, pages, access.unwrap_or_default()));
        }
        EventData::Destroyed(context) if event.call.function == "ibv_close_device" => {
            REGIONS.lock().retain(|_, (its, _)| *its != context);
        }
        EventData::Destroyed(object) => drop(REGIONS.lock().remove(&object)),
        _ => {}
    }
}

fn watch(mr: Handle, context: Handle, (address, len): (u64, u64), access: Access) {
    let info = RegionInfo {
        key: 0,
        is_writable: access.contains(Access::LOCAL_WRITE),
        has_windows: false,
        is_leased: false,
    };
    let pin = || PinnedPages::new(Arc::new(Adapter), info, address..address.checked_add(len)?);
    if let Some(pages) = (checker::is_on() && len > 0).then(pin).flatten() {
        REGIONS.lock().insert(mr, (context, pages));
    }
}
