//! A CQ's descriptor. It is readable when the channel is, and when the poller has something to do that
//! the device will not wake it for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::api::{Error, Result};
use softverbs_os::lock;

pub struct Wakeup {
    epoll: OwnedFd,
    event: OwnedFd,
    /// It spares each wait a system call.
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

    /// What it rang for is visible after this.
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
