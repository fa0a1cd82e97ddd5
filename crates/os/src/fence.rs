//! Asymmetric fences: a [`light`] and a [`heavy`] one order memory as two `SeqCst` fences do.
//!
//! The light fence is only a compiler barrier. The heavy one calls `membarrier(2)`, which interrupts
//! each running thread of this process and takes microseconds. So it must be very much the rarer.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

/// Registers the process for `membarrier`. That is quick only while the process has one thread.
pub fn prepare() {
    let asked = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    IS_AVAILABLE.store(asked.is_ok(), Relaxed);
}

/// Whether a thread may begin to rely on [`light`].
pub fn is_available() -> bool {
    cfg!(test) || IS_AVAILABLE.load(Relaxed)
}

/// Pairs with [`heavy`]. Unit tests use an ordinary fence, because loom models no other.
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
        // The program has since installed a seccomp filter. Sleeping has the same effect, because no
        // CPU keeps a store in its buffer for this long.
        IS_AVAILABLE.store(false, Relaxed);
        std::thread::sleep(Duration::from_millis(10));
    }
    fence(SeqCst);
}
