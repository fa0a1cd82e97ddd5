//! The manager's signals, which it reads from a descriptor.

#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::process::Command;

use rustix::process::Signal;

use softverbs_os::supervise::{Inherited, block_signals, is_for_child};

pub struct Signals {
    descriptor: OwnedFd,
    inherited: Inherited,
}

impl Signals {
    /// Call this before any thread is started.
    pub fn take() -> io::Result<Self> {
        let (blocked, inherited) = block_signals();
        // SAFETY: the set is initialised, and a result that is not negative is a new descriptor.
        let descriptor = unsafe {
            match libc::signalfd(-1, &blocked, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                ..0 => return Err(io::Error::last_os_error()),
                raw => OwnedFd::from_raw_fd(raw),
            }
        };
        Ok(Self {
            descriptor,
            inherited,
        })
    }

    /// Makes `command` start with the signal mask and dispositions that we started with.
    pub fn restore_in(&self, command: &mut Command) {
        self.inherited.restore_in(command);
    }

    /// Reads the pending signals, and gives those to pass on to the user's command.
    pub fn read(&self) -> Vec<Signal> {
        let mut signals = Vec::new();
        // SAFETY: zeros are a valid structure, and the kernel writes at most its size.
        unsafe {
            let mut info: libc::signalfd_siginfo = zeroed();
            let (descriptor, len) = (self.descriptor.as_raw_fd(), size_of_val(&info));
            while libc::read(descriptor, (&raw mut info).cast(), len) > 0 {
                let signal = info.ssi_signo as i32;
                let is_wanted = is_for_child(signal, info.ssi_code);
                signals.extend(Signal::from_named_raw(signal).filter(|_| is_wanted));
            }
        }
        signals
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
