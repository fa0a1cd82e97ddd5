//! Extents: runs of a region's pages that are contiguous and are accessed in the same way.

use std::ops::Range;
use std::sync::Arc;

use super::intersection;
use super::retained::RetainedMapping;
use crate::maps::Mapping;
use crate::protection_keys::AllKeysAllowed;
use softverbs_model::trace::UnmapCause;

bitflags::bitflags! {
    /// What the CPU may not do to some pages.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DeniedAccess: u8 {
        const READ = 1;
        const WRITE = 1 << 1;
        /// The pages have a protection key (pkeys(7)), so access depends on the thread.
        const KEYED = 1 << 2;
    }
}

impl DeniedAccess {
    pub fn new(is_readable: bool, is_writable: bool) -> Self {
        let mut denied = Self::empty();
        denied.set(Self::READ, !is_readable);
        denied.set(Self::WRITE, !is_writable);
        denied
    }

    pub(super) fn of(mapping: &Mapping) -> Self {
        Self::new(mapping.is_readable, mapping.is_writable)
    }

    /// What this thread is still denied while it keeps the guard, which lifts a protection key.
    pub fn lift_key(self) -> (Self, Option<AllKeysAllowed>) {
        match self.contains(Self::KEYED).then(AllKeysAllowed::begin) {
            Some(guard @ Some(_)) => (self - Self::KEYED, guard),
            _ => (self, None),
        }
    }

    /// Whether any thread can read the pages, and write them if `write`.
    pub fn allows(self, write: bool) -> bool {
        self.is_empty() || self == Self::WRITE && !write
    }
}

#[derive(Clone, Debug)]
pub struct Extent {
    /// The addresses at which the pages were registered.
    pub registered: Range<u64>,
    /// The current address of the first page, or 0 if there was no memory to retain the pages in.
    pub address: u64,
    pub denied: DeniedAccess,
    /// Why the program no longer has the pages at `registered`, if it does not.
    pub unmap_cause: Option<UnmapCause>,
    /// The mapping of ours that `address` lies in.
    pub(super) retained: Option<Arc<RetainedMapping>>,
    /// Whether a call that may move the pages is in progress, so that `address` may be out of date.
    pub(super) is_in_call: bool,
}

impl Extent {
    pub(super) fn new(registered: Range<u64>) -> Self {
        Self {
            address: registered.start,
            registered,
            denied: DeniedAccess::empty(),
            unmap_cause: None,
            retained: None,
            is_in_call: false,
        }
    }

    fn len(&self) -> u64 {
        self.registered.end - self.registered.start
    }

    /// The program's addresses at which a change of mappings affects this extent. For retained shared
    /// pages that is `registered`, because the program may map the same pages there again.
    pub(super) fn watched(&self) -> Option<Range<u64>> {
        match &self.retained {
            _ if self.is_in_call || self.address == 0 => None,
            None => Some(self.address..self.address + self.len()),
            Some(retained) => retained.is_duplicate().then(|| self.registered.clone()),
        }
    }

    /// Whether the pages are still at their registered addresses, with the access that the region
    /// needs.
    pub(super) fn is_plain(&self, is_writable: bool) -> bool {
        self.address == self.registered.start
            && self.unmap_cause.is_none()
            && self.denied.allows(is_writable)
    }

    /// The part of this extent that was registered within `registered`.
    pub(super) fn cut(&self, registered: &Range<u64>) -> Option<Self> {
        let registered = intersection(&self.registered, registered);
        (!registered.is_empty()).then(|| Self {
            address: match self.address {
                0 => 0,
                address => address + (registered.start - self.registered.start),
            },
            registered,
            ..self.clone()
        })
    }

    /// The part of this extent that is [watched](Self::watched) within `pages`, and its watched
    /// addresses.
    pub(super) fn cut_watched(&self, pages: &Range<u64>) -> Option<(Range<u64>, Self)> {
        let watched = self.watched()?;
        let part = Some(intersection(&watched, pages)).filter(|part| !part.is_empty())?;
        let registered = |address| self.registered.start + (address - watched.start);
        let extent = self.cut(&(registered(part.start)..registered(part.end)))?;
        Some((part, extent))
    }

    /// Extends this extent over `next`, if that continues it and has the same state. Returns whether it
    /// has.
    pub(super) fn try_merge(&mut self, next: &Self) -> bool {
        let state = |it: &Self| {
            let retained = it.retained.as_ref().map(Arc::as_ptr);
            (it.denied, it.unmap_cause, retained, it.is_in_call)
        };
        let continues = state(self) == state(next) && self.address + self.len() == next.address;
        if continues {
            self.registered.end = next.registered.end;
        }
        continues
    }
}
