//! Threads that a program does not notice.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Generation;
use super::wait::Backoff;
use crate::model::{Error, Result};

static OURS: Census = Census::new();
/// Those of ours that are in [`idle`].
static IDLE: Census = Census::new();
/// Has one while a thread wants to be [`alone`].
static SOLOISTS: Census = Census::new();

/// How long our threads are given to finish what they are doing.
const PATIENCE: Duration = Duration::from_millis(200);

/// A count of threads, which in a forked child starts again from 0.
struct Census(AtomicU64);

impl Census {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    fn of(word: u64) -> u32 {
        match (word >> 32) as u32 == Generation::current().number() {
            true => word as u32,
            false => 0,
        }
    }

    fn get(&self) -> u32 {
        Self::of(self.0.load(SeqCst))
    }

    fn add(&self, more: i32) {
        let generation = u64::from(Generation::current().number()) << 32;
        let add = |word| Some(generation | u64::from(Self::of(word).wrapping_add_signed(more)));
        let _ = self.0.fetch_update(SeqCst, SeqCst, add);
    }
}

/// Starts a thread with every signal blocked, so that the program's handlers never run on it.
pub fn spawn(body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let counted = || {
        OURS.add(1);
        body();
        OURS.add(-1);
    };
    let builder = std::thread::Builder::new().name("softverbs".into());
    without_signals(|| builder.spawn(counted)).map_err(|error| Error::Os {
        doing: "start a thread",
        errno: error.raw_os_error().unwrap_or(libc::EAGAIN),
    })
}

fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are written before they are read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = body();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        result
    }
}

/// For a thread of ours: runs `sleep`, which writes to nothing but its stack.
pub fn idle<T>(sleep: impl FnOnce() -> T) -> T {
    IDLE.add(1);
    let result = sleep();
    let mut backoff = Backoff::default();
    loop {
        // We count ourselves out and then look; a soloist counts itself in and then looks.
        IDLE.add(-1);
        if SOLOISTS.get() == 0 {
            return result;
        }
        IDLE.add(1);
        backoff.sleep();
    }
}

/// Runs `body` while no other thread and no signal handler can write to this process's memory. That
/// is impossible if the program has threads of its own.
pub fn alone<T>(body: impl FnOnce() -> T) -> Option<T> {
    // A directory has a link for each of its subdirectories, and two more.
    let others = || {
        rustix::fs::stat("/proc/self/task")
            .ok()?
            .st_nlink
            .checked_sub(3)
    };
    without_signals(|| {
        SOLOISTS.add(1);
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::default());
        let is_alone = loop {
            match (IDLE.get(), others().map(|count| count as u32)) {
                (idle, Some(others)) if idle == others => break true,
                (_, Some(others)) if others <= OURS.get() && Instant::now() < deadline => {
                    backoff.sleep()
                }
                _ => break false,
            }
        };
        let result = is_alone.then(body);
        SOLOISTS.add(-1);
        result
    })
}
