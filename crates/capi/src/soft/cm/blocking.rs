//! Functions that wait for an event. Programs cancel threads there, and that unwinding must meet
//! neither the panic guard nor anything to drop. So the work is done in guarded attempts, and the
//! waiting between them.

use std::ffi::c_int;

use super::objects::channel::{CmaChannel, WaitTarget};
use crate::support::convention::ReturnConvention;
use crate::support::guard::{recv, sem_wait, set_errno};
use softverbs_os::last_errno;

/// The outcome of an attempt that did not fail.
#[derive(Clone, Copy)]
pub enum CallProgress {
    Done,
    /// Try again when this channel has an event.
    Waiting(WaitTarget),
}

impl CallProgress {
    pub fn waits_on(channel: &CmaChannel) -> Self {
        Self::Waiting(channel.wait_target())
    }
}

impl ReturnConvention for CallProgress {
    type Value = Self;
    type C = Option<Self>;

    fn success(progress: Self) -> Option<Self> {
        Some(progress)
    }

    fn failure(_: c_int) -> Option<Self> {
        None
    }
}

/// Waits and tries `again` for as long as `progress` asks for it. Gives 0, or -1 with `errno` set.
pub fn wait_and_retry(
    mut progress: Option<CallProgress>,
    again: impl Fn() -> Option<CallProgress> + Copy,
) -> c_int {
    while let Some(CallProgress::Waiting(wait_target)) = progress {
        // The kernel handles `O_NONBLOCK`, signals and `SA_RESTART`.
        // SAFETY: the buffer has the one byte.
        let is_woken =
            unsafe { recv(wait_target.fd, [0u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) } >= 0;
        progress = (is_woken && wait_target.is_open()).then(again).flatten();
        if progress.is_none() {
            let errno = last_errno().raw_os_error();
            let is_interrupted = !is_woken && errno == libc::EINTR;
            match is_interrupted || wait_target.is_open() {
                true => set_errno(errno),
                false if wait_target.may_block => return sleep_forever(),
                false => set_errno(libc::EAGAIN),
            }
        }
    }
    progress.map_or(-1, |_| 0)
}

/// Sleeps for ever. Linux leaves a thread asleep when its channel is destroyed, even if an event had just
/// woken it, and `rping` relies on that. Signals and cancellation work as they do in the wait itself.
fn sleep_forever() -> c_int {
    let mut never = std::mem::MaybeUninit::uninit();
    // SAFETY: the semaphore is initialised first, and stays in its place.
    unsafe {
        libc::sem_init(never.as_mut_ptr(), 0, 0);
        sem_wait(never.as_mut_ptr())
    }
}

/// Defines exported functions from a body that gives a [`CallProgress`]. After each wait the `then`
/// block runs, or without one the body again.
macro_rules! blocking {
    ($(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $first:block $(then $again:block)?)*) => {$(
        pub unsafe extern "C-unwind" fn $name($($arg: $ty),*) -> std::ffi::c_int {
            use $crate::{soft::cm::entry::context_of, soft::faults::intercept, support::guard::call};
            let check_faults = || intercept!(context_of, $name($($arg),*)).map(|()| CallProgress::Done);
            if call::<CallProgress>(stringify!($name), check_faults).is_none() {
                return -1;
            }
            let first = move || call::<CallProgress>(stringify!($name), move || $first);
            let again = blocking!(@or first $(, move || call::<CallProgress>(stringify!($name), move || $again))?);
            $crate::soft::cm::blocking::wait_and_retry(first(), again)
        }
    )*};
    (@or $first:expr) => { $first };
    (@or $first:expr, $again:expr) => { $again };
}
pub(super) use blocking;
