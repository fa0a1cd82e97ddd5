//! Keeps `fork` private: a child gets copies of the program's shared pages, made just before it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::moves::{self, Spare};
use super::{BOOK, Book};
use crate::os::{Generation, lock, maps};

struct Forking {
    book: MutexGuard<'static, Book>,
    /// One is missing if there was no memory for it.
    copies: Vec<(Range<u64>, Option<Spare>)>,
}

thread_local! {
    static FORKING: Cell<Option<Forking>> = const { Cell::new(None) };
}

/// As in [`Generation::current`], the handlers may be registered twice.
pub fn watch() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Acquire) {
        // Later handlers prepare first, and ours opens a file, which that of the descriptors forbids.
        Generation::current();
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        IS_WATCHING.store(true, Release);
    }
}

fn prepare() -> Forking {
    let book = lock(&BOOK);
    let homes = book
        .iter()
        .filter_map(|(pages, run)| Some((pages, run.home.as_ref()?)));
    let (mut mappings, mut copies) = (None, Vec::new());
    for (pages, home) in homes.filter(|(_, home)| home.is_borrowed) {
        let mappings = mappings.get_or_insert_with(|| maps::all().unwrap_or_default());
        for part in moves::in_file(mappings, &home.arena, pages.clone()) {
            copies.push((part.range.clone(), Spare::of(&home.arena, &part)));
        }
    }
    Forking { book, copies }
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.set(held.take().or_else(|| Some(prepare()))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(Forking { mut book, copies })) = FORKING.try_with(Cell::take) else {
        return;
    };
    for (pages, copy) in copies {
        // SAFETY: the copy has what the pages had at the fork, and this is the only thread.
        if !copy.is_some_and(|copy| unsafe { copy.take_place_of(&pages) }) {
            // To go on would be to write to the parent's memory.
            let _ = rustix::io::write(
                std::io::stderr(),
                b"softverbs: no memory for a child's copy of mapped pages\n",
            );
            std::process::abort();
        }
    }
    std::mem::forget(std::mem::take(&mut *book));
}
