//! A peer's shared pages, as this process maps them.

use std::ops::Range;
use std::sync::OnceLock;

use rustix::mm;

use super::{BASE, LIMIT};
use crate::{Fd, ForkGeneration, no_mlock};

/// The size of one view. Only the pages that are touched take memory.
const SIZE: u64 = 1 << 30;

/// The views of one peer, each made on first use and then kept. Once all are taken, other pages are
/// reached with system calls, as private ones are.
#[derive(Debug, Default)]
pub struct PageViews([OnceLock<PageView>; 32]);

/// Our mapping of an aligned [`SIZE`] bytes of a peer's address space.
#[derive(Debug)]
struct PageView {
    /// The peer's address of the view's first byte.
    first: u64,
    /// Our address of that byte, or `None` if the mapping failed.
    start: Option<usize>,
    generation: ForkGeneration,
}

impl PageViews {
    /// The part of `pages` that lies in the same view as `address`, and our address of its first byte.
    #[inline]
    pub fn find(&self, file: &Fd, pages: Range<u64>, address: u64) -> Option<(Range<u64>, u64)> {
        if !pages.contains(&address) || address >= LIMIT {
            return None;
        }
        let first = address - address % SIZE;
        let mut views = self
            .0
            .iter()
            .map(|view| view.get_or_init(|| PageView::map(file, first)));
        let start = views.find(|view| view.first == first)?.start?;
        let shown = pages.start.max(first)..pages.end.min(first + SIZE);
        Some((shown.clone(), start as u64 + (shown.start - first)))
    }
}

impl PageView {
    /// Maps a view if the file has its full length. It is sealed against shrinking, so the view cannot
    /// raise `SIGBUS`.
    #[cold]
    fn map(file: &Fd, first: u64) -> Self {
        let is_there =
            rustix::fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= BASE + LIMIT);
        let map = || no_mlock::map_shared(file, BASE + first, SIZE as usize).ok();
        Self {
            first,
            start: (is_there.then(map).flatten()).map(|start| start.expose_provenance()),
            generation: ForkGeneration::current(),
        }
    }
}

impl Drop for PageView {
    fn drop(&mut self) {
        if let Some(start) = self.start.filter(|_| self.generation.is_current()) {
            // SAFETY: `map` made this mapping. Whoever uses an address from `find` keeps the page file
            // alive meanwhile, and that owns the views.
            let _ =
                unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(start), SIZE as usize) };
        }
    }
}
