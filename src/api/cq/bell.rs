//! A CQ's descriptor. It is readable when the channel is, and when the poller has something to do that
//! the device will not wake it for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::api::{Error, Result};
use softverbs_os::lock;

pub struct Bell {
    both: OwnedFd,
    own: OwnedFd,
    /// It spares each wait a system call.
    is_ringing: Mutex<bool>,
}

impl Bell {
    pub fn beside(channel: BorrowedFd<'_>) -> Result<Self> {
        let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("eventfd", errno))?;
        let both = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|errno| Error::io("epoll_create1", errno))?;
        for fd in [channel, own.as_fd()] {
            epoll::add(
                &both,
                fd,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )
            .map_err(|errno| Error::io("epoll_ctl", errno))?;
        }
        Ok(Self {
            both,
            own,
            is_ringing: Mutex::new(false),
        })
    }

    pub fn ring(&self) {
        let mut is_ringing = lock(&self.is_ringing);
        if !*is_ringing {
            *is_ringing = rustix::io::write(&self.own, &1u64.to_ne_bytes()).is_ok();
        }
    }

    /// What it rang for is visible after this.
    pub fn silence(&self) {
        let mut is_ringing = lock(&self.is_ringing);
        if std::mem::take(&mut *is_ringing) {
            let _ = rustix::io::read(&self.own, &mut [0; 8]);
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.both.as_fd()
    }
}
