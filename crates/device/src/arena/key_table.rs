//! The owner's private copy of its key table.
//!
//! Peers can write the slots in the arena. So for its own copies a process takes every address,
//! length and permission from here.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use softverbs_os::arena::LineIndex;
use softverbs_os::lock;
use softverbs_os::pagemap::ProcMem;
use zerocopy::FromZeros;

use super::extents::ExtentList;
use super::keys::{DIRECTORY_CELLS, KeySlot};

/// Both levels grow by so many entries at a time, and never move or shrink, so readers take no lock.
const CELLS: usize = 1024;
const ROWS: usize = 256;

type ListCell = Mutex<Option<Arc<ExtentList>>>;

pub struct KeyTable {
    /// The number of each key's row plus 1, by the low bits of its id.
    cells: Box<[OnceLock<Box<[AtomicU32]>>]>,
    rows: Box<[OnceLock<Box<[Row]>>]>,
    /// The lists of extents, by row. Few regions ever have one.
    extents: Box<[OnceLock<Box<[ListCell]>>]>,
    row_count: AtomicU32,
    pub(crate) forced: ProcMem,
}

/// The private copy of one key slot of the arena. The two stay paired for good.
pub struct Row {
    pub slot: KeySlot,
}

impl std::fmt::Debug for KeyTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeyTable").finish_non_exhaustive()
    }
}

impl Row {
    /// The arena line of the shared slot. It is kept in the field where that slot has the line of its
    /// extents.
    #[inline]
    pub fn line(&self) -> LineIndex {
        self.slot.extents()
    }
}

impl KeyTable {
    pub fn new(forced: ProcMem) -> Self {
        fn empty<T>(count: usize) -> Box<[OnceLock<T>]> {
            (0..count).map(|_| OnceLock::new()).collect()
        }
        Self {
            cells: empty(DIRECTORY_CELLS / CELLS),
            rows: empty(DIRECTORY_CELLS / ROWS),
            extents: empty(DIRECTORY_CELLS / ROWS),
            row_count: AtomicU32::new(0),
            forced,
        }
    }

    /// Makes the row for a new slot, and returns its number. There are fewer slots than cells.
    pub(crate) fn add_row(&self, line: LineIndex) -> u32 {
        let number = self.row_count.fetch_add(1, Relaxed);
        let new = |_| Row {
            slot: KeySlot::new_zeroed(),
        };
        let rows = self.rows[number as usize / ROWS].get_or_init(|| (0..ROWS).map(new).collect());
        rows[number as usize % ROWS].slot.set_extents(line);
        number
    }

    fn cell(&self, id: u32) -> &AtomicU32 {
        let at = id as usize % DIRECTORY_CELLS;
        let zeros = || (0..CELLS).map(|_| AtomicU32::new(0)).collect();
        &self.cells[at / CELLS].get_or_init(zeros)[at % CELLS]
    }

    /// Enters a row under `id`, unless its cell is taken.
    pub(crate) fn insert(&self, id: u32, row: u32) -> bool {
        (self.cell(id).compare_exchange(0, row + 1, Release, Relaxed)).is_ok()
    }

    pub(crate) fn remove(&self, id: u32) {
        self.cell(id).store(0, Release);
    }

    #[inline]
    fn row_number(&self, id: u32) -> Option<usize> {
        let at = id as usize % DIRECTORY_CELLS;
        let cell = self.cells[at / CELLS].get()?[at % CELLS].load(Acquire);
        Some(cell.checked_sub(1)? as usize)
    }

    /// The row in the cell of `id`, which may be another key's.
    #[inline]
    pub fn find(&self, id: u32) -> Option<&Row> {
        let number = self.row_number(id)?;
        Some(&self.rows[number / ROWS].get()?[number % ROWS])
    }

    pub(crate) fn extents(&self, id: u32) -> Option<Arc<ExtentList>> {
        let number = self.row_number(id)?;
        lock(&self.extents[number / ROWS].get()?[number % ROWS]).clone()
    }

    pub(crate) fn set_extents(&self, id: u32, list: Option<Arc<ExtentList>>) {
        let Some(number) = self.row_number(id) else {
            return;
        };
        let chunk = &self.extents[number / ROWS];
        if list.is_some() || chunk.get().is_some() {
            let cells = chunk.get_or_init(|| (0..ROWS).map(|_| Mutex::default()).collect());
            let old = std::mem::replace(&mut *lock(&cells[number % ROWS]), list);
            drop(old);
        }
    }
}
