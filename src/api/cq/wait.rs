//! The ways to wait for a completion. Each CQ has a channel of its own, so no waiter can take
//! another's event.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::CompletionQueue;
use crate::api::sys::check_status;
use crate::api::watch::Deadline;
use crate::api::{Completion, Error, Result};

/// How many empty polls `spin` makes before it reads the clock.
const POLLS_PER_CLOCK_READ: u32 = 256;

impl CompletionQueue {
    /// Polls until there is a completion.
    #[inline(always)]
    pub fn spin(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let (timeout, mut deadline) = (timeout.into(), None);
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                if let Some(completion) = self.poll()? {
                    return Ok(completion);
                }
            }
            deadline
                .get_or_insert_with(|| Deadline::after(timeout))
                .left()?;
        }
    }

    /// Sleeps until there is a completion.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(completion);
            }
            deadline.poll(&mut [PollFd::new(self, PollFlags::IN)])?;
        }
    }

    /// Sleeps until one of `queues` has a completion, and also returns that queue's index. Earlier
    /// queues have priority.
    pub fn wait_any(
        queues: &mut [&mut Self],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<(usize, Completion)> {
        Error::check_positive("the number of queues", queues.len(), usize::MAX)?;
        let deadline = Deadline::after(timeout);
        loop {
            for poll in [Self::poll, Self::poll_or_arm] {
                for (index, queue) in queues.iter_mut().enumerate() {
                    if let Some(completion) = poll(queue)? {
                        return Ok((index, completion));
                    }
                }
            }
            let fds = queues.iter().map(|queue| PollFd::new(queue, PollFlags::IN));
            deadline.poll(&mut fds.collect::<Vec<_>>())?;
        }
    }

    /// Waits for a completion. If it is cancelled, no completion is lost.
    ///
    /// # Panics
    /// Outside a tokio runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        use tokio::io::{Interest, unix::AsyncFd};
        // A queue that is never empty must not starve the other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(completion);
            }
            // A registration works only while its own runtime runs, so it moves with the waiter.
            let runtime = tokio::runtime::Handle::current().id();
            self.reactor.take_if(|(owner, _)| *owner != runtime);
            let (_, reactor) = match &mut self.reactor {
                Some(registered) => registered,
                none => {
                    let inner = self.inner.clone();
                    // SAFETY: `CqInner` always returns the same descriptor, which is open for as
                    // long as it lives.
                    let new = unsafe { AsyncFd::register_with_interest(inner, Interest::READABLE) };
                    none.insert((runtime, new.map_err(|error| Error::io("epoll", error))?))
                }
            };
            let ready = reactor.readable().await;
            ready
                .map_err(|error| Error::io("epoll", error))?
                .clear_ready();
        }
    }

    /// Returns the next completion, if there is one. Otherwise it arms the CQ, and the queue's
    /// [descriptor](AsFd) becomes readable when there may be one. That also works with
    /// edge-triggered `epoll`.
    pub fn poll_or_arm(&mut self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let (device, cq) = (self.inner.device(), self.inner.as_ptr());
        let (verbs, operations) = (device.verbs(), device.context().operations());
        let arm = operations.req_notify_cq.expect("every provider notifies");
        // SAFETY: the CQ and its channel are live, and the two results are writable. The channel
        // serves only this CQ, so each event is acknowledged on the right one.
        unsafe {
            let (mut event_cq, mut cq_context) = (null_mut(), null_mut());
            while (verbs.ibv_get_cq_event)(self.inner.channel(), &mut event_cq, &mut cq_context)
                == 0
            {
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
            if std::io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN) {
                check_status("ibv_get_cq_event", -1)?;
            }
            check_status("ibv_req_notify_cq", arm(cq, self.solicited_only.into()))?;
        }
        self.inner.wakeup().clear();
        // A CQE that arrived before the arming raises no event.
        self.poll()
    }
}

/// The descriptor to wait on after [`CompletionQueue::poll_or_arm`]. Do not read from it.
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}
