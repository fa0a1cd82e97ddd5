//! Threads that a program does not notice.

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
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

/// A thread, which goes on by itself if this is dropped.
#[derive(Debug)]
pub struct Thread(libc::pthread_t);

impl Thread {
    /// Waits for its end, unless it is the caller.
    pub fn join(self) {
        // SAFETY: it has been neither joined nor detached.
        unsafe {
            if self.0 != libc::pthread_self() {
                libc::pthread_join(ManuallyDrop::new(self).0, std::ptr::null_mut());
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: it has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Starts a thread with every signal blocked, so that the program's handlers never run on it.
///
/// The standard library's threads would abort the program if `malloc` failed.
pub fn spawn<F: FnOnce() + Send + 'static>(body: F) -> Result<Thread> {
    extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` has given the box up.
        let body = unsafe { Box::from_raw(body.cast::<F>()) };
        let _ = rustix::thread::set_name(c"softverbs");
        OURS.add(1);
        let _ = catch_unwind(AssertUnwindSafe(body));
        OURS.add(-1);
        std::ptr::null_mut()
    }

    let body = Box::into_raw(Box::new(body));
    let mut thread = MaybeUninit::uninit();
    // SAFETY: if the thread starts, it has the box, and its id has been written.
    without_signals(|| unsafe {
        let usual = std::ptr::null();
        let errno = libc::pthread_create(thread.as_mut_ptr(), usual, run::<F>, body.cast());
        if errno == 0 {
            return Ok(Thread(thread.assume_init()));
        }
        drop(Box::from_raw(body));
        let doing = "start a thread";
        Err(Error::Os { doing, errno })
    })
}

pub(super) fn without_signals<T>(body: impl FnOnce() -> T) -> T {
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
