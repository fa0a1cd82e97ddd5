//! A run of a region's pages that lie together and are reached in the same way.

use std::ops::Range;
use std::sync::Arc;

use super::intersection;
use super::kept::Kept;
use crate::maps::Mapping;
use softverbs_model::trace::UnmapCause;

bitflags::bitflags! {
    /// What the CPU may not do to some pages.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DeniedAccess: u8 {
        const READ = 1;
        const WRITE = 1 << 1;
        /// They have a protection key, so it depends on the thread.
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

    /// Whether any thread can read the pages, and write them if `write`.
    pub fn allows(self, write: bool) -> bool {
        self.is_empty() || self == Self::WRITE && !write
    }
}

#[derive(Clone, Debug)]
pub struct Extent {
    /// The addresses at which the pages were registered.
    pub home: Range<u64>,
    /// Where the first is now, or 0 if there was no memory to keep them in.
    pub address: u64,
    pub denied: DeniedAccess,
    /// Why the program no longer has them at `home`.
    pub left: Option<UnmapCause>,
    /// The mapping of ours that `address` lies in.
    pub(super) kept: Option<Arc<Kept>>,
    /// Whether a call is in progress that may move them, so that `address` is not to be trusted.
    pub(super) is_in_call: bool,
}

impl Extent {
    pub(super) fn new(home: Range<u64>) -> Self {
        Self {
            address: home.start,
            home,
            denied: DeniedAccess::empty(),
            left: None,
            kept: None,
            is_in_call: false,
        }
    }

    fn len(&self) -> u64 {
        self.home.end - self.home.start
    }

    /// The program's addresses whose changes concern it. Shared pages can come back to their home.
    pub(super) fn watched(&self) -> Option<Range<u64>> {
        match &self.kept {
            _ if self.is_in_call || self.address == 0 => None,
            None => Some(self.address..self.address + self.len()),
            Some(kept) => kept.is_duplicate().then(|| self.home.clone()),
        }
    }

    pub(super) fn is_plain(&self, is_writable: bool) -> bool {
        self.address == self.home.start && self.left.is_none() && self.denied.allows(is_writable)
    }

    /// The part that was registered within `home`.
    pub(super) fn cut(&self, home: &Range<u64>) -> Option<Self> {
        let home = intersection(&self.home, home);
        (!home.is_empty()).then(|| Self {
            address: match self.address {
                0 => 0,
                address => address + (home.start - self.home.start),
            },
            home,
            ..self.clone()
        })
    }

    /// The part that is [watched](Self::watched) within `pages`, with those addresses.
    pub(super) fn cut_watched(&self, pages: &Range<u64>) -> Option<(Range<u64>, Self)> {
        let watched = self.watched()?;
        let part = Some(intersection(&watched, pages)).filter(|part| !part.is_empty())?;
        let home = |address| self.home.start + (address - watched.start);
        let extent = self.cut(&(home(part.start)..home(part.end)))?;
        Some((part, extent))
    }

    /// Takes in the extent that follows it, if the two differ in nothing.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        let traits = |it: &Self| {
            let kept = it.kept.as_ref().map(Arc::as_ptr);
            (it.denied, it.left, kept, it.is_in_call)
        };
        let goes_on = traits(self) == traits(next) && self.address + self.len() == next.address;
        if goes_on {
            self.home.end = next.home.end;
        }
        goes_on
    }
}
