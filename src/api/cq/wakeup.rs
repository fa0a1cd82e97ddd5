//! The descriptor that a CQ's poller sleeps on. It is an epoll set of the completion channel and an
//! eventfd. The eventfd wakes the poller for work that raises no CQ event, such as cleaning up
//! after a dropped QP.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::api::{Error, Result};
use softverbs_os::lock;

pub struct Wakeup {
    epoll: OwnedFd,
    event: OwnedFd,
    /// Whether the eventfd is readable. Knowing this saves each wait a system call.
    is_signaled: Mutex<bool>,
}

impl Wakeup {
    pub fn new(channel: BorrowedFd<'_>) -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("eventfd", errno))?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|errno| Error::io("epoll_create1", errno))?;
        for fd in [channel, event.as_fd()] {
            epoll::add(
                &epoll,
                fd,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )
            .map_err(|errno| Error::io("epoll_ctl", errno))?;
        }
        Ok(Self {
            epoll,
            event,
            is_signaled: Mutex::new(false),
        })
    }

    pub fn signal(&self) {
        let mut is_signaled = lock(&self.is_signaled);
        if !*is_signaled {
            *is_signaled = rustix::io::write(&self.event, &1u64.to_ne_bytes()).is_ok();
        }
    }

    /// Resets the eventfd. Whatever was done before the last `signal` is visible afterwards.
    pub fn clear(&self) {
        let mut is_signaled = lock(&self.is_signaled);
        if std::mem::take(&mut *is_signaled) {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
