//! Waiting for a value to change, or for a descriptor, with a time limit.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;

use super::{Error, Result};
use softverbs_os::lock;

/// The time at which a wait times out, if it ever does.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: impl Into<Option<Duration>>) -> Self {
        Self(
            timeout
                .into()
                .and_then(|time| Instant::now().checked_add(time)),
        )
    }

    #[cfg(feature = "tokio")]
    pub fn expiry(self) -> Option<Instant> {
        self.0
    }

    /// Returns the time that is left, or [`Error::TimedOut`] if the deadline has passed.
    pub fn left(self) -> Result<Option<Duration>> {
        match self
            .0
            .map(|end| end.saturating_duration_since(Instant::now()))
        {
            Some(Duration::ZERO) => Err(Error::TimedOut),
            left => Ok(left),
        }
    }

    /// Sleeps until one of `fds` is ready. It may return sooner.
    pub fn poll(self, fds: &mut [PollFd<'_>]) -> Result<()> {
        let left = self.left()?.and_then(|left| Timespec::try_from(left).ok());
        match rustix::event::poll(fds, left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::io("poll", errno)),
        }
    }
}

/// A value whose changes threads and tasks can wait for.
#[derive(Debug, Default)]
pub struct Watch<T> {
    value: Mutex<T>,
    changed: Condvar,
    wakers: Mutex<Vec<Waker>>,
}

impl<T> Watch<T> {
    pub const fn new(value: T) -> Self {
        Self {
            value: Mutex::new(value),
            changed: Condvar::new(),
            wakers: Mutex::new(Vec::new()),
        }
    }

    /// Locks the value, to read it or to make a change that wakes nobody.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.value)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Waits until `take` returns `Some`.
    pub fn wait<R>(
        &self,
        deadline: Deadline,
        mut take: impl FnMut(&mut T) -> Option<R>,
    ) -> Result<R> {
        let mut value = self.lock();
        loop {
            if let Some(found) = take(&mut value) {
                return Ok(found);
            }
            let left = deadline.left()?.unwrap_or(Duration::MAX);
            let woken = self.changed.wait_timeout(value, left);
            value = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    #[cfg(feature = "tokio")]
    pub async fn wait_async<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        use std::task::Poll;
        std::future::poll_fn(|task| {
            // The value stays locked until the waker is stored, so no change can be missed.
            let mut value = self.lock();
            if let Some(found) = take(&mut value) {
                return Poll::Ready(found);
            }
            let mut wakers = lock(&self.wakers);
            if !wakers.iter().any(|waker| waker.will_wake(task.waker())) {
                wakers.push(task.waker().clone());
            }
            Poll::Pending
        })
        .await
    }
}
