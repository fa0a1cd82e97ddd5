//! The library's own threads, which must not disturb the program.

pub mod capabilities;
pub(crate) mod census;
mod exit_watcher;

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use super::ForkGeneration;
use super::wait::Backoff;
use softverbs_model::{Error, Result};

/// How many of our threads are running.
static OURS: ThreadCount = ThreadCount::new();
/// How many of our threads have ever started.
static STARTED: ThreadCount = ThreadCount::new();
/// How many of our threads are in [`idle`].
static IDLE: ThreadCount = ThreadCount::new();
/// How many threads are in [`alone`].
static EXCLUSIVE: ThreadCount = ThreadCount::new();

/// The stack size of our threads, not counting the program's thread-local data.
const STACK: usize = 1 << 20;

/// How long [`alone`] waits for our threads to become idle.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);

/// A count that starts again from 0 in a forked child. The word's upper half is the fork generation.
struct ThreadCount(AtomicU64);

impl ThreadCount {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    fn of(word: u64) -> u32 {
        match (word >> 32) as u32 == ForkGeneration::current().number() {
            true => word as u32,
            false => 0,
        }
    }

    fn get(&self) -> u32 {
        Self::of(self.0.load(SeqCst))
    }

    /// Returns the new count.
    fn add(&self, more: i32) -> u32 {
        let generation = u64::from(ForkGeneration::current().number()) << 32;
        let sum = |word| Self::of(word).wrapping_add_signed(more);
        let add = |word| Some(generation | u64::from(sum(word)));
        let (Ok(old) | Err(old)) = self.0.fetch_update(SeqCst, SeqCst, add);
        sum(old)
    }
}

/// A thread of ours, which is detached if this is dropped.
#[derive(Debug)]
pub struct ThreadHandle(libc::pthread_t);

impl ThreadHandle {
    /// Waits for the thread to end, unless it is the caller.
    pub fn join(self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe {
            if self.0 != libc::pthread_self() {
                libc::pthread_join(ManuallyDrop::new(self).0, std::ptr::null_mut());
            }
        }
    }
}

impl Drop for ThreadHandle {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Starts a thread that inherits nothing from the caller which could harm it or the program: every
/// signal is blocked, and it has its own stack size, the normal scheduling policy and no CPU pin. It
/// does not keep the process alive after the program's last thread.
///
/// The standard library's threads would abort the program if `malloc` failed.
pub fn spawn(body: impl FnOnce() + Send + 'static) -> Result<ThreadHandle> {
    let thread = start(STACK, body)?;
    exit_watcher::watch_caller();
    Ok(thread)
}

/// Starts a thread, and returns once that has dropped the CPU affinity and the scheduling policy that
/// it inherited.
fn start<F: FnOnce() + Send + 'static>(stack: usize, body: F) -> Result<ThreadHandle> {
    extern "C" fn run<F: FnOnce()>(launch: *mut c_void) -> *mut c_void {
        // SAFETY: `start` passes a box of this type, and does not use it again.
        let (started, body) = *unsafe { Box::from_raw(launch.cast::<(Arc<Barrier>, F)>()) };
        let _ = rustix::thread::set_name(census::WORKER);
        reset_scheduling();
        crate::protection_keys::allow_all();
        STARTED.add(1);
        OURS.add(1);
        capabilities::register();
        started.wait();
        let _ = catch_unwind(AssertUnwindSafe(body));
        capabilities::unregister();
        OURS.add(-1);
        std::ptr::null_mut()
    }

    let started = Arc::new(Barrier::new(2));
    let launch = Box::into_raw(Box::new((Arc::clone(&started), body)));
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before they are used. If `pthread_create` succeeds, it has
    // written `thread` and the new thread owns the box. Otherwise we still own the box.
    let thread = without_signals(|| unsafe {
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, stack + stack_overhead(attributes));
        let errno = libc::pthread_create(thread.as_mut_ptr(), attributes, run::<F>, launch.cast());
        libc::pthread_attr_destroy(attributes);
        if errno == 0 {
            return Ok(ThreadHandle(thread.assume_init()));
        }
        drop(Box::from_raw(launch));
        let doing = "start a thread";
        Err(Error::Os { doing, errno })
    })?;
    started.wait();
    Ok(thread)
}

/// How much of a thread's stack glibc uses for itself, including all of the program's thread-local
/// data.
///
/// # Safety
/// The attributes are initialised.
unsafe fn stack_overhead(attributes: *const libc::pthread_attr_t) -> usize {
    type Query = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: where glibc has the function, it has this type.
    unsafe {
        let query = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Query>>(query)
            .map_or(0, |query| query(attributes))
    }
}

