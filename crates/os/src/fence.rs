//! A pair of fences that order as two sequentially consistent ones do, at a lopsided price.
//!
//! The light one is no instruction at all. The heavy one has the kernel interrupt each running thread
//! of this process, which takes microseconds. So the light side must be very much the commoner.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

/// Asks the kernel for heavy fences. That is quick only while the process has one thread.
pub fn prepare() {
    let asked = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    IS_AVAILABLE.store(asked.is_ok(), Relaxed);
}

/// Whether a thread may begin to rely on [`light`].
pub fn is_available() -> bool {
    cfg!(test) || IS_AVAILABLE.load(Relaxed)
}

/// Pairs with [`heavy`]. loom knows only ordinary fences.
#[inline(always)]
pub fn light() {
    match cfg!(test) {
        true => fence(SeqCst),
        false => compiler_fence(SeqCst),
    }
}

#[cold]
pub fn heavy() {
    fence(SeqCst);
    if !cfg!(test) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // The program has since forbidden the call. No CPU holds a store back for this long.
        IS_AVAILABLE.store(false, Relaxed);
        std::thread::sleep(Duration::from_millis(10));
    }
    fence(SeqCst);
}
