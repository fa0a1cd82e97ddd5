//! Functions that wait for an event. Programs cancel threads there, and that unwinding must meet
//! neither the panic guard nor anything to drop. So the work is done in guarded attempts, and the
//! waiting between them.

use std::ffi::c_int;

use super::channel::{CmChannel, Ticket};
use crate::entry::{Convention, recv, sem_wait, set_errno};
use softverbs_os::last_errno;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

/// The outcome of an attempt that did not fail.
#[derive(Clone, Copy)]
pub enum Progress {
    Done,
    /// Try again when this channel has an event.
    Waiting(Ticket),
}

impl Progress {
    pub fn waits_on(channel: &CmChannel) -> Self {
        Self::Waiting(channel.ticket())
    }
}

impl Convention for Progress {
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
pub fn persist(
    mut progress: Option<Progress>,
    again: impl Fn() -> Option<Progress> + Copy,
) -> c_int {
    while let Some(Progress::Waiting(ticket)) = progress {
        // The kernel sees to `O_NONBLOCK`, to signals and to `SA_RESTART`.
        // SAFETY: the buffer has the one byte.
        let is_woken =
            unsafe { recv(ticket.fd, [0u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) } >= 0;
        progress = (is_woken && ticket.is_open()).then(again).flatten();
        if progress.is_none() {
            let errno = last_errno().raw_os_error();
            let is_interrupted = !is_woken && errno == libc::EINTR;
            match is_interrupted || ticket.is_open() {
                true => set_errno(errno),
                false if ticket.may_block => return sleep_on(),
                false => set_errno(libc::EAGAIN),
            }
        }
    }
    progress.map_or(-1, |_| 0)
}

/// Linux lets a thread sleep on when its channel is destroyed, even if an event had just woken it.
/// `rping` ends that way. Signals and cancellation work as they do in the wait itself.
fn sleep_on() -> c_int {
    let mut never = std::mem::MaybeUninit::uninit();
    // SAFETY: the semaphore is initialised first, and stays in its place.
    unsafe {
        libc::sem_init(never.as_mut_ptr(), 0, 0);
        sem_wait(never.as_mut_ptr())
    }
}

/// Defines exported functions from a body that gives a [`Progress`]. After each wait the `then`
/// block runs, or without one the body again.
macro_rules! blocking {
    ($(fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $first:block $(then $again:block)?)*) => {$(
        pub unsafe extern "C-unwind" fn $name($($arg: $ty),*) -> std::ffi::c_int {
            use $crate::entry::call;
            let admit = || $crate::faults::intercept!($name($($arg),*)).map(|()| Progress::Done);
            if call::<Progress>(stringify!($name), admit).is_none() {
                return -1;
            }
            let first = move || call::<Progress>(stringify!($name), move || $first);
            let again = blocking!(@or first $(, move || call::<Progress>(stringify!($name), move || $again))?);
            $crate::cm::blocking::persist(first(), again)
        }
    )*};
    (@or $first:expr) => { $first };
    (@or $first:expr, $again:expr) => { $again };
}
pub(super) use blocking;

/// Runs `work`, which calls libc functions that are cancellation points. A cancellation waits.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: it writes one integer.
    unsafe { pthread_setcancelstate(DISABLE, &mut state) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}