/// Gives the calling thread the normal scheduling policy and a wide CPU affinity.
///
/// An adapter keeps working while a real-time thread spins, so our thread must be able to run
/// elsewhere. On a busy machine the scheduler would leave it waiting behind the spinner for long, so it
/// avoids the CPUs of a real-time creator altogether. The kernel keeps the mask within the cpuset, and
/// refuses a mask that leaves no CPU.
fn reset_scheduling() {
    type Cpus = [u64; 128];
    let (mut inherited, len): (Cpus, _) = ([0; _], size_of::<Cpus>());
    // SAFETY: each call reads or writes only the value that it is given.
    unsafe {
        let allow = |cpus: Cpus| libc::syscall(libc::SYS_sched_setaffinity, 0usize, len, &cpus);
        libc::syscall(libc::SYS_sched_getaffinity, 0usize, len, &mut inherited);
        let policy = libc::sched_getscheduler(0);
        let is_real_time = matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR);
        if !is_real_time || allow(inherited.map(|cpus| !cpus)) != 0 {
            allow([u64::MAX; _]);
        }
        let (normal, priority) = (libc::SCHED_OTHER as usize, 0i32);
        libc::syscall(libc::SYS_sched_setscheduler, 0usize, normal, &priority);
    }
}

/// Makes the system call in which one of our threads sleeps fail with `EINTR`. Does nothing for id 0.
///
/// Our threads block every signal but glibc's own. The handler of `SIGSETXID` returns at once unless
/// `tgkill` has sent it, so that one is sent as `sigqueue` would.
pub(super) fn interrupt(thread: u32) {
    const SIGSETXID: usize = 33;
    let (process, mut action) = (std::process::id() as usize, [0usize; 4]);
    // SAFETY: the first call writes the kernel's `struct sigaction`, which has four words, the first of
    // them the handler. The second only reads `info`, for which zeros are valid.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigaction,
            SIGSETXID,
            0usize,
            &mut action,
            8usize,
        );
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (info.si_signo, info.si_code) = (SIGSETXID as i32, libc::SI_QUEUE);
        if thread != 0 && action[0] != libc::SIG_DFL {
            libc::syscall(
                libc::SYS_rt_tgsigqueueinfo,
                process,
                thread as usize,
                SIGSETXID,
                &info,
            );
        }
    }
}

/// Runs `body` with every signal blocked.
pub fn without_signals<T>(body: impl FnOnce() -> T) -> T {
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

/// Runs `sleep` on one of our threads, which counts as idle meanwhile. `sleep` may write only to its
/// stack. This does not return while another thread is in [`alone`].
pub fn idle<T>(sleep: impl FnOnce() -> T) -> T {
    IDLE.add(1);
    let result = sleep();
    capabilities::follow();
    let mut backoff = Backoff::default();
    loop {
        // This thread updates `IDLE` and then reads `EXCLUSIVE`, and `alone` does the reverse, so at
        // least one sees the other.
        IDLE.add(-1);
        if EXCLUSIVE.get() == 0 {
            return result;
        }
        IDLE.add(1);
        backoff.sleep();
    }
}

/// How many threads the process has beside the caller.
fn other_threads() -> Option<u32> {
    // A directory has a link for each subdirectory and two more.
    let links = rustix::fs::stat("/proc/self/task").ok()?.st_nlink;
    (links as u32).checked_sub(3)
}

/// Whether the caller is the program's only thread, and all others are ours.
pub(super) fn is_programs_only() -> bool {
    other_threads() == Some(OURS.get())
}

/// Runs `body` while no other thread and no signal handler can write to this process's memory. Returns
/// `None` if the program has other threads, or if ours do not become idle in time.
pub fn alone<T>(body: impl FnOnce() -> T) -> Option<T> {
    without_signals(|| {
        EXCLUSIVE.add(1);
        let (deadline, mut backoff) = (Instant::now() + IDLE_TIMEOUT, Backoff::default());
        let is_alone = loop {
            match (IDLE.get(), other_threads()) {
                (idle, Some(others)) if idle == others => break true,
                (_, Some(others)) if others <= OURS.get() && Instant::now() < deadline => {
                    backoff.sleep()
                }
                _ => break false,
            }
        };
        let result = is_alone.then(body);
        EXCLUSIVE.add(-1);
        result
    })
}
