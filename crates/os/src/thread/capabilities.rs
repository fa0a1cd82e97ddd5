//! Keeping our threads' capabilities equal to the program's.
//!
//! Capabilities and `PR_SET_KEEPCAPS` belong to a thread. If ours kept what the program has given up, a
//! later `setuid` would succeed in one thread and fail in another, and glibc would abort the process.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::thread::{CapabilitiesSecureBits as SecureBits, CapabilitySet, CapabilitySets};

use crate::ForkGeneration;
use crate::wait::Backoff;

/// How long the program's thread waits for ours.
const TIMEOUT: Duration = Duration::from_secs(5);

/// One of our threads.
struct Follower {
    /// Its id, and above it the fork generation. An entry of another generation is free.
    id: AtomicU64,
    /// Set until the thread has taken on [`WANTED_SETS`] and [`WANTED_BITS`].
    is_behind: AtomicBool,
}

static FOLLOWERS: [Follower; 64] = [const {
    Follower {
        id: AtomicU64::new(0),
        is_behind: AtomicBool::new(false),
    }
}; _];
/// The effective, permitted and inheritable sets.
static WANTED_SETS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; _];
static WANTED_BITS: AtomicU32 = AtomicU32::new(0);

thread_local!(static ME: Cell<Option<&'static Follower>> = const { Cell::new(None) });

/// The thread that `word` names, if it belongs to this process.
fn thread_of(word: u64) -> Option<u32> {
    let is_current = (word >> 32) as u32 == ForkGeneration::current().number();
    Some(word as u32).filter(|id| is_current && *id != 0)
}

pub(super) fn register() {
    let id = rustix::thread::gettid().as_raw_nonzero().get() as u64;
    let word = u64::from(ForkGeneration::current().number()) << 32 | id;
    let claim = |old| thread_of(old).is_none().then_some(word);
    ME.set((FOLLOWERS.iter()).find(|it| it.id.fetch_update(SeqCst, SeqCst, claim).is_ok()));
    ME.get().inspect(|me| me.is_behind.store(false, SeqCst));
}

pub(super) fn unregister() {
    ME.take().inspect(|me| me.id.store(0, SeqCst));
}

/// Takes on the program's capabilities, if they have changed. Our threads call this when they wake.
pub(super) fn follow() {
    let Some(me) = ME.get().filter(|me| me.is_behind.load(SeqCst)) else {
        return;
    };
    let bits = SecureBits::from_bits_retain(WANTED_BITS.load(SeqCst));
    let _ = rustix::thread::set_keep_capabilities(bits.contains(SecureBits::KEEP_CAPS));
    if rustix::thread::capabilities_secure_bits() != Ok(bits) {
        let _ = rustix::thread::set_capabilities_secure_bits(bits);
    }
    let [effective, permitted, inheritable] =
        (WANTED_SETS.each_ref()).map(|set| CapabilitySet::from_bits_retain(set.load(SeqCst)));
    let _ = rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective,
            permitted,
            inheritable,
        },
    );
    me.is_behind.store(false, SeqCst);
}

/// Gives our threads the caller's capabilities, and waits until they have them. The hooks call this after
/// the program has changed its own.
pub extern "C" fn spread() {
    let (Ok(sets), Ok(bits)) = (
        rustix::thread::capabilities(None),
        rustix::thread::capabilities_secure_bits(),
    ) else {
        return;
    };
    if !crate::fd::is_of_this_process() {
        return;
    }
    for (wanted, set) in WANTED_SETS
        .iter()
        .zip([sets.effective, sets.permitted, sets.inheritable])
    {
        wanted.store(set.bits(), SeqCst);
    }
    WANTED_BITS.store(bits.bits(), SeqCst);
    let deadline = Instant::now() + TIMEOUT;
    for follower in &FOLLOWERS {
        follower.is_behind.store(true, SeqCst);
        let mut backoff = Backoff::default();
        while let Some(thread) = thread_of(follower.id.load(SeqCst))
            && follower.is_behind.load(SeqCst)
            && Instant::now() < deadline
        {
            super::interrupt(thread);
            backoff.sleep();
        }
    }
}
