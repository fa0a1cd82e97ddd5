//! A peer's shared pages, as this process maps them.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{BASE, LIMIT};
use crate::{Fd, ForkGeneration};

/// The addresses that one view shows. Only those that are used take memory.
const SIZE: u64 = 1 << 30;

/// Views are made on first use, and stay. Pages that none can show are reached as private ones are.
#[derive(Debug, Default)]
pub struct Views([OnceLock<View>; 32]);

#[derive(Debug)]
struct View {
    /// The peer's address of its first byte.
    first: u64,
    /// Our own, unless it could not be mapped.
    start: Option<usize>,
    generation: ForkGeneration,
}

impl Views {
    /// The most of `pages` around `address` that one view shows, and our address of the first.
    #[inline]
    pub fn find(&self, file: &Fd, pages: Range<u64>, address: u64) -> Option<(Range<u64>, u64)> {
        if !pages.contains(&address) || address >= LIMIT {
            return None;
        }
        let first = address - address % SIZE;
        let mut views = self
            .0
            .iter()
            .map(|view| view.get_or_init(|| View::map(file, first)));
        let start = views.find(|view| view.first == first)?.start?;
        let shown = pages.start.max(first)..pages.end.min(first + SIZE);
        Some((shown.clone(), start as u64 + (shown.start - first)))
    }
}

impl View {
    /// The file is sealed against shrinking.
    #[cold]
    fn map(file: &Fd, first: u64) -> Self {
        let is_there =
            rustix::fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= BASE + LIMIT);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice, which nothing refers to yet.
        let map = || unsafe {
            let start = crate::no_mlock::map(SIZE as usize, |len| {
                mm::mmap(
                    null_mut(),
                    len,
                    protection,
                    MapFlags::SHARED,
                    file,
                    BASE + first,
                )
            })
            .ok()?;
            let _ = mm::madvise(start, SIZE as usize, Advice::LinuxDontFork);
            let _ = mm::madvise(start, SIZE as usize, Advice::LinuxDontDump);
            Some(start.expose_provenance())
        };
        Self {
            first,
            start: is_there.then(map).flatten(),
            generation: ForkGeneration::current(),
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if let Some(start) = self.start.filter(|_| self.generation.is_current()) {
            // SAFETY: `map` made it, and whoever uses it keeps the page file that has these views.
            let _ =
                unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(start), SIZE as usize) };
        }
    }
}
