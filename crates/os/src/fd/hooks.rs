//! What the hooks of `close`, `close_range` and `dup2` ask of the library.
//!
//! These functions are async-signal-safe. A hook calls the others between [`enter`] and [`leave`].

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::thread::{NanosleepRelativeResult, nanosleep};
use rustix::time::Timespec;

use super::gate::{self, Side};
use super::table::{self, FdEntry, Visibility};
use super::{close, descriptor_limit};
use crate::thread;

/// How long the old number of a moved descriptor stays valid at least. Another thread may have read
/// that number through `AsFd`, which no count records, and be about to make its system call.
const GRACE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// The most periods of [`GRACE`] that a hook waits for the uses that are counted. The user may be the
/// hook's own thread, which a signal has interrupted.
const MAX_GRACE_PERIODS: usize = 500;

/// Waits until the library is opening no descriptor, and keeps it from opening one.
pub extern "C" fn enter() {
    gate::enter(Side::Program);
}

pub extern "C" fn leave() {
    gate::leave(Side::Program);
}

fn hidden(first: RawFd, last: RawFd) -> Option<(RawFd, &'static FdEntry)> {
    table::entries(first..=last)
        .filter(|(_, entry)| entry.is_hidden())
        .take_while(|_| table::is_of_this_process())
        .find(|(number, entry)| entry.names_its_file(*number))
}

/// The lowest hidden descriptor from `first` to `last`, or -1.
pub extern "C" fn first_hidden(first: RawFd, last: RawFd) -> RawFd {
    hidden(first, last).map_or(-1, |(number, _)| number)
}

/// Whether only our threads share the caller's descriptor table. Unsharing it would then do nothing on
/// an adapter, and here would part the program from our threads.
pub extern "C" fn shares_only_with_us() -> bool {
    table::is_of_this_process() && thread::is_programs_only()
}

/// If `number` is hidden, gives its `Fd` another number, and leaves a duplicate at `number` for the
/// caller to replace or close. Returns false if no number is free.
pub extern "C" fn move_away(number: RawFd) -> bool {
    let Some((serial, old)) = hidden(number, number).and_then(|(_, it)| Some((it.serial()?, it)))
    else {
        return true;
    };
    // SAFETY: the descriptor is open, and its `Fd` cannot close it while the caller is in the gate.
    let file = unsafe { BorrowedFd::borrow_raw(number) };
    // A program that replaces one number after the other would meet the next one at once.
    let far = number.midpoint(descriptor_limit()).min(4 * number);
    let lowest = [far, libc::FD_SETSIZE as RawFd, 3];
    let Some(new) = (lowest.iter()).find_map(|it| fcntl_dupfd_cloexec(file, *it).ok()) else {
        return false;
    };
    let Some(entry) = table::make_entry(new.as_raw_fd()) else {
        close(new);
        return false;
    };
    entry.set(serial, old.mark(), Visibility::Hidden);
    entry.set_sleeper(old.sleeper());
    old.clear_if(serial);
    let _ = new.into_raw_fd();
    for _ in 0..MAX_GRACE_PERIODS {
        let mut left = GRACE;
        while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
            left = rest;
        }
        if !old.is_in_use() {
            break;
        }
    }
    thread::interrupt(entry.sleeper());
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Fd, socket};

    #[test]
    fn a_move_waits_for_a_call_that_has_the_old_number() {
        let fd = Fd::open(socket::datagram).unwrap();
        let (old, mover) = fd.with_number(|old| {
            let old = old.as_raw_fd();
            let mover = std::thread::spawn(move || move_away(old));
            while fd.as_raw_fd() == old {
                std::thread::yield_now();
            }
            assert!(table::entry(old).unwrap().is_in_use());
            std::thread::sleep(std::time::Duration::from_millis(30));
            assert!(!mover.is_finished());
            (old, mover)
        });
        assert!(mover.join().unwrap());
        assert_eq!(first_hidden(old, old), -1);
        assert_eq!(first_hidden(fd.as_raw_fd(), RawFd::MAX), fd.as_raw_fd());
        // SAFETY: `move_away` has left this duplicate to its caller.
        unsafe { rustix::io::close(old) };
    }
}
