//! A word that the kernel marks when a thread dies.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// A word of shared memory that says whether its process still runs.
///
/// It is a robust futex (`set_robust_list(2)`). The kernel marks it before anyone can learn of the
/// death or `exec` in another way, and a sender reads it without a system call. A socket's hang-up
/// would come too late: a send that is posted right after `waitpid` would still succeed.
#[derive(Debug, zerocopy::FromBytes)]
#[repr(transparent)]
pub struct LivenessFutex(AtomicU32);

/// The kernel's `FUTEX_OWNER_DIED`.
const OWNER_DIED: u32 = 1 << 30;

/// The kernel's `struct robust_list_head`, followed by its only entry.
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: isize,
    pending: usize,
    entry: usize,
}

impl LivenessFutex {
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.0.load(Relaxed) & OWNER_DIED != 0
    }

    /// Runs `body`. The futex is marked dead when `body` returns, or when the thread dies in it.
    ///
    /// This replaces glibc's list of the thread's robust mutexes, so only our own threads may call it.
    pub fn hold_during(&self, body: impl FnOnce()) {
        struct Registered<'a>(&'a LivenessFutex, *mut RobustList);

        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.0.0.store(OWNER_DIED, Relaxed);
                // SAFETY: the first call unregisters the list, and nothing else refers to it.
                unsafe {
                    libc::syscall(libc::SYS_set_robust_list, 0usize, size_of::<[usize; 3]>());
                    drop(Box::from_raw(self.1));
                }
            }
        }

        let list = Box::into_raw(Box::new(RobustList {
            first: 0,
            futex_offset: 0,
            pending: 0,
            entry: 0,
        }));
        let _registered = Registered(self, list);
        self.0.store(crate::inspect::thread(), Relaxed);
        // SAFETY: the list and the word stay valid until `_registered` unregisters the list. Where the
        // call is refused, only the socket's hang-up reports a death.
        unsafe {
            let entry = (&raw mut (*list).entry).expose_provenance();
            (*list).first = entry;
            (*list).entry = list.expose_provenance();
            (*list).futex_offset = self.0.as_ptr().expose_provenance().wrapping_sub(entry) as isize;
            libc::syscall(libc::SYS_set_robust_list, list, size_of::<[usize; 3]>());
        }
        body();
    }
}
