//! Keeps `fork` private, by giving the program's pages back before it.
//!
//! A copy for the child would not do: the pages may hold part of the heap, which other handlers, libc
//! and other threads write until the fork itself, and in the child before our handler runs.

use std::cell::Cell;
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{BOOK, Book};
use crate::os::{Generation, lock};

thread_local! {
    static FORKING: Cell<Option<MutexGuard<'static, Book>>> = const { Cell::new(None) };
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

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| {
        let mut book = held.take().unwrap_or_else(|| lock(&BOOK));
        book.give_back();
        held.set(Some(book));
    });
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut book)) = FORKING.try_with(Cell::take) {
        std::mem::forget(std::mem::replace(&mut *book, Book::new()));
    }
}
